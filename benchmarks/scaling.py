"""A draft against one with ten times the bytes, or ten times the tensors."""

import json
import multiprocessing
from pathlib import Path

from depths import full_size_draft
from measure import CLI, against, compare, run_once, table

SMALLER = {"hidden_size": 1920, "intermediate_size": 5248, "num_attention_heads": 10, "num_key_value_heads": 10}


def main(scratch: Path) -> None:
    drafts = {"small": scratch / "small", "large": full_size_draft(scratch)}
    config = json.loads((drafts["large"] / "config.json").read_text()) | SMALLER
    (scratch / "small.json").write_text(json.dumps(config))
    run_once([*CLI, "synth", drafts["small"], "--config", scratch / "small.json"])
    sizes = [f"{(draft / 'model.safetensors').stat().st_size / 1e6:,.0f} MB" for draft in drafts.values()]
    rows = []
    for label, depth, field, unit in (("Time", "structure", "seconds", "s"), ("Memory", "values", "mebibytes", "MiB")):
        costs = compare({name: [*CLI, "validate", draft, "--depth", depth] for name, draft in drafts.items()})
        small, large = (getattr(cost, field) for cost in costs.values())
        rows.append(
            [
                f"{label} of depth `{depth}`",
                f"{small:.3g} {unit}",
                f"{large:.3g} {unit}",
                against(large / small, 1.25, "×"),
            ]
        )
    table(["", *sizes, "Ratio"], rows)
    many_tensors(scratch)


def write_with_extras(folder: Path, total: int) -> None:
    from safetensors.torch import load_file, save_file

    run_once([*CLI, "synth", folder, "--config", Path(__file__).parents[1] / "examples/tiny.json"])
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    extras = {
        f"verifier_model.{index}.weight": tensors["norm.weight"][:2].clone() for index in range(total - len(tensors))
    }
    save_file(tensors | extras, folder / "model.safetensors")


def many_tensors(scratch: Path) -> None:
    drafts = {scratch / f"tensors-{total}": total for total in (10_000, 100_000)}
    with multiprocessing.Pool(1) as pool:  # a child's peak memory starts at that of its parent
        pool.starmap(write_with_extras, drafts.items())
    few, many = (
        cost.seconds for cost in compare({path: [*CLI, "validate", path] for path in drafts}, rounds=3).values()
    )
    row = ["Time of depth `values`", f"{few:.1f} s", f"{many:.1f} s", against(many / few, 12, "×", 1)]
    table(["", *(f"{total:,} tensors" for total in drafts.values()), "Ratio"], [row])
