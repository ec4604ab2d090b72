"""What the check of the head adds to depth `values`, with a Kimi-sized target in a folder and on a loopback Hub."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from depths import full_size_draft
from measure import CLI, against, compare, table

TESTS = Path(__file__).parents[1] / "tests"
# It runs in a process of its own, because a child's peak memory starts at its parent's.
WRITE_PAIR = """
import json, sys, torch
from pathlib import Path
from safetensors.torch import load_file, save_file
from testkit.kimi import KIMI_TARGET
draft, copy, target = map(Path, sys.argv[1:])
tensors = load_file(draft / "model.safetensors")
for name in ("lm_head.weight", "fc.weight"):  # rows of unequal length count as trained
    tensors[name] = tensors[name] * (0.5 + torch.rand(len(tensors[name]), 1)).bfloat16()
save_file(tensors, copy / "model.safetensors")
head = torch.zeros(163_840, 7168, dtype=torch.bfloat16)
head[tensors["t2d"]] = tensors["lm_head.weight"]
save_file({"lm_head.weight": head}, target / "model.safetensors")
(target / "config.json").write_text(json.dumps(KIMI_TARGET))
"""


def write_pair(scratch: Path) -> tuple[Path, Path]:
    draft, copy, target = full_size_draft(scratch), scratch / "with-head", scratch / "target"
    copy.mkdir()
    target.mkdir()
    shutil.copy(draft / "config.json", copy)
    subprocess.run([sys.executable, "-c", WRITE_PAIR, draft, copy, target], cwd=TESTS, check=True)
    return copy, target


def main(scratch: Path) -> None:
    sys.path.append(str(TESTS))
    from testkit.hub_server import REPO, Hub

    draft, target = write_pair(scratch)
    with Hub(target) as hub:
        validate = ["env", f"HF_ENDPOINT={hub.url}", f"HF_HOME={scratch / 'cache'}", *CLI, "validate", draft]
        commands = {"a folder": [*validate, "--target", target], "the Hub": [*validate, "--target", f"hf://{REPO}"]}
        report = subprocess.run([*commands["the Hub"], "--format=json"], capture_output=True, check=True).stdout
        if not json.loads(report)["head_evidence"]:
            sys.exit("The head was not checked.")
        moved = hub.sent / 1e6
        costs = compare({"none": validate} | commands)
    rows = [
        [
            place,
            against(costs[place].seconds - costs["none"].seconds, 1, "s"),
            against(costs[place].mebibytes - costs["none"].mebibytes, 150, "MiB", 0),
            against(moved, 40, "MB", 1) if place == "the Hub" else "",
        ]
        for place in commands
    ]
    table(["Target in", "Added time", "Added memory", "Moved"], rows)
    shutil.rmtree(draft)
    shutil.rmtree(target)
