"""Load a draft checkpoint as a torch module."""

from collections.abc import Collection

import torch

from eagle3_spec.errors import UsageError
from eagle3_spec.io.locate import SourceLike, locate, unchanged
from eagle3_spec.io.sources.base import Source
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import check
from eagle3_spec.runtime.device import choose_device, device_failures
from eagle3_spec.runtime.proposer import Proposer
from eagle3_spec.runtime.state import state_dict, stored_dtype
from eagle3_spec.spec.tensors.match import Layout


def load_draft(
    source: SourceLike, device: str | torch.device = "cpu", dtype: torch.dtype | None = torch.float32
) -> Proposer:
    """Load a draft as a torch module.

    For an EAGLE-3 draft, call the module with `input_embeds` [batch, tokens, hidden_size] and `aux_hidden_states`
    [batch, tokens, number of taps × the target's hidden size]. The call runs the first draft step, with positions
    that start at 0. It returns the logits [batch, tokens, draft_vocab_size] and the hidden states for the next step
    [batch, tokens, hidden_size].

    For a DFlash or DSpark draft, call it with `context_states` [batch, tokens, number of taps × the target's hidden
    size], `block_embeddings` [batch, rows, hidden_size] and `position_ids` [batch, tokens + rows]. It returns the
    block's hidden states after the final norm. Pass those to `logits(hidden, head)`, `markov_logits(hidden,
    previous_ids, head)` or `confidence_logits(hidden, previous_ids)`. `head` is the weight of the target's lm_head,
    and `previous_ids` [batch, rows] has the token before each predicted token.

    Args:
        source: A checkpoint folder, a weights file in such a folder, or a Hub repository.
        device: A torch device, or `"auto"` for the first available of CUDA, MPS and the CPU.
        dtype: The dtype to compute in. `None` keeps the checkpoint's dtype.

    Raises:
        InvalidCheckpointError: The tensors do not match the config.
        CannotCheckError: The device is unavailable or out of memory, or this kind of draft is unsupported.
        UsageError: An argument is invalid.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}.")
    device = choose_device(device)
    location = locate(source, may_download=True)
    if location.is_config_only:
        raise UsageError(f"{location.label} is a config file without weights. Pass the checkpoint folder.")
    validated = check(location, Options("structure"))
    validated.report.raise_for_errors()
    with unchanged(location), device_failures(device):
        return build_draft(location.source, validated.draft.layout, device, dtype)


def build_draft(
    source: Source, layout: Layout, device: torch.device, dtype: torch.dtype | None, unread: Collection[str] = ()
) -> Proposer:
    """Build the model on the meta device, and then assign the checkpoint's tensors to it, except those in `unread`."""
    with torch.device("meta"):
        draft = layout.spec.algorithm.model(layout.spec, layout.tensors)
    tensors = state_dict(source, layout, device, dtype or stored_dtype(layout), unread)
    draft.load_state_dict(tensors, strict=True, assign=True)
    return draft.eval().requires_grad_(False)
