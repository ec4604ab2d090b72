"""Helpers that several of the probe's test files use."""

import gzip

import pytest
import torch
from safetensors.torch import load_file, save_file

from testkit.drafts import weight
from testkit.tiny_target import PROMPT_LENGTH, TAPS, changed


def capture(tiny, folder, form):
    """Save the tiny target's hidden states in the file format of SpecForge or vLLM."""
    folder.mkdir()
    for index, tokens in enumerate(tiny.sequences):
        last = []
        with tiny.model.model.norm.register_forward_pre_hook(lambda _, given, last=last: last.append(given[0][0])):
            states = tiny.model(tokens[None], output_hidden_states=True).hidden_states
        aux = [states[tap][0] for tap in TAPS]
        if form.startswith("vllm"):
            layers = torch.stack(aux + (last if form == "vllm" else []), 1)
            save_file({"token_ids": tokens.clone(), "hidden_states": layers}, folder / f"hs_{index}.safetensors")
            continue
        sample = {"input_ids": tokens, "loss_mask": (torch.arange(22) >= PROMPT_LENGTH).long()}
        torch.save(
            sample | {"aux_hidden_state": torch.cat(aux, -1)[None], "hidden_state": states[-1]},
            path := folder / f"{index}.ckpt",
        )
        if form == "gzip":
            path.with_suffix(".ckpt.gz").write_bytes(gzip.compress(path.read_bytes()))
            path.unlink()
    return folder


def figures(report):
    """Return the report's numbers as a `pytest.approx`. Its `expected` attribute is the plain list."""
    return pytest.approx(
        [report.accept_length, *(x for step in report.steps for x in (step.rows, step.top1, step.overlap))], abs=1e-4
    )


def with_tensors(tiny, tmp_path, change, **settings):
    """Return a copy of the tiny draft with these config values, and with the tensors that `change` returns."""
    folder = changed(tiny, tmp_path, **settings)
    tensors = load_file(tiny.draft / "model.safetensors")
    save_file(tensors | change(tensors), folder / "model.safetensors")
    return folder


def reorder_fc(order):
    return lambda tensors: {"fc.weight": torch.cat([tensors["fc.weight"].chunk(3, 1)[n] for n in order], 1)}


# For each fault: the change to the tensors, the change to the config, and the cause that the probe must name.
FAULTS = {
    "embedding": (lambda _: {"embed_tokens.weight": weight("table", 256, 64).float()}, {}, "the embedding table"),
    "reversed": (reorder_fc([2, 1, 0]), {}, "the order of the aux hidden states"),
    "rotated": (reorder_fc([1, 2, 0]), {}, "the order of the aux hidden states"),
    "flag": (lambda _: {}, {"norm_before_residual": True}, "norm_before_residual"),
}
