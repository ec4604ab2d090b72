"""How `diff` compares the tensors and vocabularies of two drafts."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eagle3_spec import CannotCheckError, Comparison, compare_checkpoints, fix_checkpoint
from eagle3_spec.commands.diff import tensors as diff_tensors
from eagle3_spec.io.packed import as_floats
from eagle3_spec.spec.tensors.stored import FP8
from testkit.drafts import ATTENTION, DOWN, GATE, KEPT, UP, Draft, K, Q, V, found, only, weight
from testkit.ggufs import converted, write_gguf

HEAD = "lm_head.weight"
QUERY = "layers.0.self_attn.q_proj.weight"


def compare(a, b):
    return compare_checkpoints(a.save(), b.save())


def relative_change(a, b):
    return float((b.double() - a.double()).norm() / a.double().norm())


@pytest.mark.parametrize("band", [2**17, 200])
def test_relative_changes_match_torch(draft, later, monkeypatch, band):
    monkeypatch.setattr(diff_tensors, "_BAND_VALUES", band)
    monkeypatch.setattr(diff_tensors, "_BANDS_PER_TASK", 7)
    result = compare(draft, later.trained(but=["fc.weight"]))
    for name, tensor in draft.tensors.items():
        expected = relative_change(tensor, later.tensors[name])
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
def test_another_config_or_file_format_is_the_same_draft(draft, later, convert):
    result = compare(draft, convert(later))
    assert (result.same, result.config, result.findings) == (True, [], [])


def test_a_gguf_is_compared_by_its_values(draft, tmp_path):
    exact = compare_checkpoints(draft.save(), write_gguf(tmp_path / "f32.gguf", converted(draft), "F32"))
    assert (exact.same, exact.findings) == (True, [])
    packed = compare_checkpoints(draft.folder, write_gguf(tmp_path / "q8.gguf", converted(draft)))
    assert 0 < packed.tensors[QUERY].relative_change < 0.01
    assert packed.findings == []


@pytest.mark.parametrize(("quantise", "limit"), [(Draft.fp8_layer, 0.04), (Draft.integers, 0.12), (Draft.nvfp4, 0.12)])
def test_a_quantised_copy_differs_by_its_rounding(draft, later, quantise, limit):
    result = compare(draft, quantise(later))
    assert limit / 3 < result.tensors[QUERY].relative_change < limit
    assert not any("scale" in name for name in result.tensors)


def test_each_fp8_block_uses_its_own_scale(draft, later):
    scale = torch.arange(1.0, 9).view(2, 4) / 256
    spread = scale.repeat_interleave(32, 0).repeat_interleave(32, 1)
    later.fp8(Q, (2, 4), "weight_scale_inv", weight_block_size=[32, 32]).put(f"{Q}_scale_inv", scale)
    expected = relative_change(draft.tensors[Q], later.tensors[Q].float() * spread)
    assert compare(draft, later).tensors[QUERY].relative_change == pytest.approx(expected, rel=1e-4)


def test_added_removed_and_reshaped_tensors_get_their_status(draft, later):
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
def test_a_new_map_with_the_old_head_is_an_error(cli, draft, later, train):
    result = compare(draft, train(later.keep(OTHER_TOKENS)))
    assert (only(result).rule, only(result).severity) == ("diff-stale-head", "error")
    assert cli("diff", draft.folder, later.folder)[0] == 1


def test_a_head_that_was_reordered_for_its_new_map_passes(draft, later):
    table = weight("rows", 256, 64)
    result = compare(draft.put(HEAD, table[KEPT]), later.keep(OTHER_TOKENS).put(HEAD, table[OTHER_TOKENS]))
    old, new = KEPT.tolist(), OTHER_TOKENS.tolist()
    kept = set(old) & set(new)
    moved = sum(old.index(token) != new.index(token) for token in kept)
    counts = {"kept": len(kept), "moved": moved, "added": 64 - len(kept), "removed": 64 - len(kept)}
    assert (result.vocabulary.model_dump(), result.findings) == (counts | {"head_change": 0}, [])


def test_converting_absolute_ids_to_offsets_is_not_a_new_map(draft, tmp_path):
    fix_checkpoint(draft.put("d2t", KEPT).save(), tmp_path / "fixed")
    assert "diff-stale-head" not in found(compare_checkpoints(draft.folder, tmp_path / "fixed"))


def test_a_later_checkpoint_with_the_same_weights_has_learnt_nothing(cli, draft, later):
    result = compare(draft, later)
    assert (result.same, found(result, "warning")) == (True, ["diff-nothing-learnt"])
    assert cli("diff", draft.folder, later.folder)[0] == 0
    assert compare_checkpoints(draft.folder, draft.folder).findings == []


def test_a_nan_in_only_one_draft_is_reported(cli, draft, later):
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
    assert diff_tensors.distance(a.numpy(), b.numpy()).relative == pytest.approx(relative_change(a, b), rel=1e-3)


def test_a_config_file_is_compared_without_the_weights(draft, later):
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


def test_diff_runs_without_torch_and_reports_progress(draft, later):
    script = (
        "import sys, json; sys.modules['torch'] = None; import eagle3_spec; calls = []\n"
        "eagle3_spec.compare_checkpoints(*sys.argv[1:], progress=lambda *call: calls.append(call))\n"
        "print(json.dumps(calls[-1]))"
    )
    task, done, total = json.loads(
        subprocess.check_output([sys.executable, "-c", script, draft.save(), later.as_bin().save()])
    )
    assert (task, done) == ("Comparing weights", total)


@pytest.mark.parametrize("damage", [lambda draft: draft.put("d2t", KEPT), lambda draft: draft.set(head_dim=8)])
def test_an_error_that_only_the_later_draft_has_is_reported(draft, later, damage):
    assert only(compare(draft, damage(later))).rule == "diff-new-error"
    assert "diff-new-error" not in found(compare(later, draft))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_every_fp8_byte_is_decoded_as_in_torch(name):
    code = next(code for code, known in FP8.items() if known == name)
    expected = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)).float()
    torch.testing.assert_close(torch.from_numpy(as_floats(code, bytes(range(256)))), expected, equal_nan=True)


def test_a_prefix_changes_no_tensor_but_is_a_new_error(draft, later):
    result = compare(draft, later.prefix("model."))
    assert (result.same, found(result)) == (True, ["diff-new-error"])
