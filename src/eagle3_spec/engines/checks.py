"""Find what goes wrong when one release of an engine serves a draft with given flags.

The checks are the same for every engine. They compare the model that the engine builds with the trained model.
"""

from collections.abc import Iterator

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.config import needs_remote_code, undetermined_settings, unsupported_keys
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import EngineFailure, Issue, Topic
from eagle3_spec.engines.loading import weight_issues
from eagle3_spec.engines.rope import unsupported_rope_keys
from eagle3_spec.spec.draft import DraftSpec, Taps, ascending, differences, shifted
from eagle3_spec.spec.paths import dotted
from eagle3_spec.spec.settings import DEFAULT_THETA
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import clip, listing, show

NEEDS_TARGET = "cannot be checked without a target, whose layers, hidden size, context length and dtype matter"


def find_issues(engine: Engine, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
    """Yield every issue, up to the first one that makes the engine crash while it loads the draft."""
    yield from flags.command_issues
    if flags.remote_code is False and needs_remote_code(engine.release, draft):
        fix = "Read that code, and if you trust it, add --trust-remote-code."
        yield Issue("fails", "cannot load this target without running the target's custom code", fix=fix)
    if (container := draft.location.config_container) and not engine.can_serve(container):
        reason = f"cannot load {draft.algorithm.title} drafts from a {container.title}"
        yield Issue("fails", f"{reason}, and needs the checkpoint that the file was converted from")
        return
    if (container := draft.target_container) and not engine.can_serve(container):
        yield Issue("unknown", f"cannot be checked with a target in the {container.title} format")
        return
    try:
        in_engine = engine.build(draft, flags)
        if undetermined := list(undetermined_settings(engine.release, draft, in_engine.layer_kind)):
            yield from undetermined
            return
        if flags.tp and (sizes := uneven_sizes(engine, in_engine, draft.target, flags.tp)):
            yield Issue("fails", f"cannot split {listing(sizes.values(), 6)} over {flags.tp} GPUs", "split")
        if draft.target:
            yield from _capture_issues(engine, draft.target, flags)
        yield from _target_issues(draft, in_engine)
        yield from engine.other_issues(draft, in_engine, flags)
        yield from _model_issues(engine, draft, in_engine, flags) or _untested_release_issues(engine, draft, flags)
        yield from _tap_issues(engine, draft, in_engine, flags)
    except EngineFailure as failure:
        yield failure.issue


def _model_issues(engine: Engine, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> list[Issue]:
    """Return how the engine's model differs from the trained model, in its weights or its settings."""
    return [*weight_issues(engine, draft, in_engine), *setting_issues(engine, draft, in_engine, flags)]


def _untested_release_issues(engine: Engine, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
    """Yield an issue if we have not tested this release, and one of the nearest tested releases has a problem."""
    for tested in engine.nearest_tested_releases():
        try:
            issues = _model_issues(tested, draft, tested.build(draft, flags), flags)
        except EngineFailure as failure:
            issues = [failure.issue]
        if issues:
            reason = f"has not been tested in this release, and the nearby release {tested.version} {issues[0].reason}"
            yield Issue("unknown", reason)
            return


def uneven_sizes(engine: Engine, spec: DraftSpec, target: TargetSpec | None, tp: int) -> dict[str | None, str]:
    """Describe each size that the engine cannot split over `tp` GPUs, by config key (None for the target's heads)."""
    splits = engine.splits(spec, tp)  # empty for an engine without tensor parallelism
    uneven = [name for name, is_even in splits.items() if not is_even]
    if splits and not uneven and target and target.heads and target.heads % tp:
        return {None: f"the target's {target.heads} heads"}
    return {name: f"{name} {getattr(spec, name)}" for name in uneven}


def _capture_issues(engine: Engine, target: TargetSpec, flags: Flags) -> Iterator[Issue]:
    """Check that the engine's class for the target can hand its aux hidden states to the draft."""
    release = engine.release
    name = clip(target.architecture) or "a target whose config has no architectures"
    if not flags.uses_own_target_class:
        reason = "is not known to capture aux hidden states with this --model-impl"
        yield Issue("unknown", reason, fix="Remove --model-impl.")
    elif target.architecture in release.refused:
        yield Issue("fails", f"cannot capture aux hidden states from {name}", "target")
    elif release.model_types and not any(word in target.text_type for word in release.model_types):
        yield Issue("fails", f"rejects EAGLE-3 for a target with the model_type {clip(target.text_type)}", "target")
    elif target.architecture not in release.targets:
        supporting = (later for later in engine.later_versions() if target.architecture in engine.load(later).targets)
        first = next(supporting, None)
        until = f" before {first}" if first else ""
        yield Issue("unknown", f"is not known to capture aux hidden states from {name}{until}")
    elif not release.capture(target.architecture).whole_state:
        yield Issue("degrades", f"captures the aux hidden states of {name} without their residual stream", "target")
    elif flags.stages > 1 and not release.capture(target.architecture).pipeline:
        reason = f"cannot pass the aux hidden states of {name} from one pipeline stage to the next"
        yield Issue("fails", reason, fix="Remove the pipeline-parallel size, and use only tensor parallelism.")


def _target_issues(draft: Checkpoint, in_engine: DraftSpec) -> Iterator[Issue]:
    """Check that the draft's hidden size, vocabulary and RoPE base fit the target."""
    if (target := draft.target) is None:
        yield Issue("unknown", NEEDS_TARGET)
        return
    spec = draft.from_weights
    key = spec.target_hidden_size_key
    if getattr(spec, key) != target.hidden_size:
        reason = f"crashes on the first request, because the draft's {key} differs from the target's hidden_size"
        yield Issue("fails", reason)
    if in_engine.vocab_size < target.vocab_size:
        yield Issue("unknown", "cannot be checked, because the target has tokens beyond the draft's vocab_size")
    if max(draft.proposed_tokens, default=spec.draft_vocab_size - 1) >= target.vocab_size:
        yield Issue("degrades", "lets the draft propose tokens beyond the target's vocab_size")
    if draft.rope_theta_is_unknown:
        reason = f"falls back to a rope_theta of {DEFAULT_THETA:g} because the config sets none"
        yield Issue("unknown", f"{reason}, and the draft may have been trained with another value")


def setting_issues(engine: Engine, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
    """Compare the settings that tensor shapes do not reveal. `_tap_issues` compares the taps."""
    spec = draft.from_config
    context = flags.context or (draft.target.context if draft.target else spec.rope.max_length)
    trained = spec.computation(context)
    served = in_engine.computation(context)
    changed = differences(trained, served)
    changed_rope = [name for name in changed if name.startswith("rope_")]
    # If the engine builds another kind of attention, the tensors already show that, so RoPE is not reported too.
    if changed_rope and spec.mla == in_engine.mla:
        parts = listing(name.removeprefix("rope_") for name in changed_rope)
        yield Issue("degrades", f"does not compute RoPE with the config's {parts}", path=spec.path_of("rope_theta"))
    if "attention_scale" in changed and spec.mla == in_engine.mla:
        reason = (
            f"scales the attention scores by {served['attention_scale']:.3g} for YaRN, "
            f"but the draft was trained with {trained['attention_scale']:.3g}"
        )
        yield Issue("degrades", reason, path=spec.path_of("rope_theta"))
    for name in changed:
        if description := engine.describe_difference(name, spec, in_engine):
            yield Issue("degrades", description, path=spec.path_of(name))
        elif name not in (*changed_rope, "attention_scale"):
            yield _changed_setting_issue(engine, draft, flags, name, on_in_training=bool(trained[name]))
    if draft.unsupported_settings:
        reason = f"cannot be checked, because eagle3-spec does not support {draft.unsupported_settings[0]}"
        yield Issue("unknown", reason)
    else:
        yield from unsupported_keys(engine.release, draft, in_engine.layer_kind, engine.handled_keys)
    yield from unsupported_rope_keys(engine.release, draft)


def _changed_setting_issue(engine: Engine, draft: Checkpoint, flags: Flags, name: str, on_in_training: bool) -> Issue:
    spec = draft.from_config
    path = spec.path_of(name)
    fix = engine.window_fix(draft) if name == "sliding_window" else None
    if fix and flags.window:
        reason = f"gives the draft a sliding window of {flags.window:,} positions, which the draft was not trained with"
    elif name == "sliding_window" and spec.trainer_format.ignores_window:
        reason = f"applies the config's sliding window, which {spec.trainer_format.title} does not use in training"
    elif on_in_training:
        reason = f"ignores {path[-1]}"
    else:
        reason = f"turns {name} on when the config does not set it, but the draft was trained with it off"
    return Issue("degrades", reason, path=path, fix=fix)


def captured_taps(engine: Engine, draft: Checkpoint, flags: Flags) -> Taps | None:
    """Return the taps that the draft really receives. Engines silently skip a repeated or out-of-range layer id."""
    requested = engine.taps(draft, flags) if draft.from_config.uses_taps else ()
    if not requested:
        return requested
    first = 0
    last = max(requested)
    if target := draft.target:
        capture = engine.release.capture(target.architecture)
        first = 0 if capture.first_tap else 1  # first_tap and last_tap say whether the engine can read those taps
        last = target.layers if capture.last_tap else target.layers - 1
    taps = [tap for tap in requested if first <= tap <= last]
    return tuple(sorted({*taps}) if engine.sorts_taps else taps)


def _tap_issues(engine: Engine, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
    """Check that the engine reads the target after the same layers as in training."""
    spec = draft.from_config
    if not spec.uses_taps:
        return
    taps = captured_taps(engine, draft, flags)
    if taps is None:
        yield from _tap_issues_without_target(engine, spec, flags)
        return
    reads = f"reads the target after layers {show(taps)}"
    if len(taps) != in_engine.tap_count:
        reason = f"{reads}, but builds fc for the hidden states of {in_engine.tap_count} layers"
        if skipped := {*(engine.taps(draft, flags) or ())} - {*taps}:
            reason += f" (it cannot read this target after layer {min(skipped)})"
        yield Issue("fails", reason, None if spec.ids else "missing ids", spec.taps_path)
    elif spec.taps and taps != spec.taps and spec.uses_default_taps:
        reason = f"{reads} by default, and the config does not say which layers the draft was trained on"
        yield Issue("unknown", reason, path=spec.taps_path)
    elif spec.taps and len(taps) != len(spec.taps) and draft.layout_or_assumed.weakly_implied:
        # Only one tensor contradicts the config's sizes, so it is unclear whether the tensor or the list is wrong.
        yield Issue("unknown", f"{reads}, but the config lists a different number of layers", path=spec.taps_path)
    elif spec.taps is not None and taps != spec.taps:
        reason = f"{reads}, but the draft was trained on {show(spec.taps)}"
        if spec.taps_ambiguity:
            reason += f". {spec.taps_ambiguity.removesuffix('.')}"
        elif cause := _why_no_ids(engine, spec):
            reason += f". {engine.title} {cause}"
        topic: Topic | None = "taps" if spec.taps_ambiguity else None
        yield Issue("degrades", reason, topic, spec.taps_path, assumes_config_taps=True)


def _tap_issues_without_target(engine: Engine, spec: DraftSpec, flags: Flags) -> Iterator[Issue]:
    """Yield an issue if the engine uses its default taps, and the config's ids cannot be any target's defaults."""
    cause = _why_no_ids(engine, spec)
    if not cause or spec.uses_default_taps or flags.taps:
        return
    ids = ascending(spec.target_dependent_ids)
    # For most target classes, SGLang's id i means tap i + 1. Without the target, either meaning is possible.
    candidates = [spec.taps] if spec.taps else [ids, shifted(ids)]
    if not any(map(spec.algorithm.could_be_default_taps, candidates)):
        reason = f"reads the target after its default layers instead of those that the draft was trained on ({cause})"
        yield Issue("degrades", reason, "taps" if spec.taps_ambiguity else None, spec.taps_path)


def _why_no_ids(engine: Engine, spec: DraftSpec) -> str | None:
    """Return why the engine finds no aux layer ids, as words to follow its name. Return None if it finds them."""
    if not spec.algorithm.has_default_taps:
        return None
    if (path := engine.ids_path) is None:
        return "never reads layer ids from the config"
    level = "the top-level " if len(path) == 1 else ""
    return None if spec.ids.get(path) else f"looks only for {level}{dotted(path)}, which the config does not set"
