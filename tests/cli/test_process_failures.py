"""Files that change, outputs that collide with inputs, and a process whose streams or directory are gone."""

import json
import os
import resource
import shutil
import subprocess
import sys

import pytest
import torch

import eagle3_spec
from eagle3_spec import CannotCheckError, UsageError
from testkit.drafts import CONFIG, Draft, Q, found, validate
from testkit.engine_cases import write_target

COMMAND = [sys.executable, "-m", "eagle3_spec"]
WEIGHTS = "model.safetensors"


def shell(line, *arguments, **options):
    """In the line, "$@" is the command with these arguments."""
    environment = {key: value for key, value in os.environ.items() if key != "EAGLE3_SPEC_DEBUG"}
    command = ["bash", "-o", "pipefail", "-c", line, "-", *COMMAND, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert "Traceback" not in result.stderr and "unexpected" not in result.stderr and "ignored" not in result.stderr
    return result.returncode, result.stderr


def python(script, *arguments):
    result = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    return result.returncode, result.stdout, result.stderr


def test_no_module_in_the_working_directory_is_imported(draft):
    for name in ("numpy", "pydantic", "json", "typing", "argparse", "signal", "dataclasses"):
        (draft.save() / f"{name}.py").write_text("open('ran', 'w')")
    assert shell('"$@"', "validate", ".", cwd=draft.folder)[0] == 0
    assert not (draft.folder / "ran").exists()


def overwrite(path, other):
    path.write_bytes(other.read_bytes())


def overwrite_keeping_the_times(path, other):
    before = path.stat()
    overwrite(path, other)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "overwritten": overwrite,
    "with its old times": overwrite_keeping_the_times,
    "renamed over": lambda path, other: other.replace(path),
    "cut": lambda path, _: os.truncate(path, 5000),
    "removed": lambda path, _: path.unlink(),
    "another config": lambda path, _: path.with_name("config.json").write_text("{}"),
}
CALLS = {
    "validate": ("Reading weights", lambda source, _, **options: eagle3_spec.validate_checkpoint(source, **options)),
    "fix reads": ("Reading weights", eagle3_spec.fix_checkpoint),
    "fix writes": ("Writing", eagle3_spec.fix_checkpoint),
    "diff": (
        "Comparing weights",
        lambda source, _, **options: eagle3_spec.compare_checkpoints(source, source, **options),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("call", CALLS)
def test_a_source_that_changes_while_it_is_read_gives_no_result(draft, tmp_path, call, change):
    def progress(task, *_):
        if task == CALLS[call][0] and pending:
            pending.pop()(draft.folder / WEIGHTS, later / WEIGHTS)

    pending, later = [CHANGES[change]], Draft(tmp_path / "later").prefix("module.").trained().save()
    source = (draft.prefix("module.") if call.startswith("fix") else draft).save()
    with pytest.raises(CannotCheckError, match="changed while it was read"):
        CALLS[call][1](source, tmp_path / "out", progress=progress)
    assert {path.name for path in tmp_path.iterdir()} == {"draft", "later"}


@pytest.mark.parametrize(
    "action",
    [
        lambda path: path.with_name("train.log").touch(),
        lambda path: os.link(path, path.parents[1] / "backup"),
        lambda path: path.chmod(0o444),
    ],
)
def test_a_new_file_link_or_mode_is_no_change(draft, action):
    pending = [action]
    assert draft.validate(progress=lambda *_: pending and pending.pop()(draft.folder / WEIGHTS)).ok
    assert not pending


@pytest.mark.parametrize("output", ["target/config.json", "linked.json", "hard.json", "profile.json", "pyproject.toml"])
@pytest.mark.parametrize("way", ["flags", "settings", "command"])
def test_the_output_never_replaces_an_input(draft, tmp_path, cli, monkeypatch, output, way):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "target").mkdir()
    write_target(tmp_path / "target")
    assert cli("profile", draft.save(), "--output=profile.json")[0] == 0
    (draft.folder / "config.json").rename("linked.json")
    (draft.folder / "config.json").symlink_to("../linked.json")
    os.link("target/config.json", "hard.json")
    settings = 'target = "target"\nprofile = "profile.json"\n' if way == "settings" else ""
    (tmp_path / "pyproject.toml").write_text(f"[tool.eagle3-spec]\n{settings}")
    flags = {"flags": ["--target=target"], "command": ["--command=vllm serve target"]}.get(way, [])
    before = (tmp_path / output).read_bytes()
    status, _, err = cli(
        "validate", "draft", *flags, *(["--profile=profile.json"] if flags else []), "--output", output
    )
    assert (status, (tmp_path / output).read_bytes()) == (2, before)
    assert "never written to" in err


def test_a_failed_write_leaves_the_old_report(draft, tmp_path):
    (report := tmp_path / "report.json").write_text("old")
    arguments = ("validate", draft.save(), "--format=json", "--output", report)
    status, err = shell(
        'PYTHONDONTWRITEBYTECODE=1 "$@"',
        *arguments,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)),
    )
    assert (status, report.read_text(), len(list(tmp_path.iterdir()))) == (3, "old", 2)
    assert "Cannot write" in err


def test_a_report_keeps_its_link_and_its_permissions(draft, tmp_path, cli):
    (report := tmp_path / "report.json").touch(0o600)
    (link := tmp_path / "latest.json").symlink_to(report)
    assert cli("validate", draft.save(), "--format=json", "--output", link)[0] == 0
    assert (link.is_symlink(), report.stat().st_mode & 0o777, json.loads(report.read_text())["ok"]) == (
        True,
        0o600,
        True,
    )
    assert cli("validate", draft.folder, "--output", os.devnull)[0] == 0


@pytest.mark.parametrize(("redirect", "cause"), [(">/dev/full", "No space left"), (">&-", "it is closed")])
@pytest.mark.parametrize("command", ["validate {}", "inspect {}", "schema config/v1"])
def test_standard_output_that_cannot_be_written(draft, command, redirect, cause):
    if not os.path.exists("/dev/full"):  # noqa: PTH110
        pytest.skip("no /dev/full")
    status, err = shell(f'"$@" {redirect}', *command.format(draft.save()).split())
    assert (status, f"Cannot write to standard output: {cause}" in err) == (3, True)


@pytest.mark.parametrize("redirect", ["2>&1 | true", "2>&-"])
def test_losing_standard_error_does_not_change_the_status(draft, target, redirect):
    arguments = ("launch", draft.set(max_position_embeddings=64).save(), "--target", target, "--engine=sglang")
    assert shell('"$@"', *arguments)[1]
    assert shell(f'"$@" {redirect}', *arguments)[0] == 0


def test_the_output_file_does_not_need_standard_output(draft, tmp_path):
    assert shell('"$@" >&-', "validate", draft.save(), "--format=json", "--output", tmp_path / "report")[0] == 3
    assert json.loads((tmp_path / "report").read_text())["ok"]


def test_a_deleted_working_directory(draft, tmp_path):
    status, err = shell('mkdir gone && cd gone && rmdir ../gone && "$@"', "validate", draft.save(), cwd=tmp_path)
    assert (status, "working directory no longer exists" in err) == (3, True)


def test_ctrl_c_during_start_up():
    script = """
import sys
sys.addaudithook(lambda event, details: event == "import" and details[0] == "pydantic" and signal.raise_signal(2))
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
from eagle3_spec.cli import main
sys.exit(main())
"""
    assert python(script, "validate", ".") == (130, "", "eagle3-spec: Interrupted.\n")


@pytest.mark.parametrize("form", ["text", "json", "sarif", "junit", "github", "markdown"])
def test_a_folder_name_that_is_not_utf_8(tmp_path, target, cli, form):
    folder = Draft(tmp_path / os.fsdecode(b"dr\xe4ft")).set(tie_word_embeddings=True).save()
    assert cli("validate", folder, "--format", form, "--output", tmp_path / "report")[0] == 0
    assert "dr" in (tmp_path / "report").read_text("utf-8")
    if form in ("text", "json", "markdown"):
        calls = [("inspect", folder, "--target", target), ("diff", folder, folder), ("fix", folder, f"{folder}2")]
        calls += [("launch", f"{folder}2", "--target", target, "--engine=vllm")]
        assert [cli(*call, "--format", form)[0] for call in calls] == [0] * 4


@pytest.mark.parametrize("pointer", ["#/title", "#/required", "#/required/0", "#/required/x", "#/title/0/0"])
def test_a_profile_whose_ref_leads_to_no_schema(draft, tmp_path, pointer):
    profile = {"title": "Mine", "required": ["head_dim"], "properties": {"head_dim": {"$ref": pointer}}}
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    with pytest.raises(UsageError, match=r"\$ref"):
        draft.validate(profile=tmp_path / "profile.json")


def test_without_torch_the_runtime_raises_an_import_error_that_is_also_ours(draft, target):
    script = """
import sys; sys.modules["torch"] = None
import eagle3_spec
try:
    import eagle3_spec.runtime
except ImportError as error:
    print(isinstance(error, eagle3_spec.CannotCheckError))
from eagle3_spec.cli import main
sys.exit(main())
"""
    status, out, err = python(script, "probe", draft.save(), "--target", target)
    assert (status, out, "The probe needs torch" in err, "--depth" in err) == (3, "True\n", True, False)


def test_a_state_dict_in_the_wrong_place_gets_a_short_message(draft):
    with pytest.raises(UsageError, match="Pass the state dict as weights="):
        validate(draft.tensors)
    for call in (eagle3_spec.inspect_checkpoint, lambda state: validate(CONFIG, target=state)):
        with pytest.raises(UsageError) as raised:
            call(draft.tensors)
        assert len(str(raised.value)) < 300


def test_a_local_schema_is_no_local_path(draft):
    assert found(draft.set(**{"$schema": "./eagle3.schema.json"}).validate()) == []


def test_the_work_grows_in_step_with_the_number_of_tensors(tmp_path):
    def calls(number):
        draft, counted = Draft(tmp_path / str(number)), []
        draft.tensors |= {f"counter.{index}": torch.tensor(2) for index in range(number)}
        draft.save()
        sys.setprofile(lambda *_: counted.append(None))
        try:
            assert found(validate(draft.folder)) == ["tensor-unexpected"]
        finally:
            sys.setprofile(None)
        return len(counted)

    _, one, two, four = map(calls, (1, 200, 400, 800))  # the first call also imports
    assert (four - two) / (two - one) == pytest.approx(2, rel=0.05)


IN_THREADS = """
import sys, eagle3_spec
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
print(*ThreadPoolExecutor(8).map(lambda path: eagle3_spec.validate_checkpoint(path).ok, sys.argv[1:] * 4))
"""


def test_checks_in_several_threads_of_a_new_process_agree(draft, tmp_path):
    folders = shutil.copytree(draft.save(), tmp_path / "sound"), draft.drop(Q).save()
    assert python(IN_THREADS, *folders) == (0, " ".join(["True False"] * 4) + "\n", "")
