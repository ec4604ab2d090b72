"""The command as a process: closed streams, a deleted working directory, Ctrl-C, threads and missing packages."""

import json
import os
import resource
import shutil
import subprocess
import sys

import pytest

from testkit.drafts import Draft, Q

COMMAND = [sys.executable, "-m", "eagle3_spec"]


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


IN_THREADS = """
import sys, eagle3_spec
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
print(*ThreadPoolExecutor(8).map(lambda path: eagle3_spec.validate_checkpoint(path).ok, sys.argv[1:] * 4))
"""


def test_checks_in_several_threads_of_a_new_process_agree(draft, tmp_path):
    folders = shutil.copytree(draft.save(), tmp_path / "sound"), draft.drop(Q).save()
    assert python(IN_THREADS, *folders) == (0, " ".join(["True False"] * 4) + "\n", "")
