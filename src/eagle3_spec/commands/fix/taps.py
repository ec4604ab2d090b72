"""Decide which taps the copy must state, and keep the config's own lists of ids in line with them."""

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.fix.rewrite import Refusal, Rewrite
from eagle3_spec.engines.base import Engine
from eagle3_spec.spec.config.dialects import NESTED_IDS, TOP_LEVEL_IDS
from eagle3_spec.spec.draft import Taps
from eagle3_spec.spec.pointers import ABSENT
from eagle3_spec.spec.taps import ascending, nested_ids, nested_taps, shifted
from eagle3_spec.wording import show

_ASK_FOR_TAPS = "State the trained taps with --taps, where tap t is the target's state after t layers."


def aux_states(draft: Checkpoint) -> int:
    """The number of aux states that the weights read, even if the config lists another number of layers."""
    implied = (item.value for item in draft.layout.weakly_implied if item.field == "num_aux_hidden_states")
    return next(implied, draft.spec.num_aux_hidden_states) if draft.spec.use_aux_hidden_state else 0


def taps_to_write(rewrite: Rewrite, stated: Taps | None) -> Taps | None:
    """None if the taps depend on a target that is not given, but every engine reads them rightly anyway."""
    draft, spec = rewrite.draft, rewrite.draft.spec
    if stated is not None:
        if len(stated) != aux_states(draft):
            raise Refusal(f"--taps names {len(stated)} layers, but the draft reads {aux_states(draft)} aux states.")
        return stated
    if not spec.use_aux_hidden_state or all(_reads_taps(engine, draft) for engine in rewrite.engines):
        return spec.taps
    if spec.taps_doubt:
        raise Refusal(f"{spec.taps_doubt} {_ASK_FOR_TAPS}")
    if spec.taps is None:
        raise Refusal(f"What the ids {show(spec.ids[NESTED_IDS])} mean depends on the target's class. Give --target.")
    if spec.taps != ascending(spec.taps):
        raise Refusal(f"fc reads the taps as {show(spec.taps)}, but the engines join them in ascending order.")
    return spec.taps


def _reads_taps(engine: Engine, draft: Checkpoint) -> bool:
    spec = draft.spec
    is_comparable = spec.taps is not None or spec.uses_default_taps or engine.ids_place in spec.ids
    return is_comparable and engine.taps(draft, True) == spec.taps


def restate_ids(rewrite: Rewrite, taps: Taps) -> None:
    """Put other taps into each list that the config already has. A list that cannot express them is removed."""
    spec, target = rewrite.draft.spec, rewrite.draft.target
    for place, old in spec.ids.items():
        if place == NESTED_IDS:
            new = old if nested_taps(old, target) == taps else nested_ids(taps, target)
        else:
            new = shifted(taps, 0 if place == TOP_LEVEL_IDS else -(spec.dialect.id_offset or 0))
        is_valid = new is not None and min(new) >= 0
        rewrite.set(place, list(new or ()) if is_valid else ABSENT, f"the taps are {show(taps)}")
    if rewrite.config.get("num_aux_hidden_states"):
        rewrite.set(("num_aux_hidden_states",), len(taps), f"the taps are {show(taps)}")
