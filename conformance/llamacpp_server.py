"""Run the commands that convert a draft and start llama-server, and count what it accepts."""

import os
from pathlib import Path

from servers import NEW_TOKENS, started

_FLAGS = "--ctx-size 512 --parallel 1 --threads 1 --threads-draft 1 --offline"


def serve(command: str, prompts: list[str], programs: Path, log: Path) -> tuple[list[dict], int, int]:
    """The greedy answers in the probe's format, the accepted tokens and the rounds. OSError if the server fails."""
    root, script = Path(os.environ["LLAMA_CPP"]), log.with_name("convert_hf_to_gguf.py")
    script.unlink(missing_ok=True)
    script.symlink_to(root / script.name)
    variables = {"PATH": f"{programs}:{root}/build/bin:{os.environ['PATH']}", "PYTHONPATH": str(root / "gguf-py")}
    answers, accepted, rounds = [], 0, 0
    with started(f"{command} {_FLAGS}", variables, log) as ask:
        for prompt in prompts:
            text = ask("/apply-template", {"messages": [{"role": "user", "content": prompt}]})["prompt"]
            tokens = ask("/tokenize", {"content": text, "parse_special": True})["tokens"]
            options = {"temperature": 0, "n_predict": NEW_TOKENS, "return_tokens": True, "cache_prompt": False}
            reply = ask("/completion", options | {"prompt": tokens})
            answers.append({"token_ids": tokens + reply["tokens"], "prompt_length": len(tokens)})
            accepted += (gained := reply["timings"].get("draft_n_accepted", 0))
            rounds += len(reply["tokens"]) - 1 - gained  # the first token comes from the prefill
    return answers, accepted, rounds
