"""inspect, diff, init, launch, vocab and estimate on DFlash and DSpark drafts."""

import json
import shlex

import pytest

from eagle3_spec import (
    Eagle3SpecError,
    UsageError,
    compare_checkpoints,
    draft_config,
    estimate_speedup,
    inspect_checkpoint,
    launch_command,
    model_card,
)
from testkit.block_drafts import HEADS, TAPS, BlockDraft
from testkit.drafts import found, validate

DFLASH = BlockDraft.of("specforge-dflash")
DSPARK = BlockDraft.of("specforge-dspark", HEADS)


def test_inspect_shows_the_block_and_counts_the_cache_of_every_layer(tmp_path, target):
    inspection = inspect_checkpoint(DSPARK.save(tmp_path), target)
    assert (inspection.algorithm, inspection.taps) == ("dspark", TAPS)
    assert inspection.parameters.weights == sum(tensor.numel() for tensor in DSPARK.tensors.values())
    assert inspection.kv_cache_bytes_per_token == 2 * 2 * 2 * 16 * 2  # layers, K and V, heads, head_dim, bytes
    assert "vanilla, rank 16" in str(inspection)


def test_the_card_names_the_algorithm_and_its_commands_pass(tmp_path, target):
    card = model_card(DSPARK.save(tmp_path), target, repo_id="example/draft", base_model="example/target")
    assert "DSpark" in card
    assert "EAGLE" not in card
    (tmp_path / "README.md").write_text(card)
    assert {"card-syntax", "card-command"} <= set(validate(tmp_path, target=target).passed)


def test_diff_compares_what_the_settings_mean(tmp_path):
    first = DFLASH.save(tmp_path / "first")
    options = DFLASH.config["dflash_config"]
    assert compare_checkpoints(first, DFLASH.edited(options | {"dflash_config": {}}).save(tmp_path / "moved")).same
    other = DFLASH.edited({"dflash_config.mask_token_id": 7, "block_size": 8}).save(tmp_path / "other")
    changes = {change.setting: change.b for change in compare_checkpoints(first, other).config}
    assert changes == {"mask_token_id": 7, "block_size": 8}


def test_diff_refuses_to_compare_with_an_eagle3_draft(tmp_path, draft):
    with pytest.raises(Eagle3SpecError, match="EAGLE-3"):
        compare_checkpoints(draft.save(), DFLASH.save(tmp_path / "block"))


@pytest.mark.parametrize("trainer", ["specforge", "speculators"])
@pytest.mark.parametrize("algorithm", ["dflash", "dspark"])
def test_init_writes_a_valid_config_with_the_requested_taps(target, algorithm, trainer):
    config = draft_config(target, trainer=trainer, algorithm=algorithm, taps=TAPS, settings={"mask_token_id": 9})
    if trainer == "specforge":
        assert config["dflash_config"].items() >= {"target_layer_ids": [1, 5, 9], "mask_token_id": 9}.items()
    else:
        assert (config["aux_hidden_state_layer_ids"], config["mask_token_id"]) == (TAPS, 9)
    report = validate(config, target=target, engines=["vllm"])
    assert (report.algorithm, found(report, "error"), report.engines["vllm"].verdict) == (algorithm, [], "ok")


@pytest.mark.parametrize(
    ("algorithm", "settings", "words"),
    [("dspark", {"sample_from_anchor": False}, "true for DSpark"), ("dflash", {"markov_rank": 64}, "only to DSpark")],
)
def test_init_refuses_a_setting_that_it_would_not_write(target, algorithm, settings, words):
    with pytest.raises(UsageError, match=words):
        draft_config(target, algorithm=algorithm, settings=settings)


def test_init_refuses_a_reduced_vocabulary_for_specforge(target):
    with pytest.raises(UsageError, match="vocabulary"):
        draft_config(target, algorithm="dflash", draft_vocab_size=64)


@pytest.mark.parametrize(
    ("draft", "method", "tokens"),
    [(DFLASH, "dflash", 5), (DSPARK, "dspark", 6), (DSPARK.edited({"sample_from_anchor": False}), "dspark", 5)],
)
def test_launch_drafts_the_whole_trained_block(tmp_path, target, draft, method, tokens):
    commands = {engine: launch_command(draft.save(tmp_path), target, engine).command for engine in ("sglang", "vllm")}
    words = shlex.split(commands["vllm"])
    settings = json.loads(words[words.index("--speculative-config") + 1])
    assert (settings["method"], settings["num_speculative_tokens"]) == (method, tokens)
    assert f"--speculative-algorithm {method.upper()}" in commands["sglang"]
    for engine, command in commands.items():
        assert validate(None, command=command).engines[engine].verdict == "ok"


def test_a_command_with_a_longer_block_than_in_training_degrades(tmp_path, target):
    settings = json.dumps({"method": "dflash", "model": str(DFLASH.save(tmp_path)), "num_speculative_tokens": 6})
    report = validate(None, command=shlex.join(["vllm", "serve", str(target), "--speculative-config", settings]))
    assert (report.ok, report.engines["vllm"].verdict) == (False, "degrades")
    assert "trained to predict only 5" in str(report)


def test_vocab_measures_a_reduced_vocabulary(tmp_path, tiny, cli):
    ids = {"aux_hidden_state_layer_ids": [1, 3, 5], "draft_vocab_size": 64}
    draft = BlockDraft.of("speculators-dspark", ids).save(tmp_path / "draft")  # it keeps the even ids below 128
    (texts := tmp_path / "texts.jsonl").write_text(
        json.dumps({"token_ids": [0, 2, 4, 5, 200] * 40, "prompt_length": 5})
    )
    _, out, _ = cli("vocab", draft, "--target", tiny.target, "--text", texts)
    assert "60.0" in out


def test_estimate_declines(tmp_path, target):
    with pytest.raises(Eagle3SpecError, match="DFlash"):
        estimate_speedup(DFLASH.save(tmp_path), target, gpu="H100", engine="vllm", accept_length=3)
