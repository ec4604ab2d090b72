"""Convert between a config's aux layer ids and taps. Tap t is the target's hidden state after t layers."""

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


def default_taps(target: TargetSpec) -> Taps:
    """Return the taps that the engines use if the config lists no layer ids."""
    return 2, target.layers // 2, target.layers - 3


def could_be_default(taps: Taps) -> bool:
    """Return whether the taps are (2, N // 2, N − 3) for some number of layers N."""
    return len(taps) == 3 and taps[0] == 2 and taps[1] == (taps[2] + 3) // 2


def eagle_config_taps(ids: Taps, target: TargetSpec | None, sglang: Release | None = None) -> Taps | None:
    """Return the taps that SGLang reads for the ids in eagle_config, or None if that needs a target and none is given.

    SpecForge captures its training data with SGLang, so by default the newest SGLang release decides what the ids mean.
    """
    sglang = sglang or load_release("sglang")
    if not ids:
        return ()
    if target is None:
        # A list that starts with 1 is taken to be in the usual numbering, in which SGLang adds one to each id.
        adds_one = ids[0] == 1 or all(capture.numbering == "add-one" for capture in sglang.targets.values())
        return ascending(shifted(ids)) if adds_one else None
    # SGLang adds one to each id, unless the target's class numbers its layers in one of these ways.
    ids_are_taps = {"as-given": True, "first-id": ids[0] != 1, "last-id": max(ids) == target.layers}
    numbering = sglang.capture(target.architecture).numbering
    return ascending(ids if ids_are_taps.get(numbering) else shifted(ids))


def eagle_config_ids(taps: Taps, target: TargetSpec | None, sglang: Release | None = None) -> Taps | None:
    """Return the ids to write in eagle_config so that SGLang reads these taps, or None if there are none."""
    candidates = (shifted(taps, -1), taps)
    return next((ids for ids in candidates if min(ids) >= 0 and eagle_config_taps(ids, target, sglang) == taps), None)


def with_taps(spec: Eagle3Spec, target: TargetSpec | None) -> Eagle3Spec:
    """Return the spec with the taps that the draft was probably trained on."""
    if not spec.use_aux_hidden_state:
        return replace(spec, taps=())
    for path, offset in trainer_id_offsets(spec.trainer_format).items():
        if trainer_ids := spec.ids.get(path):
            # These trainers concatenate the hidden states in the order of the list, so the taps are not sorted.
            return replace(spec, taps=shifted(trainer_ids, offset))
    top_level_taps = ascending(spec.ids.get(TOP_LEVEL_IDS, ()))
    if spec.ids.get(EAGLE_CONFIG_IDS):
        return _with_eagle_config_taps(spec, target, top_level_taps)
    if top_level_taps:
        return replace(spec, taps=top_level_taps)
    return replace(spec, taps=default_taps(target) if target else None)


def _with_eagle_config_taps(spec: Eagle3Spec, target: TargetSpec | None, top_level_taps: Taps) -> Eagle3Spec:
    """Take the taps from the ids in eagle_config, and record any reason to think that the ids mean other taps."""
    ids = spec.ids[EAGLE_CONFIG_IDS]
    taps = eagle_config_taps(ids, target)
    if top_level_taps == (taps or ascending(shifted(ids))):  # both lists agree; without a target, assume id + 1
        return replace(spec, taps=top_level_taps)
    offset = spec.trainer_format.id_offset if spec.trainer_format.ids_path == EAGLE_CONFIG_IDS else None
    if offset is not None:  # the trainer has its own numbering, which does not depend on the target
        taps = ascending(shifted(ids, offset))
    ambiguity = None
    if top_level_taps and top_level_taps != (taps or ascending(ids)):
        described = f"layers {show(taps)}" if taps else "other layers"
        ambiguity = (
            f"The top-level ids make the draft read the target after layers {show(top_level_taps)}, "
            f"but the ids in eagle_config mean {described}."
        )
    elif target and offset is None and ascending(ids) == default_taps(target) and taps != default_taps(target):
        ambiguity = (
            f"The ids {show(ids)} in eagle_config equal the default taps, but SGLang numbers this target's layers "
            f"differently, and reads the target after layers {show(taps)}."
        )
    return replace(spec, taps=taps, taps_ambiguity=ambiguity)


def ids_for_taps(spec: Eagle3Spec, target: TargetSpec | None, path: ConfigPath, taps: Taps) -> Taps | None:
    """Return the layer ids that mean these taps in the config key `path`, or None if there are no such ids."""
    if path == EAGLE_CONFIG_IDS:
        current = spec.ids[path]
        return current if eagle_config_taps(current, target) == taps else eagle_config_ids(taps, target)
    ids = shifted(taps, -trainer_id_offsets(spec.trainer_format).get(path, 0))
    return ids if min(ids) >= 0 else None


def aux_count_in_engine(release: Release, draft: "Checkpoint", kind: str, *paths: ConfigPath) -> int:
    """Return the number of aux hidden states that an engine sizes fc for.

    `kind` is the kind of layer that the engine builds, and `paths` are the lists of layer ids that it counts.
    """
    if not release.reads(kind, "num_aux_hidden_states"):
        return 3
    list_lengths = (len(draft.from_config.ids.get(path, ())) for path in paths)
    return next(filter(None, (standard_config(draft.parsed).num_aux_hidden_states, *list_lengths)), 3)
