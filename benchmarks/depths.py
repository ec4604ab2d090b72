"""Each depth on the full-size Kimi-shaped draft, against what people do by hand."""

import sys
from pathlib import Path

from measure import CLI, against, compare, run_once, table

LIST_SHAPES = """
import sys, torch
from safetensors import safe_open
with safe_open(sys.argv[1], "pt") as file:
    print({name: file.get_slice(name).get_shape() for name in file.keys()})
"""
CHECK_FINITE = """
import sys, torch
from safetensors.torch import load_file
print(all([bool(torch.isfinite(tensor).all()) for tensor in load_file(sys.argv[1]).values()]))
"""


def full_size_draft(scratch: Path) -> Path:
    if not (draft := scratch / "kimi").exists():
        run_once([*CLI, "synth", draft, "--profile", "kimi-k2-instruct"])
    return draft


def main(scratch: Path) -> None:
    draft = full_size_draft(scratch)
    weights = draft / "model.safetensors"
    commands = {"A": [sys.executable, "-c", LIST_SHAPES, weights], "B": [sys.executable, "-c", CHECK_FINITE, weights]}
    for depth in ("structure", "values", "forward"):
        commands[depth] = [*CLI, "validate", draft, "--depth", depth, "--device", "cpu"]
    # Apart, since a process that has freed gigabytes slows the next one down for a moment.
    short = {name: commands.pop(name) for name in ("A", "structure")}
    costs = compare(short, rounds=9) | compare(commands)
    rows = [
        [label, f"{costs[name].seconds:.2f} s", "", f"{costs[name].mebibytes:,.0f} MiB"]
        for name, label in (("A", "A: import torch, list shapes"), ("B", "B: `load_file`, `torch.isfinite`"))
    ]
    memory = {
        "structure": against(costs["structure"].mebibytes, 100, "MiB", 0),
        "values": against(costs["values"].mebibytes, 150, "MiB", 0),
        "forward": against(costs["forward"].mebibytes * 2**20 / weights.stat().st_size, 1.3, "× the file"),
    }
    for depth, baseline, limit in (("structure", "A", 0.2), ("values", "B", 0.15), ("forward", "B", 0.8)):
        ratio = against(costs[depth].seconds / costs[baseline].seconds, limit, f"× {baseline}")
        rows.append([f"depth `{depth}`", f"{costs[depth].seconds:.2f} s", ratio, memory[depth]])
    table(["Process", "Wall time", "Ratio", "Peak memory"], rows)
