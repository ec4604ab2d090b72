"""The rule zero-stretch reports zeros that come from damage, and accepts those from padding or pruning."""

import tempfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from testkit.drafts import DOWN, GATE, OUT, UP, Draft, Q, found, only, two_of_four, validate, weight
from testkit.engine_cases import write_target
from testkit.ggufs import converted, write_gguf

HEAD = "lm_head.weight"
EMBEDDING = "embed_tokens.weight"


def wide(draft, rows=2100):
    """Widen the MLP. With over 4,096 rows, each of its bfloat16 matrices is scanned in more than one chunk."""
    return draft.set(intermediate_size=rows).put(GATE, rows, 64).put(UP, rows, 64).put(DOWN, 64, rows)


def zero_run(draft, name, start, stop, zero=0.0):
    draft.tensors[name].view(-1)[start:stop] = zero
    return draft


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d.poke(OUT, slice(8, None), 0), f"{OUT} has 56 zero rows (87.5% of the tensor): rows 8 to 63."),
        (lambda d: d.poke(Q, 5, 0), "has 1 zero row (1.56% of the tensor): row 5."),
        (
            lambda d: d.poke("fc.weight", (..., slice(64, None)), 0),
            "has 128 zero columns (66.7% of the tensor): columns 64 to 191.",
        ),
        (lambda d: d.poke(OUT, (..., [3, 60]), -0.0), "has 2 zero columns (3.12% of the tensor): columns 3 and 60."),
        (
            lambda d: zero_run(d, Q, 200, 400),
            "has 200 zeros (2.44% of the tensor) in 1 long run, starting at index [1, 72].",
        ),
        (lambda d: zero_run(d, HEAD, 64 * 60 + 20, None), "starting at index [60, 20]."),
        (lambda d: d.poke(HEAD, slice(10, 12), 0), "has 2 zero rows"),
        (lambda d: d.poke(HEAD, slice(22, None), 0), "has 42 zero rows"),
        (lambda d: d.put(EMBEDDING, 256, 64).poke(EMBEDDING, slice(100, 110), 0), "has 10 zero rows"),
        (lambda d: d.fp8().poke(Q, 7, 0), "has 1 zero row (1.56% of the tensor): row 7."),
        (lambda d: d.poke(Q, 5, 0).change(Q, lambda t: t.T.contiguous().T).as_bin(), "1 zero row"),
    ],
)
def test_damage_is_an_error_that_gives_the_tensor_position_and_share(draft, target, change, words):
    report = change(draft).validate(target=target)
    (finding,) = [finding for finding in report.findings if finding.severity == "error"]
    assert finding.rule == "zero-stretch"
    assert words in finding.message
    assert {verdict.verdict for verdict in report.engines.values()} == {"degrades"}


@given(
    st.sampled_from([UP, DOWN]),
    st.sampled_from([torch.bfloat16, torch.float32]),
    st.integers(2**18 - 300, 2**18 + 50) | st.integers(0, 270_000),
    st.integers(128, 700),
    st.sampled_from([0.0, -0.0]),
)
def test_a_run_is_found_at_any_alignment(name, dtype, start, length, zero):
    with tempfile.TemporaryDirectory() as scratch:
        draft = wide(Draft(scratch), 4300).change(name, lambda tensor: tensor.to(dtype))
        report = zero_run(draft, name, start, start + length, zero).validate(select=["values"])
        assert only(report).tensors == [name]
        if name == DOWN:
            assert f"has {length} zeros" in only(report).message
            assert str(list(divmod(start, 4300))) in only(report).message


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.poke(HEAD, slice(56, None), 0),
        lambda d: d.poke(HEAD, 0, 0),
        lambda d: d.put(EMBEDDING, 256, 64).poke(EMBEDDING, [0, *range(230, 256)], 0),
        lambda d: d.change(HEAD, two_of_four).poke(HEAD, [3, *range(60, 64)], 0),
        lambda d: wide(d).change(UP, two_of_four).change(DOWN, two_of_four).change(Q, two_of_four),
        lambda d: wide(d).change(DOWN, lambda tensor: tensor * (tensor.abs() > 0.023)),
        lambda d: wide(d).fp8_layer().change(DOWN, lambda t: (t.float() / t.float().std() / 1000).to(t.dtype)),
        lambda d: d.poke("norm.weight", 7, 0),
        lambda d: d.poke(Q, (..., 9), 1e-6).change(Q, two_of_four),
    ],
)
def test_harmless_zeros_give_no_finding(draft, change):
    assert found(change(draft).validate()) == []


def without_units(draft, units):
    return draft.poke(GATE, units, 0).poke(UP, units, 0).poke(DOWN, (..., units), 0)


def pruned(tensor, share):
    """Prune by magnitude a matrix whose rows and columns differ in size, as trained ones do."""
    rows, columns = (
        torch.logspace(-1.5, 0, size)[torch.randperm(size, generator=torch.Generator().manual_seed(0))]
        for size in tensor.shape
    )
    scaled = tensor * rows[:, None] * columns
    return (scaled * (scaled.abs() > scaled.abs().quantile(share))).bfloat16()


@pytest.mark.parametrize(
    "change",
    [
        lambda d: without_units(d, slice(72, None)),
        lambda d: without_units(d, 5),
        lambda d: without_units(d, slice(0, None, 2)),
        lambda d: without_units(d, 5).fuse(GATE.replace("gate", "gate_up"), GATE, UP),
        lambda d: without_units(d, slice(64, None)).fp8_layer(),
        lambda d: without_units(d, slice(64, None)).integers(),
        lambda d: d.change(Q, lambda tensor: pruned(tensor, 0.5)).change(DOWN, lambda tensor: pruned(tensor, 0.7)),
    ],
)
def test_padding_and_pruning_pass(draft, target, change):
    report = change(draft).validate(target=target, depth="forward")
    assert (report.ok, "zero-stretch" in report.passed) == (True, True)


@pytest.mark.parametrize(
    ("change", "severity"),
    [
        (lambda d: d.poke(DOWN, (..., [3, 90]), 0), "warning"),
        (lambda d: d.poke(GATE, 5, 0), "warning"),
        (lambda d: d.poke(UP, slice(72, None), 0), "error"),
        (lambda d: without_units(d, slice(48, None)), "error"),
        (lambda d: without_units(d, slice(24, 48)), "error"),
        (lambda d: d.change(Q, lambda tensor: pruned(tensor, 0.5)).poke(Q, slice(32, None), 0), "error"),
        (lambda d: d.change(Q, two_of_four).poke(Q, 5, 0), "error"),
    ],
)
def test_zeros_that_pruning_does_not_fully_explain_are_reported(draft, change, severity):
    assert {(finding.rule, finding.severity) for finding in change(draft).validate().findings} == {
        ("zero-stretch", severity)
    }


@pytest.mark.parametrize("as_gguf", [False, True])
def test_embedding_rows_that_underflow_pass_if_the_targets_are_as_small(draft, tmp_path, as_gguf):
    table = weight("table", 256, 64)
    unused = [3, 100, 101, 102]
    matching, other = (write_target(tmp_path / name) for name in ("matching", "other"))
    save_file({"model.embed_tokens.weight": table}, other / "model.safetensors")
    table[unused] *= 1e-36
    save_file({"model.embed_tokens.weight": table}, matching / "model.safetensors")
    draft.put(EMBEDDING, table).cast(torch.float16)
    source = write_gguf(tmp_path / "draft.gguf", converted(draft)) if as_gguf else draft.save()
    reports = (validate(source, target=target, select=["values"]) for target in (matching, None, other))
    severities = [
        [finding.severity for finding in report.findings if finding.rule == "zero-stretch"] for report in reports
    ]
    assert severities == [[], ["warning"], ["error"]]


@pytest.mark.parametrize(
    ("heads", "in_output", "rules"), [(1, True, []), (2, True, ["zero-stretch"]), (1, False, ["zero-stretch"])]
)
def test_a_pruned_attention_head_passes_but_a_lost_shard_does_not(draft, heads, in_output, rules):
    draft.set(num_attention_heads=16, num_key_value_heads=8, head_dim=4).poke(Q, slice(4, 4 + 4 * heads), 0)
    if in_output:
        draft.poke(OUT, (slice(None), slice(4, 4 + 4 * heads)), 0)
    assert sorted({*found(draft.validate(select=["values"]))}) == rules
