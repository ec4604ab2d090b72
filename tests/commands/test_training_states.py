"""The commands read SpecForge's training states directly, and compare the config with the one that was trained."""

import argparse
import hashlib
import json
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from eagle3_spec import (
    CannotCheckError,
    InvalidCheckpointError,
    UsageError,
    compare_checkpoints,
    fix_checkpoint,
    inspect_checkpoint,
    launch_command,
    model_card,
    rank_checkpoints,
)
from eagle3_spec.io.sources.base import Source
from eagle3_spec.io.sources.local import LocalSource
from testkit.drafts import IDS, Draft, Trap, found, only, validate
from testkit.engine_cases import write_target
from testkit.training_states import write_step


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def config(tmp_path):
    return tmp_path / "draft.json"


@pytest.fixture
def draft(draft):
    return draft.ids([1, 5, 8], [2, 6, 9])


def test_a_step_is_checked_like_its_export(draft, run, config, target):
    step = write_step(draft, run)
    options = {"target": target, "depth": "forward", "engines": ["sglang", "vllm", "tensorrt-llm", "llama.cpp"]}
    export = draft.validate(**options)
    for source in (step, step / "training_state.pt", run / "demo-latest"):
        report = validate(source, draft_config=config, **options)
        assert (report.engines, report.parameters, found(report)) == (export.engines, export.parameters, found(export))
        assert report.training_state
        assert {"trained-config", "trained-settings"} <= set(report.passed)
    assert "cannot load a training state" in str(validate(step, draft_config=config, target=target))


@pytest.mark.parametrize("place", ["run", "run/demo-step20"])
def test_the_config_is_found_in_the_run_or_the_step(cli, draft, run, config, target, tmp_path, place):
    write_step(draft, run, 20)
    shutil.move(config, tmp_path / place / "config.json")
    status, out, _ = cli("validate", run, "--target", target, "--format", "json")
    assert (status, [json.loads(line)["source"] for line in out.splitlines()]) == (0, [str(run / "demo-step20")])


def test_a_run_with_steps_and_an_export_passes_and_a_broken_step_fails(cli, draft, run, config, target):
    write_step(draft, run, 20)
    shutil.copytree(draft.save(), run / "final")
    write_step(draft.poke("fc.weight", (0, 0), float("nan")), run, 100)
    status, out, _ = cli("validate", run, "--draft-config", config, "--target", target)
    assert (status, out.splitlines()[-1]) == (1, "2 of 3 passed for SGLang and vLLM; failed: demo-step100")


def test_a_state_without_a_config_is_not_called_broken(cli, draft, run, config, target):
    step = write_step(draft, run)
    for depth in ("config", "values"):
        status, out, _ = cli("validate", run, "--target", target, "--depth", depth)
        assert (status, "--draft-config" in out, str(config) in out, "fails" in out) == (3, True, True, False)
    for arguments in (("inspect", step), ("diff", step, step), ("fix", step, run.with_name("out"))):
        status, _, err = cli(*arguments)
        assert (status, "--draft-config" in err) == (3, True)


def test_the_config_of_an_export_in_the_run_is_not_taken_for_the_trained_one(draft, run):
    step = write_step(draft, run)
    shutil.copytree(draft.set(transformers_version="5.8.1").save(), run, dirs_exist_ok=True)
    report = validate(step)
    assert (report.findings, "--draft-config" in report.incomplete) == ([], True)


def test_an_export_next_to_a_state_is_the_draft(draft, run):
    step = write_step(draft, run)
    shutil.copytree(draft.save(), step, dirs_exist_ok=True)
    (step / "model.safetensors").rename(step / "draft.safetensors")
    report = validate(step)
    assert (report.ok, report.training_state) == (True, False)


@pytest.mark.parametrize("change", [{"eagle_config": {IDS: [1, 4, 8]}, IDS: [2, 5, 9]}, {"rope_theta": 5000000.0}])
def test_every_command_refuses_another_config_than_was_trained(cli, draft, run, tmp_path, target, change):
    step = write_step(draft, run)
    other = tmp_path / "other.json"
    other.write_text(json.dumps(draft.config | change, indent=2) + "\n")
    report = validate(step, draft_config=other, target=target, depth="config")
    assert found(report, "error") == ["trained-config"]
    assert {verdict.verdict for verdict in report.engines.values()} == {"unknown"}
    for arguments in (
        ("inspect", step),
        ("diff", step, draft.save()),
        ("fix", step, tmp_path / "out"),
        ("probe", step, "--target", target),
    ):
        status, _, err = cli(*arguments, "--draft-config", other)
        assert (status, "not the config that the draft was trained with" in err) == (1, True)
    assert not (tmp_path / "out").exists()
    assert fix_checkpoint(step, tmp_path / "out", target, draft_config=other, ignore=["trained-config"]).written


def test_diff_finds_an_export_with_other_taps(draft, run, config):
    step = write_step(draft, run)
    assert compare_checkpoints(step, draft.save(), draft_config=config).same
    assert not compare_checkpoints(step, draft.ids([1, 4, 8], [2, 5, 9]).save(), draft_config=config).ok


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        str.strip,
        lambda text: text.replace("\n", "  \n") + "\n\n",
        lambda text: json.dumps(json.loads(text), indent=4),
        lambda text: json.dumps(json.loads(text)),
    ],
)
def test_the_trained_config_is_recognised_in_another_layout(draft, run, config, resave):
    step = write_step(draft, run)
    config.write_bytes(resave(config.read_text()).encode())
    assert "trained-config" in validate(step, draft_config=config).passed


@pytest.mark.parametrize(
    "identity",
    [
        lambda size, digest: ("file", "/a/c.json", ("", size, digest)),
        lambda size, digest: ("directory", "/a", (("config.json", size, digest), ("other.json", 1, "0" * 64))),
        lambda size, digest: [
            "directory-stat-v2",
            "/a",
            [["stat", "a.pt", 1, 2], ["sha256", "config.json", size, digest]],
        ],
    ],
)
def test_each_of_specforges_forms_of_the_record_is_read(draft, run, config, identity):
    raw = (json.dumps(draft.config, indent=2) + "\n").encode()
    right = write_step(draft, run, 1, draft_config=identity(len(raw), hashlib.sha256(raw).hexdigest()))
    wrong = write_step(draft, run, 2, draft_config=identity(len(raw), "f" * 64))
    assert found(validate(right, draft_config=config)) == []
    assert found(validate(wrong, draft_config=config)) == ["trained-config"]


@pytest.mark.parametrize(
    "identity", [None, ("reference", "org/draft"), ("file-stat-v2", "/c", ("stat", "", 1, 2)), 7, ((),)]
)
def test_a_state_that_records_no_hash_says_so(draft, run, config, identity):
    finding = only(validate(write_step(draft, run, draft_config=identity), draft_config=config))
    assert (finding.rule, finding.severity) == ("trained-config", "note")


def test_layers_that_the_run_overrode_are_found_and_fixed(draft, run, config, target, tmp_path):
    assert "trained-taps" in validate(write_step(draft, run, 1, capture_layers=(1, 5, 8)), draft_config=config).passed
    step = write_step(draft, run, 2, capture_layers=(1, 3, 8))
    for options in ({}, {"target": target}):
        (error,) = validate(step, draft_config=config, **options).failures
        assert (error.rule, "the taps [2, 4, 9]" in error.message) == ("trained-taps", True)
    with pytest.raises(InvalidCheckpointError, match=r"captured the taps \[2, 4, 9\]"):
        fix_checkpoint(step, tmp_path / "out", target, taps=[2, 5, 9], draft_config=config)
    report = fix_checkpoint(step, tmp_path / "out", target, draft_config=config).report
    assert [verdict.taps for verdict in report.engines.values()] == [[2, 4, 9]] * 2


def test_fix_exports_the_newest_checkpoint_of_a_run_without_any_local_path(draft, run, config, target, tmp_path):
    write_step(draft, run, 9)
    write_step(draft.trained(), run, 10)
    result = fix_checkpoint(run, tmp_path / "out", target, draft_config=config)
    assert "demo-step10" in result.changes[0]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["config.json", "model.safetensors"]
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), draft.tensors, rtol=0, atol=0)
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert "demo-step9" in only(validate(run, draft_config=config)).message


def test_a_folder_with_two_runs_needs_one_checkpoint(draft, run, config, tmp_path):
    shutil.copytree(write_step(draft, run), run / "other-step5")
    with pytest.raises(UsageError, match="several runs: demo and other"):
        fix_checkpoint(run, tmp_path / "out", draft_config=config)


def test_the_export_has_the_values_that_specforge_trained_with(draft, run, config, tmp_path):
    """SpecForge's exporter unties the head and writes transformers' default base. Its model has no such residual."""
    target = write_target(tmp_path / "target", rope_theta=500000.0)
    draft.unset("rope_theta", "torch_dtype").set(tie_word_embeddings=True, norm_before_residual=True, sliding_window=8)
    step = write_step(draft.set(layer_types=["sliding_attention"]), run)
    report = validate(step, draft_config=config, target=target)
    assert (report.passed_for, found(report, "warning")) == (["sglang", "vllm"], ["trained-settings"] * 2)
    fix_checkpoint(step, tmp_path / "out", target, draft_config=config)
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert (written["rope_theta"], written["dtype"], written["tie_word_embeddings"]) == (10000, "bfloat16", False)
    assert not written.keys() & {"norm_before_residual", "sliding_window", "layer_types"}


def test_fix_set_changes_a_setting_of_the_trained_config(draft, run, config, tmp_path):
    step = write_step(draft.unset("rope_theta"), run)
    fix_checkpoint(step, tmp_path / "out", draft_config=config, settings={"rope_theta": 500.0})
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == 500


def test_the_optimisers_bytes_are_never_read(monkeypatch, draft, run, config, tmp_path):
    marker = 12345.678

    def mark_optimiser(state):
        optimiser = state["replicated_optimizer_state"]
        moments = [tensor for entry in optimiser["optimizer_state_dict"]["state"].values() for tensor in entry.values()]
        for tensor in (*moments, *optimiser["fp32_params"]):
            tensor.fill_(marker)
        return state

    step = write_step(draft, run, edit=mark_optimiser)
    pattern = torch.full([4], marker).numpy().tobytes()
    assert pattern in (step / "training_state.pt").read_bytes()
    seen = []
    read = LocalSource.read
    monkeypatch.setattr(LocalSource, "read", lambda *arguments: seen.append(read(*arguments)) or seen[-1])
    monkeypatch.setattr(LocalSource, "chunks", Source.chunks)  # so that long reads go through `read` too
    fix_checkpoint(step, tmp_path / "out", draft_config=config)
    assert sum(map(len, seen)) > sum(tensor.nbytes for tensor in draft.tensors.values())
    assert not any(pattern in data for data in seen)


@pytest.mark.parametrize(
    "place", ["draft_state_dict", "replicated_optimizer_state", "specforge_model_provenance", "args"]
)
@pytest.mark.parametrize("has_config", [True, False])
def test_a_state_with_anything_but_tensors_and_plain_values_is_refused(
    cli, draft, run, config, tmp_path, place, has_config
):
    step = write_step(draft, run, edit=lambda state: state | {place: {"x": Trap(tmp_path / "ran")}})
    flags = ("--draft-config", config) if has_config else ()
    for depth in ("config", "forward"):
        status, out, _ = cli("validate", step, *flags, "--depth", depth)
        assert (status, "unsafe-pickle" in out) == (1, True)
    for arguments in (("inspect", step), ("diff", step, step), ("fix", step, tmp_path / "out")):
        status, _, err = cli(*arguments, *flags)
        assert (bool(status), "unsafe pickle" in err) == (True, True)
    assert not (tmp_path / "ran").exists()


def test_a_harmless_object_is_refused_too(draft, run, config):
    step = write_step(draft, run, edit=lambda state: state | {"args": argparse.Namespace(lr=1)})
    assert found(validate(step, draft_config=config), "error") == ["unsafe-pickle"]


def test_a_damaged_or_unfinished_checkpoint_fails(draft, run, config):
    state = write_step(draft, run) / "training_state.pt"
    whole = state.read_bytes()
    with zipfile.ZipFile(state) as archive:
        first_weight = whole.index(archive.read("training_state/data/0"))
    state.write_bytes(whole[:first_weight] + bytes([whole[first_weight] ^ 1]) + whole[first_weight + 1 :])
    assert not validate(state, draft_config=config).ok
    state.write_bytes(whole[: len(whole) // 2])
    assert found(validate(state, draft_config=config), "error") == ["file-truncated"]
    state.unlink()
    assert "did not finish saving" in validate(state.parent).findings[0].message


def test_a_state_under_the_name_of_an_export_is_still_broken(draft, run):
    state = torch.load(write_step(draft, run) / "training_state.pt")
    draft.saver = lambda folder, _: torch.save(state, folder / "pytorch_model.bin")
    assert found(draft.validate(), "error") == ["weights-missing"]


def test_no_engine_is_told_to_load_a_state(draft, run, config, target):
    step = write_step(draft, run)
    shutil.copy(config, run / "config.json")
    assert launch_command(step, target, "vllm").command is None
    assert "run" not in inspect_checkpoint(step, target).launch["vllm"].command.replace(str(target), "")
    command = launch_command(draft.save(), target, "sglang").command
    assert validate(step, command=command).ok
    assert found(validate(None, command=command.replace(str(draft.folder), str(step))), "error") == ["serving-command"]
    assert str(run.parent) not in model_card(step, target)


def test_draft_config_is_refused_where_it_would_have_no_effect(cli, draft, run, config, tmp_path):
    step = write_step(draft, run)
    export = draft.save()
    for arguments in (
        ("validate", export),
        ("inspect", export),
        ("diff", export, export),
        ("fix", export, tmp_path / "out"),
    ):
        status, _, err = cli(*arguments, "--draft-config", config)
        assert (status, "has no SpecForge training state" in err) == (2, True)
    status, _, err = cli("validate", step, "--draft-config", tmp_path / "absent.json")
    assert (status, "does not exist" in err) == (2, True)
    with pytest.raises(CannotCheckError, match="--draft-config"):
        inspect_checkpoint(step)


def test_the_probe_ranks_a_run_and_the_card_of_the_export_finds_its_report(tiny, run, config, tmp_path):
    trained = Draft(tmp_path / "trained")
    trained.config = json.loads((tiny.draft / "config.json").read_text())
    trained.tensors = load_file(tiny.draft / "model.safetensors")
    write_step(trained, run, 20)
    write_step(trained.change("fc.weight", lambda weight: weight + weight.roll(1, 0)), run, 30)
    ranking = rank_checkpoints(run, tiny.target, draft_config=config, prompts=tiny.prompts, device="cpu")
    assert [report.source for report in ranking.reports] == [str(run / "demo-step20"), str(run / "demo-step30")]
    (tmp_path / "ranking.json").write_text("\n".join(report.model_dump_json() for report in ranking.reports))
    for report in ranking.reports:
        release = tmp_path / f"release-{report.standing.rank}"
        fix_checkpoint(report.source, release, tiny.target, draft_config=config)
        card = model_card(release, tiny.target, probe=tmp_path / "ranking.json")
        assert f"The accept length is {report.accept_length:.2f}." in card
    with pytest.raises(UsageError, match="whose weights differ"):
        model_card(tmp_path / "release-1", tiny.target, probe=ranking.reports[1])
