"""fix on the full-size draft, against a plain copy and one validation."""

import json
import shutil
from pathlib import Path

from depths import full_size_draft
from measure import CLI, against, compare, table


def with_other_names(draft: Path, folder: Path) -> Path:
    """The same weights under layers.0. SGLang 0.5.4 does not load that, so fix has to write the whole file anew."""
    shutil.copytree(draft, folder)
    with (folder / "model.safetensors").open("r+b") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        file.seek(8)
        file.write(header.replace(b"midlayer", b"layers.0"))
    config = json.loads((folder / "config.json").read_text())
    del config["head_dim"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def main(scratch: Path) -> None:
    draft, out = full_size_draft(scratch), scratch / "out"
    source = with_other_names(draft, scratch / "to-fix")
    commands = {
        "copy": ["cp", "-R", source, out],
        "validate": [*CLI, "validate", draft],
        "fix": [*CLI, "fix", source, out, "--taps", "2,30,58", "--engine", "sglang@0.5.4,vllm"],
    }
    costs = compare(commands, between=lambda: shutil.rmtree(out, ignore_errors=True))
    shutil.rmtree(source)
    baseline, fix = costs["copy"].seconds + costs["validate"].seconds, costs["fix"]
    rows = [
        ["`cp -R`, then `validate`", f"{baseline:.2f} s", "", ""],
        [
            "`fix`",
            f"{fix.seconds:.2f} s",
            against(fix.seconds / baseline, 2, "×"),
            against(fix.mebibytes, 200, "MiB", 0),
        ],
    ]
    table(["Process", "Wall time", "Ratio", "Peak memory"], rows)
