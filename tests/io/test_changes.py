"""A file that changes during a run gives exit 3. Each case runs in a subprocess, in case it causes a bus error."""

import shutil
import subprocess
import sys

import pytest

from testkit.drafts import DOWN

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
    assert run_and_change("commands.probe.score._runs", how, weights, *arguments) == (3, True)
