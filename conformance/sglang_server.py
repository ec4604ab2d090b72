"""Start an `sglang serve` command on this CPU, and count what it accepts."""

import os
import shlex
from pathlib import Path

from servers import NEW_TOKENS, started, whole_answer

# None of these changes how a draft is read. In float32, rounding decides no token.
_FLAGS = """--device cpu --dtype float32 --max-total-tokens 2048 --max-running-requests 12 --mem-fraction-static 0.5
--disable-radix-cache --skip-server-warmup --watchdog-timeout 900"""


def _environment(programs: Path, scratch: Path) -> dict[str, str]:
    """Write an `sglang` program that runs sglang_main.py, and put it first on the PATH."""
    words = [str(programs / "python"), str(Path(__file__).resolve().with_name("sglang_main.py"))]
    program = scratch / "sglang"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    program.chmod(0o755)
    caches = dict.fromkeys(("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TMPDIR"), str(scratch))
    return caches | {"PATH": f"{scratch}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}


def serve(command: str, prompts: list[str], programs: Path, log: Path) -> tuple[list[dict], int, int]:
    """Return the greedy answers in the probe's format, the accepted tokens and the rounds.

    Raises OSError if the server fails.
    """
    with started(" ".join([command, *_FLAGS.split()]), _environment(programs, log.parent), log) as ask:

        def generate(tokens: list[int], count: int) -> list[int]:
            sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
            return ask("/generate", {"input_ids": tokens, "sampling_params": sampling})["output_ids"]

        chats = ({"messages": [{"role": "user", "content": prompt}]} for prompt in prompts)
        inputs = [ask("/tokenize", chat)["tokens"] for chat in chats]
        sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS}
        replies = ask("/generate", {"input_ids": inputs, "sampling_params": sampling})
        outputs = [reply["output_ids"] for reply in replies]
        accepted = [reply["meta_info"]["spec_num_correct_drafts"] for reply in replies]
        rounds = [reply["meta_info"]["spec_verify_ct"] for reply in replies]
        answers = [whole_answer(*row, generate) for row in zip(inputs, outputs, accepted, rounds, strict=True)]
    return answers, sum(accepted), sum(rounds)
