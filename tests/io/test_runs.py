"""Validating the output folder of a training run."""

import json

import pytest
import torch
from safetensors.torch import save_file

from testkit.drafts import Draft, Q, found, only, validate
from testkit.ggufs import converted, write_gguf


def sources(cli, *arguments):
    return [json.loads(line)["source"] for line in cli("validate", *arguments, "--format", "json")[1].splitlines()]


@pytest.mark.parametrize(
    "names",
    [
        ["epoch_0", "epoch_2", "epoch_10"],
        ["checkpoint-500", "checkpoint-1000", "final"],
        ["epoch_0_step_90", "epoch_0_step_100", "epoch_1_step_5"],
        ["0", "9", "10"],
        ["run-step20", "run-step100"],
        ["checkpoints/global_step9", "checkpoints/global_step10"],
        ["step_9/model/consolidated", "step_10/model/consolidated"],
    ],
)
def test_the_checkpoints_are_validated_in_natural_order(cli, tmp_path, names):
    for name in reversed(names):
        Draft(tmp_path / name).save()
    (tmp_path / "logs").mkdir()
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "checkpoint_best").symlink_to(tmp_path / names[0])
    assert sources(cli, tmp_path) == [str(tmp_path / name) for name in names]


def test_the_summary_table_lists_the_failed_checkpoints(cli, tmp_path):
    Draft(tmp_path / "epoch_1").save()
    Draft(tmp_path / "epoch_2").poke(Q, (0, 0), float("nan")).save()
    (tmp_path / "epoch_3").mkdir()
    status, out, _ = cli("validate", tmp_path, "--output", tmp_path / "report.txt")
    assert (status, out.splitlines()[-4:]) == (
        1,
        [
            "epoch_1  PASSED  no findings",
            "epoch_2  FAILED  non-finite",
            "epoch_3  FAILED  config-missing",
            "1 of 3 passed, but no target was given; failed: epoch_2 and epoch_3",
        ],
    )
    assert "| epoch_2 | FAILED | non-finite |" in cli("validate", tmp_path, "--format", "markdown")[1]


def test_a_draft_at_the_top_does_not_hide_the_checkpoints(cli, draft):
    draft.save()
    Draft(draft.folder / "checkpoint-5").poke(Q, (0, 0), float("nan")).save()
    assert sources(cli, draft.folder) == [str(draft.folder / "checkpoint-5"), str(draft.folder)]
    assert cli("validate", draft.folder)[0] == 1
    assert "does not cover: checkpoint-5" in only(validate(draft.folder)).message


def test_a_gguf_at_the_top_does_not_hide_the_checkpoints(cli, tmp_path):
    draft = Draft(tmp_path / "epoch_1")
    write_gguf(tmp_path / "draft.gguf", converted(draft))
    write_gguf(tmp_path / "target.gguf", {}, architecture="llama")
    assert sources(cli, draft.save().parent) == [str(draft.folder), str(tmp_path / "draft.gguf")]
    assert "skipped target.gguf, which" in cli("validate", tmp_path)[2]


@pytest.mark.parametrize("name", ["final", "best", "exported"])
@pytest.mark.parametrize("lost", ["config.json", "model.safetensors"])
def test_a_half_written_checkpoint_of_any_name_fails(cli, tmp_path, name, lost):
    Draft(tmp_path / "epoch_1").save()
    Draft(tmp_path / name).remove(lost).save()
    status, out, _ = cli("validate", tmp_path)
    assert (status, out.splitlines()[-1].endswith(f"failed: {name}")) == (1, True)


@pytest.mark.parametrize(("name", "status"), [("epoch_2", 1), ("latest", 1), ("run-step2", 1), ("data", 0)])
@pytest.mark.parametrize("loops", [False, True])
def test_a_broken_link_fails_or_is_listed_as_skipped(cli, tmp_path, name, status, loops):
    Draft(tmp_path / "run-step1").save()
    (tmp_path / name).symlink_to(tmp_path / (name if loops else "gone"))
    result, out, err = cli("validate", tmp_path)
    assert (result, name in (out if status else err)) == (status, True)


def test_evaluations_and_the_vocabulary_map_do_not_fail_a_run(cli, tmp_path):
    for name in ("step_100", "step_200"):
        Draft(tmp_path / name).save()
    (tmp_path / "eval_step_100").mkdir()
    (tmp_path / "eval_step_100" / "config.json").write_text('{"benchmark": "mt-bench"}')
    save_file({"d2t": torch.zeros(4)}, tmp_path / "vocab_mapping.safetensors")
    status, out, err = cli("validate", tmp_path)
    assert (status, out.splitlines()[-1].startswith("2 of 2 passed"), "eval_step_100" in err) == (0, True, True)


def test_drafts_in_deeper_folders_are_listed_as_skipped(cli, tmp_path):
    for name in ("epoch_1", "exports/a", "exports/b"):
        Draft(tmp_path / name).save()
    assert "skipped exports, which" in cli("validate", tmp_path)[2]


def test_the_python_api_does_not_search_a_run_folder(tmp_path):
    Draft(tmp_path / "epoch_1").save()
    report = validate(tmp_path)
    assert found(report)[0] == "config-missing"
    assert "epoch_1/config.json" in report.findings[0].message


def test_a_draft_of_any_name_in_a_run_is_checked(cli, tmp_path):
    for name in ("epoch_1", "interrupted"):
        Draft(tmp_path / name).save()
    (tmp_path / "2026").mkdir()
    (tmp_path / "vocab_mapping.pt").touch()
    assert sources(cli, tmp_path) == [str(tmp_path / "epoch_1"), str(tmp_path / "interrupted")]


@pytest.mark.parametrize("lost", ["config.json", "model.safetensors"])
def test_half_a_draft_at_the_top_still_fails(cli, draft, lost):
    Draft(draft.remove(lost).save() / "checkpoint-1").save()
    assert cli("validate", draft.folder)[0] == 1


def test_settings_in_a_run_folder_cannot_turn_off_checks(cli, tmp_path, monkeypatch):
    Draft(tmp_path / "epoch_1").poke(Q, (0, 0), float("nan")).save()
    (tmp_path / "pyproject.toml").write_text('[tool.eagle3-spec]\ndepth = "config"')
    monkeypatch.chdir(tmp_path)
    assert cli("validate", ".")[0] == 2


def test_optimiser_state_is_not_reported_and_fix_leaves_it_out(cli, draft, tmp_path):
    draft.then(lambda folder: torch.save({"step": torch.ones(1)}, folder / "optimizer_state_dict.pt"))
    assert found(draft.validate()) == []
    assert "optimizer_state_dict.pt left out" in cli("fix", draft.folder, tmp_path / "release")[1]
    assert sorted(path.name for path in (tmp_path / "release").iterdir()) == ["config.json", "model.safetensors"]


def test_an_export_inside_a_checkpoint_gets_its_own_report(cli, tmp_path):
    Draft(tmp_path / "run" / "epoch_1").save()
    Draft(tmp_path / "run" / "epoch_1" / "hf").poke(Q, (0, 0), float("nan")).save()
    status, out, _ = cli("validate", tmp_path / "run")
    assert (status, "1 of 2 passed" in out) == (1, True)


def test_settings_in_a_checkpoint_are_reported_as_not_read(cli, draft):
    (file := draft.save() / "pyproject.toml").write_text('[tool.eagle3-spec]\nfail-on = "warning"')
    assert "pyproject.toml were not read" in cli("validate", draft.folder)[2]
    assert cli("validate", draft.folder, "--settings", file)[2] == ""
