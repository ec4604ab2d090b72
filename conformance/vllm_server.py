"""Start a `vllm serve` command on this CPU, and count what it accepts."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import NEW_TOKENS, started, whole_answer

# None of these changes how a draft is read. In float32, rounding decides no token.
_FLAGS = """--served-model-name target --dtype float32 --enforce-eager --max-num-seqs 12
--max-num-batched-tokens 768 --compilation-config.custom_ops+ none --kernel-config.enable_jit_warmup false
--per-request-spec-decode-metrics summary"""
_ON_A_CPU = {"TRITON_INTERPRET": "1", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_ON_A_CPU |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}


def _environment(programs: Path, scratch: Path) -> dict[str, str]:
    """vLLM finds a plugin through a package's entry points, so the scratch folder holds such a record."""
    (record := scratch / "vllm_plugin-0.dist-info").mkdir(exist_ok=True)
    (record / "METADATA").write_text("Name: vllm_plugin\nVersion: 0\n")
    (record / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu_kernels = vllm_plugin:register\n")
    paths = {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": f"{scratch}:{Path(__file__).resolve().parent}"}
    caches = dict.fromkeys(("XDG_CACHE_HOME", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR"), str(scratch))
    return _ON_A_CPU | paths | caches


def serve(command: str, prompts: list[str], programs: Path, log: Path) -> tuple[list[dict], int, int]:
    """The greedy answers in the probe's format, the accepted tokens and the rounds. OSError if the server fails."""
    line = " ".join([command, *_FLAGS.split()])
    with started(line, _environment(programs, log.parent), log) as ask, ThreadPoolExecutor(len(prompts)) as pool:
        options = {"model": "target", "temperature": 0, "max_tokens": NEW_TOKENS, "return_token_ids": True}

        def generate(tokens: list[int], count: int) -> list[int]:
            body = options | {"prompt": tokens, "max_tokens": count, "ignore_eos": True}
            return ask("/v1/completions", body)["choices"][0]["token_ids"]

        def chat(prompt: str) -> tuple[dict, int, int]:
            reply = ask("/v1/chat/completions", options | {"messages": [{"role": "user", "content": prompt}]})
            metrics = reply["metrics"]["speculative_decoding"]
            counts = (metrics["num_accepted_draft_tokens"], metrics["num_spec_steps"])
            return whole_answer(reply["prompt_token_ids"], reply["choices"][0]["token_ids"], *counts, generate), *counts

        answers, accepted, rounds = zip(*pool.map(chat, prompts), strict=True)
    return list(answers), sum(accepted), sum(rounds)
