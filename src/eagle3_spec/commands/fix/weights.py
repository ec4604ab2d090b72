"""Changes to the weights. They alter what the draft computes, so each is made only if the user asks for it."""

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.fix.overrides import Overrides
from eagle3_spec.commands.fix.rewrite import OutputTensor, Refusal, Rewrite
from eagle3_spec.spec.draft import Taps, ascending
from eagle3_spec.spec.tensors.stored import FLOATS
from eagle3_spec.spec.tensors.table import EMBEDDING, FC, HEAD
from eagle3_spec.wording import show


def fc_order(draft: Checkpoint, stated: Overrides) -> Taps | None:
    """The taps as fc reads them, if its blocks are to be reordered."""
    if not stated.reorder_fc:
        return None
    taps = stated.taps or draft.from_weights.taps
    if not taps or taps == ascending(taps):
        raise Refusal("--reorder-fc needs --taps in the order in which fc reads them now, such as 58,30,2.")
    return taps


def reorder_fc(rewrite: Rewrite, taps: Taps) -> None:
    """The norms in front of fc move with its blocks."""
    layout, order = rewrite.draft.layout, tuple(map(taps.index, ascending(taps)))
    if layout.tensors[FC].dtype not in FLOATS:
        raise Refusal(f"{FC} is quantised. Reorder the unquantised draft, and quantise it again.")
    rows = {name: layout.table[name] for name in layout.tensors}
    by_tap = {row.tap_index: layout.tensors[name] for name, row in rows.items() if row.tap_index is not None}
    for name, row in rows.items():
        tensor = layout.tensors[name]
        if row.has_tap_blocks:
            rewrite.tensors[tensor.name] = OutputTensor(tensor, blocks=order)
        elif row.tap_index is not None:
            rewrite.tensors[tensor.name] = OutputTensor(by_tap[order[row.tap_index]])
    rewrite.changes.append(f"{FC}: its blocks read the taps {show(taps)} → {show(ascending(taps))} (as asked)")


def drop_embedding(rewrite: Rewrite) -> None:
    layout = rewrite.draft.layout
    if (table := layout.tensors.get(EMBEDDING)) is None:
        raise Refusal(f"The draft stores no {EMBEDDING}. Leave out --drop-embedding.")
    if layout.spec.tie_word_embeddings and HEAD not in layout.tensors:
        raise Refusal(f"{EMBEDDING} is also this draft's head, so it cannot be removed.")
    if layout.table[EMBEDDING].required:
        raise Refusal(f"The draft's width is not the target's, so it needs its own {EMBEDDING}.")
    if table.block:
        raise Refusal(f"{EMBEDDING} is quantised. Remove it from the unquantised draft, and quantise that again.")
    del rewrite.tensors[table.name]
    rewrite.changes.append(f"{table.name} removed (as asked; the engines then use the target's table)")
