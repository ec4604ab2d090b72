"""Build the draft on the meta device, and then assign it the checkpoint's own tensors."""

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

    Call the module with `input_embeds` [B, T, H] and `aux_hidden_states` [B, T, n × Ht]. It runs the first
    draft step at positions 0 to T−1, and returns the logits [B, T, Vd] and the next step's state [B, T, H].

    Args:
        source: A folder, a weights file in one, or a Hub repository.
        device: A torch device, or `"auto"` for CUDA, then MPS, then the CPU.
        dtype: The type to compute in. `None` keeps the stored type.

    Raises:
        InvalidCheckpointError: The tensors do not fit the config.
        CannotCheckError: The device is absent or out of memory, or the variant is not covered.
        UsageError: An argument is wrong.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(f"dtype must be a floating-point torch.dtype or None, not {dtype!r}.")
    chosen, location = choose_device(device), locate(source, may_download=True)
    if location.is_config_only:
        raise UsageError(f"{location.label} is a lone config. Give the folder that holds the weights.")
    checked = check(location, Options("structure"))
    checked.report.raise_for_errors()
    with unchanged(location), device_failures(chosen):
        return build_draft(location.source, checked.draft.layout, chosen, dtype)


def build_draft(
    source: Source, layout: Layout, device: torch.device, dtype: torch.dtype | None, unread: Collection[str] = ()
) -> Proposer:
    """The matrices named in `unread` get their stored shapes, but stay on the meta device."""
    with torch.device("meta"):
        draft = layout.spec.algorithm.model(layout.spec, layout.tensors)
    draft.load_state_dict(
        state_dict(source, layout, device, dtype or stored_dtype(layout), unread), strict=True, assign=True
    )
    return draft.eval().requires_grad_(False)
