"""Compare the settings of two drafts by value, whichever keys their configs use, and report the changes."""

from collections.abc import Iterator
from typing import Any

from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.report.diff import SettingChange
from eagle3_spec.report.validation import Finding, Severity
from eagle3_spec.rules.diff import (
    ROPE_LOST,
    SETTING_CHANGED,
    SETTING_LOST,
    TAPS_CHANGED,
    TAPS_LOST,
    TAPS_UNDECIDED,
    DiffRule,
)
from eagle3_spec.spec.draft import DraftSpec, Taps, ascending, differences, shifted
from eagle3_spec.spec.paths import dotted, pointer
from eagle3_spec.wording import show

_SIZES = ("num_hidden_layers", "hidden_size", "target_hidden_size", "intermediate_size", "vocab_size")
# The entries of `DraftSpec.computation()` that are derived from rope_scaling. Users know them only under that key.
_DERIVED_FROM_ROPE = {"rope_frequencies", "rope_amplitude", "attention_scale"}
_ONLY_ONE_IS_CORRECT = " The weights are the same, so only one of the two configs can be correct."


def setting_changes(a: DraftSpec, b: DraftSpec) -> list[SettingChange]:
    changes = []
    for name, (in_a, in_b) in (_plain_values(a, b) | _changed_computation(a, b)).items():
        if in_a != in_b:
            path = a.path_of(name) if a.path_of(name) == b.path_of(name) else (name,)
            changes.append(SettingChange(setting=name, pointer=pointer(path), a=in_a, b=in_b))
    if not _have_same_taps(a, b):
        path = a.taps_path if a.taps_path == b.taps_path else a.algorithm.taps_key
        changes.append(SettingChange(setting="taps", pointer=pointer(path), a=_taps_value(a), b=_taps_value(b)))
    return changes


def _plain_values(a: DraftSpec, b: DraftSpec) -> dict[str, tuple[Any, Any]]:
    """Return A's and B's value of each setting that can be compared directly."""
    attention_sizes = a.attention_sizes if a.mla == b.mla else ()
    options = (setting.name for setting in a.field_settings() if setting.affects != "computation")
    names = (*_SIZES, *attention_sizes, "draft_vocab_size", *options)
    values = {name: (getattr(a, name), getattr(b, name)) for name in names}
    if a.dtype and b.dtype:
        values["dtype"] = a.dtype, b.dtype
    values["max_position_embeddings"] = a.rope.max_length, b.rope.max_length
    values["partial_rotary_factor"] = a.rope.rotary_fraction, b.rope.rotary_fraction
    return values


def _changed_computation(a: DraftSpec, b: DraftSpec) -> dict[str, tuple[Any, Any]]:
    """Return A's and B's value of each setting, apart from the taps, that makes the drafts compute differently."""
    in_a = a.computation(a.rope.max_length)
    in_b = b.computation(b.rope.max_length)
    changed = differences(in_a, in_b)
    names = [name for name in changed if name not in {*_DERIVED_FROM_ROPE, "taps"}]
    values = {name: (_as_json(in_a[name]), _as_json(in_b[name])) for name in names}
    if "sliding_window" in values:
        values["sliding_window"] = next(iter(a.windows.values()), None), next(iter(b.windows.values()), None)
        if a.windows and b.windows and a.num_hidden_layers == b.num_hidden_layers:
            values["layer_types"] = _layer_types(a), _layer_types(b)
    if _DERIVED_FROM_ROPE.intersection(changed):
        # If only rope_theta changed, A's and B's rope_scaling are equal, and the caller drops this entry.
        values["rope_scaling"] = _rope_scaling(a), _rope_scaling(b)
    return values


def _as_json(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _layer_types(spec: DraftSpec) -> list[str]:
    return [f"{'sliding' if index in spec.windows else 'full'}_attention" for index in range(spec.num_hidden_layers)]


def _rope_scaling(spec: DraftSpec) -> dict[str, Any] | None:
    """Return the draft's rope_scaling in one standard form, so that equivalent configs compare as equal."""
    if spec.rope.kind == "default":
        return None
    options = spec.rope.options.model_dump(exclude_unset=True, exclude_none=True, exclude={"type", "rope_theta"})
    scaling = {"rope_type": spec.rope.kind} | options
    if spec.rope.kind != "linear":
        scaling["original_max_position_embeddings"] = spec.rope.original_length
    return scaling


def _possible_taps(spec: DraftSpec) -> set[Taps]:
    """Return the taps that the config's layer ids can mean, or an empty set for the default taps.

    SGLang adds 1 to the ids for most target classes, but not for all. Without the target, ids that only SGLang reads
    can therefore mean two sets of taps.
    """
    if spec.taps is not None:
        return {spec.taps}
    if spec.uses_default_taps:
        return set()
    ids = ascending(spec.target_dependent_ids)
    is_unambiguous = ids == spec.ids.get(spec.algorithm.taps_key) and not spec.taps_ambiguity
    return {ids} if is_unambiguous else {ids, shifted(ids)}


def _have_same_taps(a: DraftSpec, b: DraftSpec) -> bool:
    if b.taps_ambiguity and not a.taps_ambiguity:
        return False
    taps_a = _possible_taps(a)
    taps_b = _possible_taps(b)
    # The drafts share a target. So the same ids mean the same taps, even if one config cannot show which taps.
    has_same_ids = a.target_dependent_ids == b.target_dependent_ids
    return taps_a == taps_b or (has_same_ids and bool(taps_a & taps_b))


def _taps_value(spec: DraftSpec) -> Any:
    """Return the taps, None for the default taps, or the config's lists of ids if they can mean several taps."""
    possible = _possible_taps(spec)
    if len(possible) > 1 or spec.taps_ambiguity:
        return {str(path[0]): list(ids) for path, ids in spec.ids.items()}
    return list(possible.pop()) if possible else None


def setting_findings(a: DraftSpec, b: DraftSpec, changes: list[SettingChange], same_weights: bool) -> Iterator[Finding]:
    """Yield a finding for each changed setting.

    If the drafts have the same weights, one of the two values must be wrong, so a lost setting is an error. After more
    training the change may be deliberate, so it is a warning.
    """
    for change in changes:
        if change.setting == "taps":
            yield _taps_finding(a, b, change, same_weights)
        else:
            yield _setting_finding(a, b, change, same_weights)
    if not any(change.setting == "taps" for change in changes):
        yield from _lost_id_lists(a, b)


def _finding(rule: DiffRule, change: SettingChange, message: str, hint: str, severity: Severity | None) -> Finding:
    return rule.finding(
        message, hint, severity=severity, pointer=change.pointer, expected=show(change.a), actual=show(change.b)
    )


def _setting_finding(a: DraftSpec, b: DraftSpec, change: SettingChange, same_weights: bool) -> Finding:
    name = change.setting
    setting = a.algorithm.settings.get(name)
    # No tensor shape reveals these settings, so an engine cannot notice a wrong value.
    is_silent = name == "num_attention_heads" or (setting is not None and setting.affects == "computation")
    # A converter that drops a setting either omits the key or writes the default, as often happens to rope_theta.
    is_lost = name in b.defaulted - a.defaulted or (setting is not None and change.b == setting.default)
    conflict_note = _ONLY_ONE_IS_CORRECT if is_silent and same_weights else ""

    if is_silent and is_lost:
        rule = ROPE_LOST if name.startswith(("rope", "partial_rotary")) else SETTING_LOST
        value = f"of type {a.rope.kind}" if name == "rope_scaling" else show(change.a)
        message = f"A has {name} {value}, but B has lost this setting and uses the default.{conflict_note}"
        hint = f"Copy {name} from A's config to B's, unless B was trained without it. No engine will report the loss."
        return _finding(rule, change, message, hint, None if same_weights else "warning")

    message = f"{name} is {show(change.a)} in A and {show(change.b)} in B.{conflict_note}"
    if conflict_note:
        hint = "Keep the value that the draft was trained with. `eagle3-spec probe` measures which value works better."
    else:
        hint = SETTING_CHANGED.fix
    # Many conversions are made in order to change the dtype.
    return _finding(SETTING_CHANGED, change, message, hint, "note" if name == "dtype" else None)


def _taps_finding(a: DraftSpec, b: DraftSpec, change: SettingChange, same_weights: bool) -> Finding:
    severity: Severity | None = None if same_weights else "warning"  # None is the rule's own severity
    if b.taps_ambiguity and not a.taps_ambiguity:
        message = f"B's lists of aux layer ids no longer agree with each other. {b.taps_ambiguity}"
        hint = "Copy both lists of aux layer ids from A's config, unless B was trained on other taps."
        return _finding(TAPS_CHANGED, change, message, hint, severity)

    taps_a = _possible_taps(a)
    taps_b = _possible_taps(b)
    both_taps = f"A reads the target after {_describe_taps(taps_a)}, and B after {_describe_taps(taps_b)}."
    if taps_a and taps_b:
        may_agree = bool(taps_a & taps_b)
    else:
        may_agree = any(map(a.algorithm.could_be_default_taps, taps_a | taps_b))
    if may_agree:
        message = f"The taps may differ: {both_taps} Whether these are the same layers depends on the target."
        return _finding(TAPS_UNDECIDED, change, message, TAPS_UNDECIDED.fix, None)
    if not taps_b:
        return _finding(
            TAPS_LOST, change, f"B's config has lost its aux layer ids. {both_taps}", TAPS_LOST.fix, severity
        )
    message = f"The taps differ: {both_taps}{_ONLY_ONE_IS_CORRECT if same_weights else ''}"
    return _finding(TAPS_CHANGED, change, message, TAPS_CHANGED.fix, severity)


def _describe_taps(possible: set[Taps]) -> str:
    return f"layers {' or '.join(map(show, sorted(possible)))}" if possible else "the engines' default layers"


def _lost_id_lists(a: DraftSpec, b: DraftSpec) -> Iterator[Finding]:
    """Yield a finding for each engine whose list of aux layer ids B has lost, although another list remains."""
    if b.trainer_format.is_speculators or not b.ids.keys() < a.ids.keys():
        return
    for engine in (engine_for(key, a.algorithm) for key in DEFAULT_ENGINES):
        path = engine.ids_path
        if path and path in a.ids and path not in b.ids:
            yield TAPS_LOST.finding(
                f"B's config has lost {dotted(path)}, so {engine.title} will use its default taps.",
                f"Run `eagle3-spec fix` on B with --target, which restores the list if {engine.title} needs it.",
                severity="warning",
                pointer=pointer(path),
            )
