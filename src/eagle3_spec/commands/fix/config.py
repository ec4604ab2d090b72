"""The changes that `fix` makes to config.json.

None of them changes what the draft computes. Each one takes something that the files already show, and writes it in
the keys that the engines read.
"""

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.fix.rewrite import Refusal, Rewrite
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.checks import setting_issues
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import EngineFailure
from eagle3_spec.rules.families.fields import is_local_path
from eagle3_spec.spec.config.formats import LAYER_KEY, VERIFIER_NAME
from eagle3_spec.spec.config.models import LayerConfig
from eagle3_spec.spec.draft import Taps, ascending
from eagle3_spec.spec.normalise import configured_windows
from eagle3_spec.spec.paths import ABSENT, lookup, walk
from eagle3_spec.spec.rope import UNSCALED_YARN, active_key, resolve_rope
from eagle3_spec.wording import show

ASK_FOR_TAPS = (
    "Give the taps that the draft was trained on with --taps. Tap t is the target's hidden state after t layers."
)
_CLASS_REASON = "the draft class that matches these tensors"
_SPECULATORS_ONLY = (LAYER_KEY, "speculators_config", "speculators_model_type", "auto_map", "embed_requires_grad")


def tap_count_in_weights(draft: Checkpoint) -> int:
    """Return the number of aux hidden states that the weights read, even if the config lists another number of ids."""
    spec = draft.from_weights
    if not spec.uses_taps:
        return 0
    implied = draft.layout_or_assumed.weakly_implied
    return next((size.value for size in implied if size.field == spec.tap_count_field), spec.tap_count)


def taps_to_write(rewrite: Rewrite) -> Taps | None:
    """Return the taps that the copy must have, or raise `Refusal` if they would have to be guessed.

    Return None if the taps depend on a target that was not given, but every engine already reads them correctly.
    """
    draft = rewrite.draft
    spec = draft.from_weights
    if requested := rewrite.requested_taps:
        if len(requested) != (needed := tap_count_in_weights(draft)):
            raise Refusal(f"--taps lists {len(requested)} layers, but the draft reads {needed} aux hidden states.")
        return requested
    if spec.uses_default_taps and not spec.algorithm.has_default_taps:
        raise Refusal(f"The config does not say which target layers the draft reads. {ASK_FOR_TAPS}")
    if not spec.uses_taps or all(_reads_correct_taps(engine, draft) for engine in rewrite.engines):
        return spec.taps
    if spec.taps_ambiguity:
        raise Refusal(f"{spec.taps_ambiguity} {ASK_FOR_TAPS}")
    if spec.taps is None:
        ids = show(spec.target_dependent_ids)
        raise Refusal(f"Which layers the aux layer ids {ids} refer to depends on the target's class. Add --target.")
    if spec.taps != ascending(spec.taps):
        raise Refusal(
            f"fc expects the taps in the order {show(spec.taps)}, but the engines concatenate them in ascending order. "
            "Add --reorder-fc to reorder the columns of fc."
        )
    return spec.taps


def _reads_correct_taps(engine: Engine, draft: Checkpoint) -> bool:
    spec = draft.from_weights
    can_be_compared = spec.taps is not None or spec.uses_default_taps or engine.ids_path in spec.ids
    return can_be_compared and engine.launched_taps(draft) == spec.taps


def fix_config(rewrite: Rewrite, taps: Taps | None) -> None:
    """Make every change to the config that the engines need in order to serve the draft with these taps."""
    draft = rewrite.draft
    if draft.rope_theta_is_unknown and draft.target:
        raise Refusal(
            "The config has no rope_theta, and the files do not show whether the draft was trained with the default "
            f"10000 or with the target's {draft.target.rope_theta:g}. Add the trained rope_theta to the config."
        )
    if draft.document and draft.document.faults:
        if "\N{REPLACEMENT CHARACTER}" in draft.document.text:
            raise Refusal("config.json has bytes that are not UTF-8, and fix cannot guess them. Save it as UTF-8.")
        rewrite.changes.append("config.json rewritten as plain UTF-8 JSON (a repeated key keeps its last value)")
    _fix_errors(rewrite)
    is_speculators_config = draft.from_weights.trainer_format.is_speculators
    if is_speculators_config and not all(_can_keep_format(engine, draft, taps) for engine in rewrite.engines):
        _convert_to_standard_config(rewrite, taps)
    if rewrite.requested_taps:
        _write_requested_taps(rewrite, rewrite.requested_taps)
    for engine in rewrite.engines:
        try:
            for path, value, reason in engine.required_config_edits(draft, taps):
                rewrite.set(path, value, reason)
        except EngineFailure as failure:
            raise Refusal(f"{engine.label} {failure.issue.reason}.") from None
    _write_implied_settings(rewrite, taps)
    _remove_local_paths(rewrite)


def _fix_errors(rewrite: Rewrite) -> None:
    """Correct the values that are wrong for every engine."""
    draft = rewrite.draft
    spec = draft.from_weights
    fields = draft.parsed.flat
    trainer = spec.trainer_format.title
    for path, _, value in draft.parsed.mistyped_values():
        rewrite.set(path, value, "the same value, in the JSON type that the engines need")
    for implied in draft.layout_or_assumed.implied:
        if implied.field != spec.tap_count_field:  # that field is written together with the taps
            rewrite.set(spec.path_of(implied.field), implied.value, "to match the weights")
    rewrite.set(spec.path_of("num_hidden_layers"), spec.num_hidden_layers, "the number of layers in the weights")
    if len(layer_types := fields.layer_types or ()) > spec.num_hidden_layers:
        stored_types = list(layer_types[: spec.num_hidden_layers])
        rewrite.set(spec.path_of("layer_types"), stored_types, "one entry for each layer in the weights")
    if spec.trainer_format.ignores_window and configured_windows(fields):
        _remove_sliding_window(rewrite, f"{trainer} trains without a sliding window")
    if spec.rope != resolve_rope(fields):  # the config asks for attention scaling, but the trainer ignores that
        for key, value in UNSCALED_YARN.items():
            rewrite.set((active_key(fields), key), value, f"{trainer} trains without YaRN's attention scaling")
    if "class" in rewrite.error_topics or "architectures" in draft.parsed.invalid_keys:
        rewrite.set(("architectures",), [spec.portable_class], _CLASS_REASON)


def _remove_sliding_window(rewrite: Rewrite, reason: str) -> None:
    rewrite.set(("layer_types",), ["full_attention"] * rewrite.draft.from_weights.num_hidden_layers, reason)
    rewrite.set(("sliding_window",), None, reason)
    if rewrite.config.get("use_sliding_window"):
        rewrite.set(("use_sliding_window",), False, reason)


def _can_keep_format(engine: Engine, draft: Checkpoint, taps: Taps | None) -> bool:
    """Return whether the engine builds the trained model from the config in its present format."""
    if engine.prefers_standard_config:
        return False
    flags = engine.needed_flags(draft, Flags())
    try:
        in_engine = engine.build(draft, flags)
    except EngineFailure:
        return False
    tap_count = len(taps) if taps else draft.from_weights.tap_count
    return in_engine.tap_count == tap_count and not any(setting_issues(engine, draft, in_engine, flags))


def _convert_to_standard_config(rewrite: Rewrite, taps: Taps | None) -> None:
    """Convert a speculators config to a standard config, which has the layer's settings at the top level.

    The keys that speculators ignores are dropped, because they would take effect in a standard config.
    """
    config = rewrite.config
    spec = rewrite.draft.from_weights
    standard_keys = set(type(rewrite.draft.parsed.flat).model_fields)
    ignored_in_layer = standard_keys - set(LayerConfig.model_fields)
    ignored_at_top_level = {*standard_keys, *_SPECULATORS_ONLY} - set(spec.trainer_format.top_level_keys)
    rewrite.config = {
        # Without speculators_version the config would look like SpecForge's, where some keys mean something else.
        "speculators_version": "unknown",
        **{key: value for key, value in config[LAYER_KEY].items() if key not in ignored_in_layer},
        **{key: value for key, value in config.items() if key not in ignored_at_top_level and value is not None},
        "model_type": spec.model_type,
        "draft_vocab_size": spec.draft_vocab_size,
    }
    rewrite.changes.append(f"speculators config → standard config (the keys in {LAYER_KEY} move to the top level)")
    rewrite.set(("architectures",), [spec.portable_class], _CLASS_REASON)
    for path, value in spec.algorithm.explicit_keys(spec, taps):
        rewrite.set(path, value, "so that every engine uses the trained value")


def _write_requested_taps(rewrite: Rewrite, taps: Taps) -> None:
    """Write the user's taps into each list of ids that the config has. Remove a list that cannot express them."""
    spec = rewrite.draft.from_weights
    reason = f"to match the taps {show(taps)}"
    if taps != spec.taps or spec.taps_ambiguity:
        for path in spec.ids:
            ids = spec.algorithm.ids_for_taps(spec, rewrite.draft.target, path, taps)
            rewrite.set(path, ABSENT if ids is None else list(ids), reason)
    if rewrite.config.get(spec.tap_count_field):
        rewrite.set((spec.tap_count_field,), len(taps), reason)


def _write_implied_settings(rewrite: Rewrite, taps: Taps | None) -> None:
    """Write out rope_theta and the taps, if the source's trainer format implied them and the copy's does not."""
    old = rewrite.draft.from_weights
    new = rewrite.draft.algorithm.parse(rewrite.config, rewrite.draft.target)
    theta_was_implied = old.trainer_format.ignores_rope_theta and not new.trainer_format.ignores_rope_theta
    if theta_was_implied and "rope_theta" in new.defaulted:
        rewrite.set(("rope_theta",), old.rope.theta, f"{old.trainer_format.title} always trains with this value")
    if taps and new.taps != taps:
        path = old.algorithm.taps_key
        ids = old.algorithm.ids_for_taps(new, rewrite.draft.target, path, taps)
        rewrite.set(path, list(ids or ()), "so that the config still gives the trained taps")


def _remove_local_paths(rewrite: Rewrite) -> None:
    """Remove the paths of the training machine. Trainers store a model's name as it was given, often as a folder."""
    for path, value in list(walk(rewrite.config)):
        if path[-1:] == ("_name_or_path",) and is_local_path(value):
            rewrite.set(path, ABSENT, "a local path, which no engine reads")
    hub = rewrite.draft.target_files.location.hub if rewrite.draft.target_files else None
    if hub and not hub.file and is_local_path(lookup(rewrite.config, VERIFIER_NAME)):
        rewrite.set(VERIFIER_NAME, hub.repo, "the target's name on the Hub replaces a local path")
