"""What a training run pays: diff of two full-size drafts, and a check of one that is in memory."""

import subprocess
import sys
from pathlib import Path

from depths import full_size_draft
from measure import CLI, against, compare, run_once, table

# The weights are read into the process's own memory, so that no later page of a map counts as the check's.
IN_MEMORY = """
import json, resource, sys, time, torch
from safetensors import safe_open

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

with safe_open(sys.argv[1] + "/model.safetensors", "pt") as file:
    kinds = {name: (file.get_slice(name).get_shape(), file.get_slice(name)[:1].dtype) for name in file.keys()}
weights = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in kinds.items()}
with open(sys.argv[1] + "/model.safetensors", "rb") as file:
    header = json.loads(file.read(start := int.from_bytes(file.read(8), "little")))
    for name, tensor in weights.items():
        file.seek(8 + start + header[name]["data_offsets"][0])
        file.readinto(tensor.view(torch.uint8).numpy())
config, before, start = json.load(open(sys.argv[1] + "/config.json")), peak(), time.perf_counter()
from eagle3_spec import validate_checkpoint
validate_checkpoint(config, weights=weights, depth=sys.argv[2], device="cpu", ignore=["untrained"]).raise_for_errors()
print(time.perf_counter() - start, peak() - before)
"""


def in_memory(draft: Path, depth: str) -> tuple[float, float]:
    """The seconds, and the mebibytes by which the check and its imports raise the peak."""
    seconds, added = subprocess.check_output([sys.executable, "-c", IN_MEMORY, draft, depth], text=True).split()
    return float(seconds), float(added)


def main(scratch: Path) -> None:
    draft, other = full_size_draft(scratch), scratch / "kimi-other"
    run_once([*CLI, "synth", other, "--profile", "kimi-k2-instruct", "--seed", "1"])
    costs = compare({"values": [*CLI, "validate", draft], "diff": [*CLI, "diff", draft, other]})
    values, diff = costs["values"], costs["diff"]
    ratio, peak = against(diff.seconds / values.seconds, 4, "× A"), against(diff.mebibytes, 150, "MiB", 0)
    rows = [
        ["A: depth `values`", f"{values.seconds:.2f} s", "", f"{values.mebibytes:,.0f} MiB"],
        ["`diff` of two such drafts", f"{diff.seconds:.2f} s", ratio, peak],
    ]
    for depth in ("values", "forward"):
        seconds, added = in_memory(draft, depth)
        more = against(added, 200, "MiB more", 0) if depth == "values" else f"{added:,.0f} MiB more"
        rows.append([f"in memory, depth `{depth}`", f"{seconds:.2f} s", f"{seconds / values.seconds:.2f} × A", more])
    table(["Process", "Wall time", "Ratio", "Peak memory"], rows)
    (other / "model.safetensors").unlink()
