"""The settings in which two drafts differ, by their meaning and not their spelling."""

from typing import Any

from eagle3_spec.report.diff import SettingChange
from eagle3_spec.spec.draft import DraftSpec, Taps, ascending, differences, shifted
from eagle3_spec.spec.paths import ConfigPath, pointer

_SIZES = ("num_hidden_layers", "hidden_size", "target_hidden_size", "intermediate_size", "vocab_size")
_OF_ROPE = {"rope_frequencies", "rope_amplitude", "attention_scale"}


def setting_changes(a: DraftSpec, b: DraftSpec) -> list[SettingChange]:
    attention = a.attention_sizes if a.mla == b.mla else ()
    others = (row.name for row in a.plain_settings() if row.changes != "computation")
    values = {key: (getattr(a, key), getattr(b, key)) for key in (*_SIZES, *attention, "draft_vocab_size", *others)}
    values |= {"dtype": (a.dtype, b.dtype)} if a.dtype and b.dtype else {}
    values["max_position_embeddings"] = a.rope.max_length, b.rope.max_length
    values["partial_rotary_factor"] = a.rope.share, b.rope.share
    one, other = a.computation(a.rope.max_length), b.computation(b.rope.max_length)
    changed = differences(one, other)
    values |= {key: (one[key], other[key]) for key in changed if key not in {*_OF_ROPE, "taps"}}
    if "sliding_window" in values:
        values["sliding_window"] = next(iter(a.windows.values()), None), next(iter(b.windows.values()), None)
        if a.windows and b.windows and a.num_hidden_layers == b.num_hidden_layers:
            values["layer_types"] = _layer_types(a), _layer_types(b)
    if _OF_ROPE.intersection(changed):  # a change of the base alone leaves these two equal
        values["rope_scaling"] = _scaling(a), _scaling(b)
    changes = [
        _change(key, a.path_of(key), b.path_of(key), (key,), pair) for key, pair in values.items() if pair[0] != pair[1]
    ]
    if not _same_taps(a, b):
        changes.append(_change("taps", a.taps_path, b.taps_path, a.algorithm.taps_key, (_taps(a), _taps(b))))
    return changes


def _change(name: str, in_a: ConfigPath, in_b: ConfigPath, flat: ConfigPath, values: tuple[Any, Any]) -> SettingChange:
    return SettingChange(setting=name, pointer=pointer(in_a if in_a == in_b else flat), a=values[0], b=values[1])


def _layer_types(spec: DraftSpec) -> list[str]:
    return [f"{'sliding' if index in spec.windows else 'full'}_attention" for index in range(spec.num_hidden_layers)]


def _scaling(spec: DraftSpec) -> dict[str, Any] | None:
    if spec.rope.kind == "default":
        return None
    stated = spec.rope.options.model_dump(exclude_unset=True, exclude_none=True, exclude={"type", "rope_theta"})
    implied = {"original_max_position_embeddings": spec.rope.original_length} if spec.rope.kind != "linear" else {}
    return {"rope_type": spec.rope.kind} | stated | implied


def tap_readings(spec: DraftSpec) -> set[Taps]:
    """Without a target, the layer ids may stand for two sets of taps. Empty for the default taps."""
    if spec.taps is not None:
        return {spec.taps}
    if spec.uses_default_taps:
        return set()
    ids = ascending(spec.target_dependent_ids)
    return {ids} if ids == spec.ids.get(spec.algorithm.taps_key) and not spec.taps_doubt else {ids, shifted(ids)}


def _same_taps(a: DraftSpec, b: DraftSpec) -> bool:
    if b.taps_doubt and not a.taps_doubt:
        return False
    one, other = tap_readings(a), tap_readings(b)
    # One list of ids that both keep, and that one of them leaves open, means the same for their target.
    has_same_ids = a.target_dependent_ids == b.target_dependent_ids
    return one == other or (has_same_ids and bool(one & other))


def _taps(spec: DraftSpec) -> object:
    """The taps, or the lists of ids if the config alone does not decide them."""
    readings = tap_readings(spec)
    if len(readings) > 1 or spec.taps_doubt:
        return {str(path[0]): list(ids) for path, ids in spec.ids.items()}
    return list(readings.pop()) if readings else None
