"""Changes to config.json. Each one restates what the files already say, in a spelling that the engines read."""

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.fix.rewrite import Refusal, Rewrite
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import EngineFailure
from eagle3_spec.engines.reading import setting_issues
from eagle3_spec.rules.families.fields import is_local_path
from eagle3_spec.spec.config.formats import LAYER_KEY, VERIFIER_NAME
from eagle3_spec.spec.config.models import LayerConfig
from eagle3_spec.spec.draft import Taps, ascending
from eagle3_spec.spec.normalise import stated_windows
from eagle3_spec.spec.paths import ABSENT, lookup, walk
from eagle3_spec.spec.rope import UNSCALED_YARN, active_key, resolve_rope
from eagle3_spec.wording import show

ASK_FOR_TAPS = "State the trained taps with --taps, where tap t is the target's state after t layers."
_REORDER = "Pass --reorder-fc to move its blocks."
_SPECULATORS_ONLY = (LAYER_KEY, "speculators_config", "speculators_model_type", "auto_map", "embed_requires_grad")


def fix_config(rewrite: Rewrite, taps: Taps | None) -> None:
    draft, spec = rewrite.draft, rewrite.draft.from_weights
    if draft.rope_theta_is_unknown and draft.target:
        raise Refusal(
            f"There is no rope_theta, and the files cannot tell 10000 from the target's {draft.target.rope_theta:g}. "
            "Add the base that the draft was trained with to its config."
        )
    _repair(rewrite)
    if spec.trainer_format.nested and not all(_reads_config(engine, draft, taps) for engine in rewrite.engines):
        _flatten(rewrite)
    if rewrite.stated_taps:
        _restate_ids(rewrite, rewrite.stated_taps)
    for engine in rewrite.engines:
        try:
            for path, value, why in engine.required_config_edits(draft, taps):
                rewrite.set(path, value, why)
        except EngineFailure as raised:
            raise Refusal(f"{engine.label} {raised.issue.reason}.") from None
    _keep_meaning(rewrite, taps)
    _remove_local_paths(rewrite)


def _repair(rewrite: Rewrite) -> None:
    """Mend what is wrong for every engine."""
    draft, spec = rewrite.draft, rewrite.draft.from_weights
    if draft.document and draft.document.faults:
        rewrite.changes.append("config.json is written as plain JSON in UTF-8, with the last of any repeated key")
    for path, _, value in draft.parsed.mistyped_values():
        rewrite.set(path, value, "the same value, written as the engines need it")
    for item in draft.layout_or_assumed.implied:
        if item.field != spec.tap_count_field:  # that follows from the taps
            rewrite.set(spec.path_of(item.field), item.value, "the weights imply it")
    rewrite.set(spec.path_of("num_hidden_layers"), spec.num_hidden_layers, "the number of layers that are stored")
    if len(kinds := draft.parsed.flat.layer_types or ()) > spec.num_hidden_layers:
        rewrite.set(spec.path_of("layer_types"), list(kinds[: spec.num_hidden_layers]), "the layers that are stored")
    if spec.trainer_format.ignores_window and stated_windows(draft.parsed.flat):
        _drop_window(rewrite, f"{spec.trainer_format.title} trains without a window")
    if spec.rope != resolve_rope(flat := draft.parsed.flat):
        for key, value in UNSCALED_YARN.items():
            rewrite.set((active_key(flat), key), value, f"{spec.trainer_format.title} does not scale the attention")
    if "class" in rewrite.error_topics or "architectures" in draft.parsed.unreadable:
        rewrite.set(("architectures",), [spec.portable_class], "the draft class for these tensors")


def _drop_window(rewrite: Rewrite, why: str) -> None:
    rewrite.set(("layer_types",), ["full_attention"] * rewrite.draft.from_weights.num_hidden_layers, why)
    rewrite.set(("sliding_window",), None, why)
    if rewrite.config.get("use_sliding_window"):
        rewrite.set(("use_sliding_window",), False, why)


def _reads_config(engine: Engine, draft: Checkpoint, taps: Taps | None) -> bool:
    """Whether the engine builds the right model from the config in its present layout."""
    flags = engine.needed_flags(draft, Flags())
    try:
        in_engine = engine.build(draft, flags)
    except EngineFailure:
        return False
    states = len(taps) if taps else draft.from_weights.tap_count
    return in_engine.tap_count == states and not any(setting_issues(engine, draft, in_engine, flags))


def _flatten(rewrite: Rewrite) -> None:
    """Convert the speculators layout to the flat one. Keys that it ignored are dropped, so that they gain no effect."""
    config, spec = rewrite.config, rewrite.draft.from_weights
    standard_keys = {*type(rewrite.draft.parsed.flat).model_fields}
    flat_only = standard_keys - {*LayerConfig.model_fields}
    layer = {key: value for key, value in config[LAYER_KEY].items() if key not in flat_only}
    ignored_on_top = {*standard_keys, *_SPECULATORS_ONLY} - {*spec.trainer_format.top_level_keys}
    top = {key: value for key, value in config.items() if key not in ignored_on_top and value is not None}
    stated = {"model_type": spec.model_type, "draft_vocab_size": spec.draft_vocab_size}
    # Without speculators_version, the config would be taken for SpecForge's, which gives some keys another meaning.
    rewrite.config = {"speculators_version": "unknown"} | layer | top | stated
    rewrite.changes.append(f"the speculators layout becomes the flat one: {LAYER_KEY} moves to the top level")
    rewrite.set(("architectures",), [spec.portable_class], "the draft class for these tensors")
    for name in spec.algorithm.explicit_settings:
        rewrite.set((name,), getattr(spec, name), "so that every engine uses the trained value")


def _keep_meaning(rewrite: Rewrite, taps: Taps | None) -> None:
    """State what the source's dialect implied, if the changed config no longer implies it."""
    old, new = rewrite.draft.from_weights, rewrite.draft.algorithm.parse(rewrite.config, rewrite.draft.target)
    if (
        old.trainer_format.ignores_rope_theta
        and not new.trainer_format.ignores_rope_theta
        and "rope_theta" in new.defaulted
    ):
        rewrite.set(("rope_theta",), old.rope.theta, f"{old.trainer_format.title} always trains with it")
    if taps and new.taps != taps:
        rewrite.set(old.algorithm.taps_key, list(taps), "otherwise the config would stand for other taps")


def _remove_local_paths(rewrite: Rewrite) -> None:
    """Trainers store a model's name as it was given, which is often a folder on the training machine."""
    for path, value in list(walk(rewrite.config)):
        if path[-1:] == ("_name_or_path",) and is_local_path(value):
            rewrite.set(path, ABSENT, "a local path, which no engine reads")
    hub = rewrite.draft.target_files.location.hub if rewrite.draft.target_files else None
    if hub and not hub.file and is_local_path(lookup(rewrite.config, VERIFIER_NAME)):
        rewrite.set(VERIFIER_NAME, hub.repo, "the target's name on the Hub, in place of a local path")


def aux_states(draft: Checkpoint) -> int:
    """The number of aux states that the weights read, even if the config lists another number of layers."""
    spec = draft.from_weights
    implied = (item.value for item in draft.layout_or_assumed.weakly_implied if item.field == spec.tap_count_field)
    return next(implied, spec.tap_count) if spec.uses_taps else 0


def taps_to_write(rewrite: Rewrite) -> Taps | None:
    """None if the taps depend on a target that is not given, but every engine reads them rightly anyway."""
    draft, spec = rewrite.draft, rewrite.draft.from_weights
    if stated := rewrite.stated_taps:
        if len(stated) != aux_states(draft):
            raise Refusal(f"--taps names {len(stated)} layers, but the draft reads {aux_states(draft)} aux states.")
        return stated
    if not spec.uses_taps or all(_reads_taps(engine, draft) for engine in rewrite.engines):
        return spec.taps
    if spec.taps_doubt:
        raise Refusal(f"{spec.taps_doubt} {ASK_FOR_TAPS}")
    if spec.taps is None:
        raise Refusal(
            f"What the ids {show(spec.target_dependent_ids)} mean depends on the target's class. Give --target."
        )
    if spec.taps != ascending(spec.taps):
        raise Refusal(
            f"fc reads the taps as {show(spec.taps)}, but the engines join them in ascending order. {_REORDER}"
        )
    return spec.taps


def _reads_taps(engine: Engine, draft: Checkpoint) -> bool:
    spec = draft.from_weights
    is_comparable = spec.taps is not None or spec.uses_default_taps or engine.ids_path in spec.ids
    return is_comparable and engine.launched_taps(draft) == spec.taps


def _restate_ids(rewrite: Rewrite, taps: Taps) -> None:
    """Put the stated taps into each list that the config already has. A list that cannot express them is removed."""
    spec, target = rewrite.draft.from_weights, rewrite.draft.target
    why = f"the taps are {show(taps)}"
    for path in spec.ids if taps != spec.taps or spec.taps_doubt else ():
        ids = spec.algorithm.restated_ids(spec, target, path, taps)
        rewrite.set(path, ABSENT if ids is None else list(ids), why)
    if rewrite.config.get(spec.tap_count_field):
        rewrite.set((spec.tap_count_field,), len(taps), why)
