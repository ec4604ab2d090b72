"""Serving commands for DFlash and DSpark drafts, as people write them. `make conformance` runs them in the engines."""

import json
import shlex

from testkit.block_drafts import HEADS, BlockDraft


def command_with(engine: str, settings: str | dict, draft: str, target: str) -> str:
    """Return a command with these flags for SGLang, or with these keys of --speculative-config for vLLM."""
    if engine == "sglang":
        return f"sglang serve --model-path {target} --speculative-draft-model-path {draft} {settings}"
    return shlex.join(
        ["vllm", "serve", str(target), "--speculative-config", json.dumps({"model": str(draft)} | settings)]
    )


def simplest_command(engine: str, method: str, tokens: int, draft: str, target: str) -> str:
    """Return the command that names only the method and the number of draft tokens."""
    block_size = f"--speculative-{method}-block-size {tokens + (method == 'dflash')}"
    by_engine = {
        "sglang": f"--speculative-algorithm {method.upper()} {block_size}",
        "vllm": {"method": method, "num_speculative_tokens": tokens},
    }
    return command_with(engine, by_engine[engine], draft, target)


# Each of these has a block of 6 rows.
_DRAFTS = {
    "dflash": BlockDraft.of("specforge-dflash"),
    "dspark": BlockDraft.of("specforge-dspark", HEADS),
    "dspark without the anchor's row": BlockDraft.of("specforge-dspark", HEADS | {"sample_from_anchor": False}),
    "speculators dspark": BlockDraft.of("speculators-dspark"),
    "speculators dflash": BlockDraft.of("speculators-dflash"),
}
_SGLANG_FLAGS = [
    f"--speculative-algorithm {algorithm} {flags}".strip()
    for algorithm in ("DFLASH", "DSPARK")
    for flags in (
        "",
        "--speculative-num-draft-tokens 7",
        "--speculative-num-draft-tokens 16",
        f"--speculative-{algorithm.lower()}-block-size 8",
        f"--speculative-{algorithm.lower()}-block-size 6 --speculative-num-draft-tokens 6",
        "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4",
        "--speculative-eagle-topk 4",
    )
]
_VLLM_SETTINGS = [
    method | tokens
    for method in ({}, {"method": "dflash"}, {"method": "dspark"}, {"method": "eagle3"})
    for tokens in ({}, {"num_speculative_tokens": 6})
]
BLOCK_COMMANDS = {
    f"{name}, {engine} with {settings}": (engine, draft, settings)
    for name, draft in _DRAFTS.items()
    for engine, all_settings in {"sglang": _SGLANG_FLAGS, "vllm": _VLLM_SETTINGS}.items()
    for settings in all_settings
    if not (engine == "sglang" and name.startswith("speculators"))
}
"""For each case, the engine, the draft, and the settings for `command_with`."""
