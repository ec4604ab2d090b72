"""The check at depth `forward`: run a prefill and a few draft steps on seeded random inputs."""

from functools import partial

import torch
from torch import Tensor

from eagle3_spec.io.sources.base import Source
from eagle3_spec.report.validation import Forward
from eagle3_spec.rules.context import ForwardResult, StepFault
from eagle3_spec.runtime.device import device_failures, dtype_name
from eagle3_spec.runtime.load import build_draft
from eagle3_spec.runtime.proposer import Proposer
from eagle3_spec.runtime.streaming import StreamedWeights, streamable
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD

PREFILL_ROWS = 4
STEPS = 3
_STAND_IN_HEAD_ROWS = 256


def run_forward(source: Source, layout: Layout, device: torch.device) -> ForwardResult:
    """Run the draft, and return a summary of the run with the problem that each forward pass showed, if any."""
    with device_failures(device), torch.inference_mode():
        streamed = streamable(source, layout) if device.type == "cpu" else []
        draft = build_draft(source, layout, device, None, streamed)
        with StreamedWeights(draft, source, layout, streamed):
            steps = _chain(draft)
    tables = {EMBEDDING: draft.embed_tokens, HEAD: draft.head}
    summary = Forward(
        device=str(device),
        dtype=dtype_name(draft.norm.weight.dtype),
        steps=len(steps) - 1,
        weights=sum(parameter.numel() for parameter in draft.parameters()),
        stand_ins=[name for name, table in tables.items() if table is None],
    )
    return summary, steps


def _chain(draft: Proposer) -> list[StepFault]:
    """Draft a few tokens after a short prompt. Random values replace whatever the target would provide."""
    spec = draft.spec
    head = draft.head
    if head is None:
        rows = min(_STAND_IN_HEAD_ROWS, spec.draft_vocab_size)
        head = _random_values(draft, (rows, spec.hidden_size), seed=-1) * spec.hidden_size**-0.5
    tokens = [spec.vocab_size * (row + 1) // (2 * PREFILL_ROWS) for row in range(PREFILL_ROWS)]
    states = _random_values(draft, (1, PREFILL_ROWS, spec.input_width), seed=-2)
    return [_find_problem(*outputs) for outputs in draft.propose(partial(_embed, draft), tokens, states, head, STEPS)]


def _find_problem(logits: Tensor, next_state: Tensor) -> StepFault:
    """Return what is wrong with the outputs of one forward pass, or None if nothing is.

    "token" and "input" complete the message "The logits are the same for every ...".
    """
    if not (logits.isfinite().all() and next_state.isfinite().all()):
        return "not finite"
    if logits.shape[1] > 1 and (logits == logits[:, :1]).all():
        return "token"
    return "input" if len(logits) > 1 and (logits == logits[:1]).all() else None


def _embed(draft: Proposer, tokens: list[int]) -> Tensor:
    """Return the embeddings of the tokens. They are random if the draft uses the target's embedding table."""
    if draft.embed_tokens is not None:
        return draft.embed_tokens.weight[tokens][None]
    # A whole random table would take gigabytes, so only the rows for these tokens are generated.
    return torch.stack([_random_values(draft, (draft.spec.hidden_size,), seed=token) for token in tokens])[None]


def _random_values(draft: Proposer, shape: tuple[int, ...], seed: int) -> Tensor:
    """Return random values on the draft's device. They are drawn on the CPU, so every device gets the same values."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(draft.norm.weight)
