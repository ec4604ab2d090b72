"""The forward check: a prefill and a chain of draft steps on seeded inputs."""

from functools import partial

import torch
from torch import Tensor

from eagle3_spec.io.sources.base import Source
from eagle3_spec.report.validation import Forward
from eagle3_spec.rules.context import ForwardResult, StepFault
from eagle3_spec.runtime.device import device_failures
from eagle3_spec.runtime.load import build_draft
from eagle3_spec.runtime.proposer import Proposer
from eagle3_spec.runtime.streaming import StreamedWeights, streamable
from eagle3_spec.spec.tensors.match import Layout
from eagle3_spec.spec.tensors.table import EMBEDDING, HEAD

PREFILL_ROWS = 4
STEPS = 3
_STAND_IN_HEAD_ROWS = 256


def run_forward(source: Source, layout: Layout, device: torch.device) -> ForwardResult:
    with device_failures(device), torch.inference_mode():
        streamed = streamable(source, layout) if device.type == "cpu" else []
        draft = build_draft(source, layout, device, None, streamed)
        with StreamedWeights(draft, source, layout, streamed):
            steps = _chain(draft)
    borrowed = {EMBEDDING: draft.embed_tokens, HEAD: draft.head}
    summary = Forward(
        device=str(device),
        dtype=str(draft.norm.weight.dtype).removeprefix("torch."),
        steps=len(steps) - 1,
        weights=sum(parameter.numel() for parameter in draft.parameters()),
        stand_ins=[name for name, own in borrowed.items() if own is None],
    )
    return summary, steps


def _chain(draft: Proposer) -> list[StepFault]:
    spec = draft.spec
    head = draft.head
    if head is None:
        rows = min(_STAND_IN_HEAD_ROWS, spec.draft_vocab_size)
        head = _seeded(draft, -1, rows, spec.hidden_size) * spec.hidden_size**-0.5
    tokens = [spec.vocab_size * (row + 1) // (2 * PREFILL_ROWS) for row in range(PREFILL_ROWS)]
    states = _seeded(draft, -2, 1, PREFILL_ROWS, spec.input_width)
    return [_fault(*outputs) for outputs in draft.propose(partial(_embeds, draft), tokens, states, head, STEPS)]


def _fault(logits: Tensor, next_state: Tensor) -> StepFault:
    if not (logits.isfinite().all() and next_state.isfinite().all()):
        return "not finite"
    if logits.shape[1] > 1 and (logits == logits[:, :1]).all():
        return "token"
    return "input" if len(logits) > 1 and (logits == logits[:1]).all() else None


def _embeds(draft: Proposer, tokens: list[int]) -> Tensor:
    if draft.embed_tokens is not None:
        return draft.embed_tokens.weight[tokens][None]
    # The target's table would take gigabytes, and only these rows are needed.
    return torch.stack([_seeded(draft, token, draft.spec.hidden_size) for token in tokens])[None]


def _seeded(draft: Proposer, seed: int, *shape: int) -> Tensor:
    """Drawn on the CPU, so that every device gets the same values."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(draft.norm.weight)
