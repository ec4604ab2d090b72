"""A draft of 240 MB against one of ten times the size."""

import json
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
