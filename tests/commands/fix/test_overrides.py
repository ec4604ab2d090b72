"""The changes that `fix` makes only on request: --set, --reorder-fc and --drop-embedding."""

import json

import pytest
import torch
from safetensors.torch import load_file

from eagle3_spec import InvalidCheckpointError, UsageError, fix_checkpoint, validate_checkpoint
from eagle3_spec.commands.fix import files
from eagle3_spec.runtime import load_draft
from testkit.drafts import Draft

NORMS = {
    "none": lambda d: d,
    "bin": Draft.as_bin,
    "fc_norm": lambda d: d.set(fc_norm=True).fc_norms(),
    "input_norm": lambda d: d.set(norm_before_fc=True).put("input_norm.weight", 192),
}


@pytest.mark.parametrize("norms", NORMS)
def test_a_reordered_draft_computes_the_same_from_ascending_states(draft, target, tmp_path, monkeypatch, norms):
    monkeypatch.setattr(files, "CHUNK_BYTES", 1000)  # so that a chunk ends inside a row
    source = NORMS[norms](draft).save()
    states = {tap: torch.randn(1, 5, 64) for tap in (2, 6, 9)}
    fix_checkpoint(source, tmp_path / "out", target, ["vllm"], taps=[6, 9, 2], reorder_fc=True)
    before = load_draft(source).fuse(torch.cat([states[6], states[9], states[2]], -1))
    torch.testing.assert_close(load_draft(tmp_path / "out").fuse(torch.cat([*states.values()], -1)), before)
    assert validate_checkpoint(tmp_path / "out", target=target).engines["vllm"].taps == [2, 6, 9]


def test_rope_theta_is_set_at_every_path_that_has_it(draft, target, tmp_path, cli):
    source = draft.set(rope_parameters={"rope_type": "default", "rope_theta": 1e6}).save()
    flags = ("--target", target, "--set", "rope_theta=50000", "--set", "norm_output=True")
    assert cli("fix", source, tmp_path / "out", *flags)[0] == 0
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["rope_theta"], config["rope_parameters"]["rope_theta"], config["norm_output"]) == (5e4, 5e4, True)


@pytest.mark.parametrize("config_format", [lambda d: d, Draft.speculators])
def test_a_setting_that_sglang_ignores_can_be_written_only_for_vllm(draft, target, tmp_path, config_format):
    source = config_format(draft).save()
    settings = {"norm_before_residual": True}
    with pytest.raises(InvalidCheckpointError, match="With --engine vllm alone"):
        fix_checkpoint(source, tmp_path / "out", target, settings=settings)
    fix_checkpoint(source, tmp_path / "out", target, ["vllm"], settings=settings)
    assert load_draft(tmp_path / "out").spec.norm_before_residual


@pytest.mark.parametrize("value", [1.0, float("nan")])
def test_the_embedding_table_is_dropped_even_if_it_is_damaged(draft, target, tmp_path, value):
    source = draft.embedding().poke("embed_tokens.weight", 3, value).save()
    fix_checkpoint(source, tmp_path / "out", target, drop_embedding=True)
    assert load_file(tmp_path / "out/model.safetensors").keys() == draft.tensors.keys() - {"embed_tokens.weight"}


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda d: d, {"drop_embedding": True}, "stores no"),
        (Draft.narrow, {"drop_embedding": True}, "needs its own"),
        (lambda d: d, {"reorder_fc": True, "taps": [2, 6, 9]}, "needs --taps in the order"),
        (lambda d: d.fp8("fc.weight"), {"reorder_fc": True, "taps": [9, 6, 2]}, "quantised"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(draft, tmp_path, make, options, message):
    with pytest.raises(InvalidCheckpointError, match=message):
        fix_checkpoint(make(draft).save(), tmp_path / "out", engines=["vllm"], **options)


@pytest.mark.parametrize("settings", [{"hidden_size": 8}, {"norm_output": 1}, {"rope_theta": float("nan")}, "a=b"])
def test_an_invalid_setting_is_rejected(draft, tmp_path, settings):
    with pytest.raises(UsageError):
        fix_checkpoint(draft.save(), tmp_path / "out", settings=settings)
