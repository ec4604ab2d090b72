"""`fix` converts DFlash and DSpark configs, and restores what SpecForge's export loses."""

import json

import pytest
import torch
from safetensors.torch import load_file

from eagle3_spec import InvalidCheckpointError, compare_checkpoints, fix_checkpoint, inspect_checkpoint, launch_command
from eagle3_spec.spec.paths import ABSENT
from testkit.block_drafts import GOLDEN_BLOCKS, TAPS, BlockDraft, golden_outputs
from testkit.drafts import found, validate
from testkit.training_states import write_step

DFLASH = BlockDraft.of("specforge-dflash")


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def verdicts(folder, target):
    return {engine: verdict.verdict for engine, verdict in validate(folder, target=target).engines.items()}


def test_missing_layer_ids_are_written_only_if_the_user_gives_the_taps(tmp_path, target):
    draft = DFLASH.edited({"dflash_config.target_layer_ids": ABSENT}).save(tmp_path / "draft")
    with pytest.raises(InvalidCheckpointError, match="--taps"):
        fix_checkpoint(draft, tmp_path / "guessed", target)
    fix_checkpoint(draft, tmp_path / "fixed", target, taps=TAPS)
    assert config_in(tmp_path / "fixed")["dflash_config"]["target_layer_ids"] == [1, 5, 9]
    assert verdicts(tmp_path / "fixed", target) == {"sglang": "ok", "vllm": "ok"}


@pytest.mark.parametrize("name", ["speculators-dflash", "speculators-dspark"])
def test_a_speculators_config_is_flattened_and_computes_the_same(tmp_path, target, name):
    fixed = tmp_path / "fixed"
    fix_checkpoint(GOLDEN_BLOCKS / name, fixed, target, ignore=["untrained"])
    config = config_in(fixed)
    ids = config.get("target_layer_ids") or config["dflash_config"]["target_layer_ids"]
    assert "transformer_layer_config" not in config
    assert ids == [tap - 1 for tap in config_in(GOLDEN_BLOCKS / name)["aux_hidden_state_layer_ids"]]
    recorded = load_file(GOLDEN_BLOCKS / f"{name}.io.safetensors")
    torch.testing.assert_close(golden_outputs(name, fixed)["logits"], recorded["logits"], atol=1e-4, rtol=0)
    for engine in ("sglang", "vllm"):
        assert validate(None, command=launch_command(fixed, target, engine).command).engines[engine].verdict == "ok"
    assert compare_checkpoints(GOLDEN_BLOCKS / name, fixed).same


def test_specforges_nested_markov_keys_are_copied_to_the_top_level(tmp_path, target):
    draft = BlockDraft.of("specforge-dspark").save(tmp_path / "draft")
    assert verdicts(draft, target) == {"sglang": "fails", "vllm": "fails"}
    fix_checkpoint(draft, tmp_path / "fixed", target)
    assert config_in(tmp_path / "fixed")["markov_rank"] == 16
    assert compare_checkpoints(draft, tmp_path / "fixed").findings == []
    assert verdicts(tmp_path / "fixed", target) == {"sglang": "ok", "vllm": "ok"}


def test_a_lost_mask_token_is_never_guessed(tmp_path, target):
    draft = DFLASH.edited({"dflash_config.mask_token_id": ABSENT}).save(tmp_path / "draft")
    with pytest.raises(InvalidCheckpointError, match="mask_token_id"):
        fix_checkpoint(draft, tmp_path / "guessed", target)
    fix_checkpoint(draft, tmp_path / "fixed", target, settings={"mask_token_id": 200})
    assert config_in(tmp_path / "fixed")["dflash_config"]["mask_token_id"] == 200


def test_the_training_state_gives_the_mask_token_and_the_block_size(tmp_path, target):
    draft = DFLASH.edited({"dflash_config.mask_token_id": ABSENT, "block_size": 16})
    recorded = {"strategy": "dflash", "dflash_mask_token_id": 200, "dflash_block_size": 8}
    step = write_step(draft, tmp_path / "run", edit=lambda state: state | recorded)
    options = {"draft_config": tmp_path / "draft.json"}
    report = validate(step, target=target, **options)
    assert (found(report, "error"), found(report).count("trained-block")) == ([], 2)

    fix_checkpoint(step, tmp_path / "fixed", target, **options)
    config = config_in(tmp_path / "fixed")
    assert (config["dflash_config"]["mask_token_id"], config["block_size"]) == (200, 8)
    assert inspect_checkpoint(tmp_path / "fixed").taps == TAPS
    torch.testing.assert_close(load_file(tmp_path / "fixed/model.safetensors"), draft.tensors, atol=0, rtol=0)


def test_the_true_taps_settle_a_conflict_between_two_lists(tmp_path, target):
    draft = DFLASH.edited({"aux_hidden_state_layer_ids": [1, 5, 9]}).save(tmp_path / "draft")
    fix_checkpoint(draft, tmp_path / "fixed", target, taps=TAPS)
    assert config_in(tmp_path / "fixed")["aux_hidden_state_layer_ids"] == TAPS


def test_a_new_class_name_does_not_change_which_rows_predict(tmp_path, target):
    draft = DFLASH.edited({"architectures": ["DSparkDraftModel"]}).save(tmp_path / "draft")
    fix_checkpoint(draft, tmp_path / "fixed", target, engines=["vllm"])
    assert config_in(tmp_path / "fixed")["sample_from_anchor"] is True
