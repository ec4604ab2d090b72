"""The runnable examples in the README and the docs, and the files that they need."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from eagle3_spec.spec.paths import ABSENT
from testkit import ROOT
from testkit.block_drafts import BlockDraft
from testkit.drafts import Draft
from testkit.engine_cases import write_target
from testkit.kimi import KIMI, KIMI_K25, KIMI_TARGET, write_sparse_kimi
from testkit.training_states import write_step

PAGES = ["README.md", *(f"docs/{name}.md" for name in ("index", "training", "configs", "serving", "speedup", "dflash"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```({language})\n(.*?)^```", (ROOT / page).read_text("utf-8"))


def commands_in(block):
    """Return each command of a console block, with the output that is shown under it."""
    return re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block)


def shell(command):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment)
    return result.stdout + result.stderr


def prepare(page, folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    if page in ("README.md", "docs/training.md", "docs/configs.md", "docs/speedup.md"):
        for name, config in (("Kimi-K2-Instruct", KIMI_TARGET), ("Kimi-K2.5", KIMI_K25)):
            (target := folder / "moonshotai" / name).mkdir(parents=True)
            (target / "config.json").write_text(json.dumps(config))
        write_target(folder / "my-target")
    if page == "docs/training.md":
        draft = Draft(folder / "small-draft")
        write_step(draft, folder / "run", 1000)
        write_step(draft.trained(but=["fc.weight"]), folder / "run", 2000)
        write_step(draft.poke("fc.weight", (0, 0), math.nan), folder / "run", 10000)
        (folder / "draft.json").rename(folder / "run" / "config.json")
    if page == "docs/dflash.md":
        write_target(folder / "my-target")
        settings = {"dflash_config.target_layer_ids": [3, 8], "rope_parameters.rope_theta": 1e6}
        draft = BlockDraft.of("specforge-dflash", settings)
        draft.edited({"dflash_config.target_layer_ids": ABSENT}).save(folder / "no-ids")
    if page == "README.md":
        Draft(folder / "my-draft").save()
        write_sparse_kimi(folder / "kimi-draft", {key: value for key, value in KIMI.items() if key != "head_dim"})
