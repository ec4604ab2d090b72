"""diff: what differs between two drafts."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eagle3_spec import CannotCheckError, Comparison, compare_checkpoints, fix_checkpoint
from eagle3_spec.commands.diff import tensors as streaming
from eagle3_spec.io.packed import as_floats
from eagle3_spec.spec.tensors.stored import FP8
from testkit.drafts import ATTENTION, DOWN, GATE, KEPT, UP, Draft, K, Q, V, found, only, weight
from testkit.ggufs import converted, write_gguf

HEAD, QUERY = "lm_head.weight", "layers.0.self_attn.q_proj.weight"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 1024}


@pytest.fixture
def later(tmp_path):
    return Draft(tmp_path / "later")


def compare(a, b):
    return compare_checkpoints(a.save(), b.save())


def relative(a, b):
    return float((b.double() - a.double()).norm() / a.double().norm())


@pytest.mark.parametrize("band", [2**17, 200])
def test_each_tensors_change_is_that_which_torch_computes(draft, later, monkeypatch, band):
    monkeypatch.setattr(streaming, "_BAND_VALUES", band)
    monkeypatch.setattr(streaming, "_BANDS_IN_A_TASK", 7)
    result = compare(draft, later.trained(but=["fc.weight"]))
    for name, tensor in draft.tensors.items():
        expected = relative(tensor, later.tensors[name])
        assert result.tensors[name.replace("midlayer", "layers.0")].relative_change == pytest.approx(expected, rel=1e-4)
    assert (result.same, result.config, result.findings) == (False, [], [])
    assert [line.split()[0] for line in str(result).splitlines() if line.endswith("frozen")] == ["fc.weight"]
    assert "█" in str(result)


@pytest.mark.parametrize(
    "convert",
    [
        lambda draft: draft.as_bin(),
        lambda draft: draft.as_bin().change(Q, lambda tensor: tensor.T.contiguous().T),
        lambda draft: draft.sharded(),
        lambda draft: draft.speculators(eagle_aux_hidden_state_layer_ids=[2, 6, 9], norm_before_residual=False),
        lambda draft: draft.replace("midlayer", "layers.0").drop("t2d"),
        lambda draft: draft.fuse(f"{ATTENTION}qkv_proj.weight", Q, K, V).fuse(
            "midlayer.mlp.gate_up_proj.weight", GATE, UP
        ),
        lambda draft: draft.cast(torch.float32).set(torch_dtype="bfloat16"),
        lambda draft: draft.unset("rope_theta").set(rope_parameters={"rope_theta": 1e6}).ids([1, 5, 8], [2, 6, 9]),
    ],
)
def test_another_dialect_or_container_is_the_same_draft(draft, later, convert):
    result = compare(draft, convert(later))
    assert (result.same, result.config, result.findings) == (True, [], [])


def test_a_gguf_is_compared_by_its_values(draft, tmp_path):
    exact = compare_checkpoints(draft.save(), write_gguf(tmp_path / "f32.gguf", converted(draft), "F32"))
    assert (exact.same, exact.findings) == (True, [])
    packed = compare_checkpoints(draft.folder, write_gguf(tmp_path / "q8.gguf", converted(draft)))
    assert 0 < packed.tensors[QUERY].relative_change < 0.01
    assert packed.findings == []


@pytest.mark.parametrize(("quantise", "most"), [(Draft.fp8_layer, 0.04), (Draft.integers, 0.12), (Draft.nvfp4, 0.12)])
def test_a_quantised_copy_differs_by_its_rounding(draft, later, quantise, most):
    result = compare(draft, quantise(later))
    assert most / 3 < result.tensors[QUERY].relative_change < most
    assert not any("scale" in name for name in result.tensors)


def test_fp8_blocks_are_scaled_one_by_one(draft, later):
    scale = torch.arange(1.0, 9).view(2, 4) / 256
    spread = scale.repeat_interleave(32, 0).repeat_interleave(32, 1)
    later.fp8(Q, (2, 4), "weight_scale_inv", weight_block_size=[32, 32]).put(f"{Q}_scale_inv", scale)
    expected = relative(draft.tensors[Q], later.tensors[Q].float() * spread)
    assert compare(draft, later).tensors[QUERY].relative_change == pytest.approx(expected, rel=1e-4)


def test_tensors_that_only_one_draft_has_or_that_differ_in_shape(draft, later):
    result = compare(draft.embedding(), later.head_dim(32).fc_norms().set(fc_norm=True).put("verifier_norm.weight", 3))
    statuses = [
        result.tensors[name].status
        for name in ("embed_tokens.weight", "fc_norm.0.weight", "verifier_norm.weight", QUERY)
    ]
    assert statuses == ["only_a", "only_b", "only_b", "shape"]
    assert {item.pointer: (item.a, item.b) for item in result.config} == {
        "/head_dim": (16, 32),
        "/fc_norm": (False, True),
    }


OTHER_TOKENS = torch.cat([torch.arange(8), torch.arange(56) * 4 + 10])


@pytest.mark.parametrize("train", [lambda draft: draft, Draft.trained])
def test_a_new_map_under_the_old_head_is_an_error(cli, draft, later, train):
    result = compare(draft, train(later.keep(OTHER_TOKENS)))
    assert (only(result).rule, only(result).severity) == ("diff-stale-head", "error")
    assert cli("diff", draft.folder, later.folder)[0] == 1


def test_a_head_that_follows_its_new_map_is_right(draft, later):
    table = weight("rows", 256, 64)
    result = compare(draft.put(HEAD, table[KEPT]), later.keep(OTHER_TOKENS).put(HEAD, table[OTHER_TOKENS]))
    old, new = KEPT.tolist(), OTHER_TOKENS.tolist()
    kept = set(old) & set(new)
    moved = sum(old.index(token) != new.index(token) for token in kept)
    counts = {"kept": len(kept), "moved": moved, "added": 64 - len(kept), "removed": 64 - len(kept)}
    assert (result.vocabulary.model_dump(), result.findings) == (counts | {"head_change": 0}, [])


def test_mending_a_map_of_absolute_ids_is_no_new_map(draft, tmp_path):
    fix_checkpoint(draft.put("d2t", KEPT).save(), tmp_path / "fixed")
    assert "diff-stale-head" not in found(compare_checkpoints(draft.folder, tmp_path / "fixed"))


@pytest.mark.parametrize(
    ("before", "after", "rule"),
    [
        (lambda draft: draft.set(rope_scaling=LLAMA3), lambda draft: draft, "diff-rope-lost"),
        (lambda draft: draft, lambda draft: draft.unset("rope_theta"), "diff-rope-lost"),
        (lambda draft: draft, lambda draft: draft.set(rope_theta=1e4), "diff-rope-lost"),
        (lambda draft: draft, lambda draft: draft.unset("rms_norm_eps"), "diff-setting-lost"),
        (
            lambda draft: draft.ids([1, 5, 8], [2, 6, 9]),
            lambda draft: draft.ids([1, 5, 8], [1, 5, 8]),
            "diff-taps-changed",
        ),
        (lambda draft: draft.set(norm_output=True), lambda draft: draft, "diff-setting-lost"),
        (lambda draft: draft.ids([3, 4, 5]), lambda draft: draft.ids(), "diff-taps-lost"),
        (lambda draft: draft, lambda draft: draft.ids(top=[1, 5, 8]), "diff-taps-changed"),
    ],
)
def test_a_lost_setting_is_an_error_in_a_conversion_and_a_warning_after_training(draft, later, before, after, rule):
    assert found(compare(before(draft), after(later).as_bin()), "error") == [rule]
    result = compare(draft, later.trained())
    assert (found(result), only(result).severity) == ([rule], "warning")


@pytest.mark.parametrize(("a", "b"), [({"nested": [1, 5, 8]}, {}), ({"nested": [3, 5, 8]}, {"top": [4, 6, 9]})])
def test_taps_that_only_the_target_decides_are_a_note(draft, later, a, b):
    assert found(compare(draft.ids(**a), later.ids(**b)), "note") == ["diff-taps-undecided"]


def test_a_later_checkpoint_with_the_same_weights_has_learnt_nothing(cli, draft, later):
    result = compare(draft, later)
    assert (result.same, found(result, "warning")) == (True, ["diff-nothing-learnt"])
    assert cli("diff", draft.folder, later.folder)[0] == 0
    assert compare_checkpoints(draft.folder, draft.folder).findings == []


def test_values_that_are_not_finite(cli, draft, later):
    result = compare(draft, later.poke(DOWN, (1, 1), float("nan")))
    assert (only(result).rule, result.tensors["layers.0.mlp.down_proj.weight"].relative_change) == (
        "diff-not-finite",
        None,
    )
    assert Comparison.model_validate_json(cli("diff", draft.folder, later.folder, "--format", "json")[1]) == result
    assert compare(draft.poke(DOWN, (1, 1), float("nan")), later).same


@given(st.integers(-36, 36), st.integers(0, 99))
def test_the_relative_change_does_not_depend_on_the_magnitude(exponent, seed):
    a, b = torch.randn(2, 50, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    assert streaming.distance(a.numpy(), b.numpy()).relative == pytest.approx(relative(a, b), rel=1e-3)


def test_lone_configs_are_compared_and_the_gap_is_named(draft, later):
    result = compare_checkpoints(draft.save() / "config.json", later.set(rms_norm_eps=1e-6).save())
    assert ([item.pointer for item in result.config], result.tensors) == (["/rms_norm_eps"], {})
    assert "The weights were not compared" in str(result)


@pytest.mark.parametrize(
    "damage",
    [
        lambda draft: draft.rewrite("model.safetensors", lambda data: data[:-9]),
        lambda draft: draft.remove("config.json"),
        lambda draft: draft.remove("model.safetensors"),
    ],
)
def test_a_draft_that_cannot_be_read_is_not_compared(cli, draft, later, damage):
    with pytest.raises(CannotCheckError, match="later cannot be compared"):
        compare(draft, damage(later))
    assert cli("diff", draft.folder, later.folder)[0] == 3


def test_it_needs_no_torch_and_reports_its_progress(draft, later):
    script = (
        "import sys, json; sys.modules['torch'] = None; import eagle3_spec; calls = []\n"
        "eagle3_spec.compare_checkpoints(*sys.argv[1:], progress=lambda *call: calls.append(call))\n"
        "print(json.dumps(calls[-1]))"
    )
    task, done, total = json.loads(
        subprocess.check_output([sys.executable, "-c", script, draft.save(), later.as_bin().save()])
    )
    assert (task, done) == ("Comparing weights", total)


@pytest.mark.parametrize(("kept", "engine"), [({"nested": [3, 7, 10]}, "vLLM"), ({"top": [4, 8, 11]}, "SGLang")])
def test_one_engines_list_of_ids_is_lost(draft, later, kept, engine):
    finding = only(compare(draft.ids([3, 7, 10], [4, 8, 11]), later.ids(**kept)))
    assert (finding.rule, engine in finding.message) == ("diff-taps-lost", True)


@pytest.mark.parametrize("damage", [lambda draft: draft.put("d2t", KEPT), lambda draft: draft.set(head_dim=8)])
def test_an_error_that_only_the_later_draft_has(draft, later, damage):
    assert only(compare(draft, damage(later))).rule == "diff-new-error"
    assert "diff-new-error" not in found(compare(later, draft))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_each_byte_of_fp8_has_torchs_value(name):
    code = next(code for code, known in FP8.items() if known == name)
    expected = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)).float()
    torch.testing.assert_close(torch.from_numpy(as_floats(code, bytes(range(256)))), expected, equal_nan=True)


def test_a_prefix_changes_no_tensor_but_is_a_new_error(draft, later):
    result = compare(draft, later.prefix("model."))
    assert (result.same, found(result)) == (True, ["diff-new-error"])


def test_a_window_that_moves_to_another_layer_is_a_change(draft, later):
    kinds = ["sliding_attention", "full_attention"]
    draft.second_layer().set(sliding_window=64, layer_types=kinds)
    (change,) = compare(draft, later.second_layer().set(sliding_window=64, layer_types=kinds[::-1])).config
    assert (change.pointer, change.a, change.b) == ("/layer_types", kinds, kinds[::-1])
