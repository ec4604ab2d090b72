"""llama.cpp's converter. Our own model then runs the GGUF, and `make served` holds that against llama.cpp."""

import os
import runpy
import sys
import tempfile
from pathlib import Path

import offline
import torch
import worker
from inputs import LAYERS, TOKENS, states
from safetensors.torch import load_file

offline.stay_on_loopback()
ROOT = Path(os.environ["LLAMA_CPP"])
sys.path[:0] = [str(ROOT), str(ROOT / "gguf-py")]

from conversion.llama import LlamaModel
from gguf import GGUFWriter

from eagle3_spec import InvalidCheckpointError, validate_checkpoint
from eagle3_spec.runtime import load_draft
from eagle3_spec.runtime.attention import Cache

LlamaModel.set_vocab = LlamaModel._set_vocab_none  # the small target has no tokenizer
for option in ("attn_factor", "beta_fast", "beta_slow", "truncate"):  # the runtime never reads these for a draft
    setattr(GGUFWriter, f"add_rope_scaling_yarn_{option}", lambda *_: None)
# The runtime asks for every tensor by name and shape, and refuses any other. It does not look at the values.
_REFUSED_AT_LOAD = ("tensors", "shapes", "config", "map-missing", "files")


def convert(job: dict) -> Path:
    out = Path(tempfile.mkdtemp(), "draft.gguf")
    sys.argv = ["convert", job["draft"], "--target-model-dir", job["target"], "--outtype", "f32", "--outfile", str(out)]
    try:
        runpy.run_path(str(ROOT / "convert_hf_to_gguf.py"), run_name="__main__")
    except SystemExit as stop:
        raise RuntimeError(f"The converter exited with {stop.code}.") from None
    return out


def draft_step(job: dict) -> dict:
    gguf, tables = convert(job), load_file(Path(job["target"], "model.safetensors"))
    report = validate_checkpoint(gguf, depth="structure", select=_REFUSED_AT_LOAD, ignore=["aux-ids"])
    if not report.ok or any(finding.rule == "tensor-unexpected" for finding in report.findings):
        raise RuntimeError(report.findings[0].message)
    try:
        model = load_draft(gguf)
    except InvalidCheckpointError as error:  # a fault that llama.cpp would not notice, such as a map of zeros
        return {"verdict": "degrades", "error": str(error)[:200]}
    if len(taps := list(model.spec.taps)) != 3 or max(taps) >= LAYERS:
        raise RuntimeError(f"The runtime refuses the taps {taps}.")
    table = model.embed_tokens.weight if model.embed_tokens else tables["model.embed_tokens.weight"].float()
    normed, carried = model.step(table[TOKENS][None], model.fuse(states(taps).float()[None]), Cache())
    logits = model.logits(normed, None if model.lm_head else tables["lm_head.weight"].float())[0]
    tokens = model.target_ids(torch.arange(logits.shape[1]))
    return worker.judged({"logits": logits, "carried": carried[0], "tokens": tokens, "taps": taps}, job)


if __name__ == "__main__":
    worker.serve(drafts=draft_step)
