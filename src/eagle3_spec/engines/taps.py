"""Tap t is the target's state after t layers. Configs hold ids, which each reader turns into taps in its own way."""

from dataclasses import dataclass

from eagle3_spec.engines.targets import sglang_numbering
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import show

Taps = tuple[int, ...]


def shifted(ids: Taps, by: int = 1) -> Taps:
    return tuple(index + by for index in ids)


def ascending(ids: Taps) -> Taps:
    """The engines collect states as the layers run, whatever the list's order."""
    return tuple(sorted(ids))


def sglang_taps(ids: Taps, target: TargetSpec | None) -> Taps | None:
    """How SGLang 1.0.1 reads the ids in eagle_config. None where that depends on a target that is not given."""
    if target is None:  # with a first id of 1, every class adds one
        return ascending(shifted(ids)) if ids[0] == 1 else None
    numbering = sglang_numbering(target.architecture)
    unshifted = (numbering == "first-id" and ids[0] != 1) or (numbering == "last-id" and max(ids) == target.layers)
    return ascending(ids if unshifted else shifted(ids))


def sglang_ids(taps: Taps, target: TargetSpec | None) -> Taps | None:
    """Ids that SGLang 1.0.1 reads as these taps, if there are any."""
    return next((ids for ids in (shifted(taps, -1), taps) if min(ids) >= 0 and sglang_taps(ids, target) == taps), None)


def could_be_default(taps: Taps) -> bool:
    """Whether these are (2, N // 2, N − 3) for some N."""
    return len(taps) == 3 and taps[0] == 2 and taps[1] == (taps[2] + 3) // 2


@dataclass(frozen=True)
class TrainedTaps:
    """The taps that the draft was presumably trained on, in the order of fc's columns."""

    taps: Taps | None
    """None where they depend on a target that is not given."""
    is_default: bool = False
    """No ids are stated."""
    doubt: str | None = None
    """Why the files also allow another reading."""


def trained_taps(spec: DraftSpec, target: TargetSpec | None) -> TrainedTaps:
    nested, top = spec.nested_ids, spec.top_level_ids and ascending(spec.top_level_ids)
    if not spec.use_aux_hidden_state:
        return TrainedTaps(())
    if spec.angelslim_ids:  # its trainer joins the states as listed
        return TrainedTaps(shifted(spec.angelslim_ids))
    if not nested:
        return TrainedTaps(top) if top else TrainedTaps(target.default_taps if target else None, is_default=True)
    read = sglang_taps(nested, target)
    if top and (read == top or (read is None and top == ascending(shifted(nested)))):
        return TrainedTaps(top)
    if spec.dialect == "modelopt":
        read = ascending(shifted(nested))
    if top and top != read and (read or top != ascending(nested)):
        given = f"the taps {show(read)}" if read else "other taps"
        return TrainedTaps(
            read, doubt=f"The ids in eagle_config give {given}, but those at the top level give {show(top)}."
        )
    if target and spec.dialect != "modelopt" and ascending(nested) == target.default_taps != read:
        doubt = f"The ids {show(nested)} equal the default taps, but for this target SGLang reads them as {show(read)}."
        return TrainedTaps(read, doubt=doubt)
    return TrainedTaps(read)
