"""A file that changes during a run gives exit 3. Each case runs in a subprocess, in case it causes a bus error."""

import os
import shutil
import subprocess
import sys

import pytest

import eagle3_spec
from eagle3_spec import CannotCheckError
from testkit.drafts import DOWN, Draft

# This script runs a command, and changes the file just before the named function is first called.
SCRIPT = """
import importlib, os, sys
from eagle3_spec.cli import main

function, how, path, *arguments = sys.argv[1:]
module, _, name = function.rpartition(".")
module = importlib.import_module("eagle3_spec." + module)
importlib.import_module("eagle3_spec.runtime.streaming").BAND_BYTES = 3000
original = getattr(module, name)
done = []

def change_first(*values):
    if not done:
        done.append(True)
        with open(path, "r+b") as file:
            if how == "truncate":
                file.truncate(100)
            else:
                file.seek(9000)
                file.write(bytes(90000))
    return original(*values)

setattr(module, name, change_first)
sys.exit(main(arguments))
"""


def run_and_change(function, how, path, *arguments):
    command = [sys.executable, "-c", SCRIPT, function, how, path, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, "changed while it was read" in result.stderr


@pytest.mark.parametrize("function", ["runtime.forward._chain", "runtime.state._as_trained"])
def test_a_draft_that_is_truncated_during_the_forward_pass(draft, function):
    weights = draft.save() / "model.safetensors"
    arguments = ("validate", draft.folder, "--depth=forward", "--device=cpu")
    assert run_and_change(function, "truncate", weights, *arguments) == (3, True)


def test_a_transposed_tensor_that_is_truncated_during_the_scan(draft):
    weights = draft.change(DOWN, lambda tensor: tensor.T.contiguous().T).as_bin().save() / "pytorch_model.bin"
    assert run_and_change("io.samples.sample_of", "truncate", weights, "validate", draft.folder) == (3, True)


@pytest.mark.parametrize(("model", "how"), [("draft", "truncate"), ("target", "truncate"), ("target", "overwrite")])
def test_weights_that_change_during_a_probe(tiny, tmp_path, model, how):
    draft, target = (shutil.copytree(folder, tmp_path / folder.name) for folder in (tiny.draft, tiny.target))
    # Only transformers reads this shard, because it holds neither the embedding table nor the head.
    (target / "model.safetensors").unlink()
    tiny.model.save_pretrained(target, max_shard_size="300KB")
    weights = draft / "model.safetensors" if model == "draft" else sorted(target.glob("model-*"))[1]
    arguments = ("probe", draft, "--target", target, "--prompts", tiny.prompts, "--device=cpu")
    assert run_and_change("commands.probe.score._accepted_runs", how, weights, *arguments) == (3, True)


WEIGHTS = "model.safetensors"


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
