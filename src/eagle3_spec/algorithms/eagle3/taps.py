"""Turn the aux layer ids of a config into taps. Tap t is the target's hidden state after t layers."""

from dataclasses import replace
from typing import TYPE_CHECKING

from eagle3_spec.algorithms.eagle3.config import standard_config
from eagle3_spec.algorithms.eagle3.formats import trainer_id_offsets
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, TOP_LEVEL_IDS, Eagle3Spec
from eagle3_spec.facts.releases import Release, load_release
from eagle3_spec.spec.draft import Taps, ascending, shifted
from eagle3_spec.spec.paths import ConfigPath
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import show

if TYPE_CHECKING:
    from eagle3_spec.checkpoint.draft import Checkpoint


def eagle_config_taps(ids: Taps, target: TargetSpec | None, sglang: Release | None = None) -> Taps | None:
    """The taps for the ids in eagle_config. None if they depend on a target that is not given.

    SpecForge captures its training states through SGLang, so the newest release also decides what a draft's ids mean.
    """
    sglang = sglang or load_release("sglang")
    if not ids or target is None:
        is_plain = not ids or ids[0] == 1 or all(item.numbering == "add-one" for item in sglang.targets.values())
        return ascending(shifted(ids)) if is_plain else None
    unshifted = {"as-given": True, "first-id": ids[0] != 1, "last-id": max(ids) == target.layers}
    return ascending(ids if unshifted.get(sglang.capture(target.architecture).numbering) else shifted(ids))


def eagle_config_ids(taps: Taps, target: TargetSpec | None, sglang: Release | None = None) -> Taps | None:
    """The ids in eagle_config that give these taps, if there are any."""
    candidates = (shifted(taps, -1), taps)
    return next((ids for ids in candidates if min(ids) >= 0 and eagle_config_taps(ids, target, sglang) == taps), None)


def default_taps(target: TargetSpec) -> Taps:
    return 2, target.layers // 2, target.layers - 3


def could_be_default(taps: Taps) -> bool:
    """Whether these are (2, N // 2, N − 3) for some N."""
    return len(taps) == 3 and taps[0] == 2 and taps[1] == (taps[2] + 3) // 2


def with_taps(spec: Eagle3Spec, target: TargetSpec | None) -> Eagle3Spec:
    """The spec with the taps that the draft was presumably trained on."""
    trainer_format, top = spec.trainer_format, ascending(spec.ids.get(TOP_LEVEL_IDS, ()))
    if not spec.use_aux_hidden_state:
        return replace(spec, taps=())
    for place, added in trainer_id_offsets(trainer_format).items():
        if own := spec.ids.get(place):
            return replace(spec, taps=shifted(own, added))  # such trainers join the states as listed
    if not (nested := spec.ids.get(EAGLE_CONFIG_IDS)):
        return replace(spec, taps=top or (default_taps(target) if target else None))
    taps, doubt = eagle_config_taps(nested, target), None
    if top and top == (taps or ascending(shifted(nested))):
        return replace(spec, taps=top)
    offset = trainer_format.id_offset if trainer_format.ids_path == EAGLE_CONFIG_IDS else None
    if offset is not None:
        taps = ascending(shifted(nested, offset))
    if top and top != (taps or ascending(nested)):
        given = f"the taps {show(taps)}" if taps else "other taps"
        doubt = f"The ids in eagle_config give {given}, but those at the top level give {show(top)}."
    elif target and offset is None and ascending(nested) == default_taps(target) and taps != default_taps(target):
        doubt = f"The ids {show(nested)} equal the default taps, but for this target SGLang reads them as {show(taps)}."
    return replace(spec, taps=taps, taps_doubt=doubt)


def restated_ids(spec: Eagle3Spec, target: TargetSpec | None, path: ConfigPath, taps: Taps) -> Taps | None:
    """Return the ids that give these taps in the list at `path`, or None if that list cannot express them."""
    if path == EAGLE_CONFIG_IDS:
        old = spec.ids[path]
        return old if eagle_config_taps(old, target) == taps else eagle_config_ids(taps, target)
    ids = shifted(taps, -trainer_id_offsets(spec.trainer_format).get(path, 0))
    return ids if min(ids) >= 0 else None


def aux_count_in_engine(release: Release, draft: "Checkpoint", kind: str, *paths: ConfigPath) -> int:
    """Return the number of aux states that an engine builds fc for, if it counts only the ids at these paths."""
    if not release.reads(kind, "num_aux_hidden_states"):
        return 3
    listed = (len(draft.from_config.ids.get(path, ())) for path in paths)
    return next(filter(None, (standard_config(draft.parsed).num_aux_hidden_states, *listed)), 3)
