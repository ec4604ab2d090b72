"""Zeros that are damage, and zeros that are not."""

import tempfile

import pytest
import torch
from drafts import DOWN, GATE, OUT, UP, Draft, Q, found, only, two_of_four
from hypothesis import given
from hypothesis import strategies as st

HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"


def wide(draft, rows=2100):
    """down_proj has long rows and up_proj short ones. In bfloat16, each spans more than one chunk from 4,097 on."""
    return draft.set(intermediate_size=rows).put(GATE, rows, 64).put(UP, rows, 64).put(DOWN, 64, rows)


def zero_run(draft, name, start, stop, zero=0.0):
    draft.tensors[name].view(-1)[start:stop] = zero
    return draft


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d.poke(OUT, slice(8, None), 0), f"{OUT} has 56 zero rows (87.5% of it): 8 to 63."),
        (lambda d: d.poke(Q, 5, 0), "has 1 zero row (1.56% of it): 5."),
        (lambda d: d.poke("fc.weight", (..., slice(64, None)), 0), "has 128 zero columns (66.7% of it): 64 to 191."),
        (lambda d: d.poke(DOWN, (..., [3, 90]), -0.0), "has 2 zero columns (2.08% of it): 3 and 90."),
        (lambda d: zero_run(d, Q, 200, 400), "has 200 zeros (2.44% of it) in 1 long run, starting at index [1, 72]."),
        (lambda d: zero_run(d, HEAD, 64 * 60 + 20, None), "starting at index [60, 20]."),
        (lambda d: d.poke(HEAD, slice(10, 12), 0), "has 2 zero rows"),
        (lambda d: d.poke(HEAD, slice(22, None), 0), "has 42 zero rows"),
        (lambda d: d.put(EMBEDDING, 256, 64).poke(EMBEDDING, slice(100, 110), 0), "has 10 zero rows"),
        (lambda d: d.fp8().poke(Q, 7, 0), "has 1 zero row (1.56% of it): 7."),
        (lambda d: d.poke(Q, 5, 0).change(Q, lambda t: t.T.contiguous().T).as_bin(), "1 zero row"),
    ],
)
def test_damage_is_an_error_with_its_tensor_place_and_share(draft, target, change, words):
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
def test_sound_zeros_are_quiet(draft, change):
    assert found(change(draft).validate()) == []
