"""`launch` prints a command that serves the draft, or says why there is none."""

import json
import subprocess

import pytest
import torch
import yaml

from eagle3_spec import launch_command
from testkit.drafts import Draft, Q
from testkit.engine_cases import write_target
from testkit.hub_server import COMMIT, REPO
from testkit.kimi import KIMI_TARGET, write_sparse_kimi
from tests.io.test_hub import hub  # noqa: F401

PUBLISHED_FLAGS = (
    "--speculative-algorithm EAGLE3 --speculative-draft-model-path {} --speculative-num-steps 3 "
    "--speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
)


def engine_arguments(command, folder):
    """Run the command in a real shell with stub engines, and return the arguments that the engine receives."""
    stubs = "".join(f"{name}() {{ printf '%s\\0' \"$@\"; }}; " for name in ("sglang", "vllm", "trtllm-serve"))
    result = subprocess.run(["bash", "-c", stubs + command], cwd=folder, capture_output=True, check=True)
    return result.stdout.decode().split("\0")[:-1]


def test_kimi_gets_its_published_flags(tmp_path, cli):
    write_sparse_kimi(tmp_path / "draft")
    (tmp_path / "target").mkdir()
    (tmp_path / "target" / "config.json").write_text(json.dumps(KIMI_TARGET))
    status, out, _ = cli("inspect", tmp_path / "draft", "--target", tmp_path / "target")
    assert status == 0
    flags = f"{PUBLISHED_FLAGS.format(tmp_path / 'draft')} --speculative-draft-attention-backend triton"
    assert f"sglang serve --model-path {tmp_path}/target {flags}\n" in out


@pytest.mark.parametrize(
    ("change", "target_change", "flags"),
    [
        (lambda d: d.set(max_position_embeddings=2048), {}, "--context-length 2048"),
        (lambda d: d.cast(torch.float16), {}, "--dtype bfloat16"),
        (lambda d: d.set(use_sliding_window=True, sliding_window=64), {}, "--speculative-draft-window-size 63"),
        (
            lambda d: d,
            {"quantization_config": {"quant_method": "fp8"}},
            "--speculative-draft-model-quantization unquant",
        ),
    ],
)
def test_sglang_gets_what_the_draft_needs(draft, tmp_path, cli, change, target_change, flags):
    target = write_target(tmp_path / "target", **target_change)
    status, out, _ = cli("launch", change(draft).save(), "--target", target, "--engine=sglang", "--tp=2")
    assert (status, out) == (
        0,
        f"sglang serve --model-path {target} --tp-size 2 {PUBLISHED_FLAGS.format(draft.folder)} {flags}\n",
    )


@pytest.mark.parametrize("name", ["a b", "it's $(touch x) `id` é", "line\nbreak \x1b[2J ##[error]"])
def test_paths_survive_a_real_shell(tmp_path, cli, name):
    draft = Draft(tmp_path / name).save()
    target = write_target(tmp_path / f"t {name}")
    commands = {
        key: cli("launch", draft, "--target", target, "--engine", key)[1] for key in ("sglang", "vllm", "trtllm")
    }
    assert all(command.rstrip("\n").isprintable() for command in commands.values())
    assert {str(draft), str(target)} <= set(engine_arguments(commands["sglang"], tmp_path))
    settings = {"method": "eagle3", "model": str(draft), "num_speculative_tokens": 3}
    assert json.loads(engine_arguments(commands["vllm"], tmp_path)[-1]) == settings
    options = yaml.safe_load((tmp_path / engine_arguments(commands["trtllm"], tmp_path)[-1]).read_text())[
        "speculative_config"
    ]
    assert (options["speculative_model"], options["eagle3_layers_to_capture"]) == (str(draft), [1, 5, 8])


def test_a_hub_draft_is_launched_by_its_id_and_commit(hub, target, cli):  # noqa: F811
    _, out, _ = cli("launch", f"hf://{REPO}@refs/pr/1", "--target", target, "--engine=sglang")
    assert f"--speculative-draft-model-path {REPO} " in out
    assert f"--speculative-draft-model-revision {COMMIT}" in out


@pytest.mark.parametrize(
    ("change", "engine", "reason"),
    [
        (lambda d: d.set(norm_before_residual=True), "sglang", "ignores norm_before_residual"),
        (lambda d: d.ids([0, 3, 7]), "vllm", "but the draft was trained on [1, 4, 8]"),
        (lambda d: d.drop(Q), "vllm", "is missing"),
        (lambda d: d.poke(Q, (0, 0), torch.nan), "tensorrt-llm", "NaN"),
        (lambda d: d.remove("config.json"), "sglang", "no config.json"),
    ],
)
def test_there_is_no_command_if_no_flag_helps(draft, target, cli, change, engine, reason):
    status, out, err = cli("launch", change(draft).save(), "--target", target, "--engine", engine)
    assert status == 1
    assert out == ""
    assert reason in err


def test_a_note_says_which_taps_the_command_assumes(draft, target, cli):
    status, _, err = cli("launch", draft.ids([2, 6, 9]).save(), "--target", target, "--engine=sglang")
    assert status == 0
    assert "assumes that the draft was trained on layers [3, 7, 10]" in err


def test_launch_drafts_a_multiple_of_n_predict(draft, target):
    launch = launch_command(draft.set(n_predict=2).save(), target, "vllm", draft_tokens=5)
    assert '"num_speculative_tokens": 4' in launch.command
    assert any("drafts 4 tokens" in note for note in launch.notes)
