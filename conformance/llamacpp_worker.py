"""The worker for llama.cpp. It runs the real converter, and then runs the GGUF with our own model.

`make served` checks that our model computes the same as llama.cpp.
"""

import os
import runpy
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from conformance import offline, worker
from conformance.worker import TARGET_LAYERS, TOKENS, aux_hidden_states

offline.stay_on_loopback()
# The converter is not an installable package, and it needs the version of gguf that comes with it.
LLAMA_CPP = Path(os.environ["LLAMA_CPP"])
sys.path[:0] = [str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py")]

from conversion.llama import LlamaModel
from gguf import GGUFWriter

from eagle3_spec import InvalidCheckpointError, validate_checkpoint
from eagle3_spec.runtime import load_draft
from eagle3_spec.runtime.attention import Cache

LlamaModel.set_vocab = LlamaModel._set_vocab_none  # the small target has no tokenizer
for option in ("attn_factor", "beta_fast", "beta_slow", "truncate"):  # llama.cpp never reads these for a draft
    setattr(GGUFWriter, f"add_rope_scaling_yarn_{option}", lambda *_: None)
# llama.cpp asks for every tensor by name and shape, and rejects any other tensor. It does not look at the values.
# These rules make the same checks.
_LOAD_TIME_RULES = ("tensors", "shapes", "config", "map-missing", "files")


def convert(job: dict) -> Path:
    out = Path(tempfile.mkdtemp(), "draft.gguf")
    sys.argv = ["convert", job["draft"], "--target-model-dir", job["target"], "--outtype", "f32", "--outfile", str(out)]
    try:
        runpy.run_path(str(LLAMA_CPP / "convert_hf_to_gguf.py"), run_name="__main__")
    except SystemExit as stop:
        raise RuntimeError(f"The converter exited with {stop.code}.") from None
    return out


def run_draft_step(job: dict) -> dict:
    gguf = convert(job)
    report = validate_checkpoint(gguf, depth="structure", select=_LOAD_TIME_RULES, ignore=["aux-ids"])
    if not report.ok or any(finding.rule == "tensor-unexpected" for finding in report.findings):
        raise RuntimeError(report.findings[0].message)
    try:
        model = load_draft(gguf)
    except InvalidCheckpointError as error:  # a problem that llama.cpp would not notice, such as a d2t of zeros
        return {"verdict": "degrades", "error": str(error)[:200]}
    taps = list(model.spec.taps)
    if len(taps) != 3 or max(taps) >= TARGET_LAYERS:
        raise RuntimeError(f"llama.cpp rejects the taps {taps}.")
    target = load_file(Path(job["target"], "model.safetensors"))
    embedding = model.embed_tokens.weight if model.embed_tokens else target["model.embed_tokens.weight"].float()
    hidden = model.fuse(aux_hidden_states(taps).float()[None])
    normed, next_hidden = model.step(embedding[TOKENS][None], hidden, Cache())
    logits = model.logits(normed, None if model.lm_head else target["lm_head.weight"].float())[0]
    tokens = model.target_ids(torch.arange(logits.shape[1]))
    return worker.step_verdict({"logits": logits, "next_hidden": next_hidden[0], "tokens": tokens, "taps": taps}, job)


if __name__ == "__main__":
    worker.main({"drafts": run_draft_step})
