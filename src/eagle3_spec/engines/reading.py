"""What goes wrong when one release reads a draft under given flags."""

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

NEEDS_TARGET = "cannot be judged on the taps, width, context and dtype without a target"


def read(engine: Engine, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
    yield from flags.faults
    if flags.remote_code is False and needs_remote_code(engine.release, draft):
        fix = "Read that code, and if you trust it, add --trust-remote-code."
        yield Issue("fails", "cannot load this target without running its own code", fix=fix)
    if (container := draft.location.config_container) and not engine.loads(container):
        source = "but only the checkpoint that it was converted from"
        yield Issue("fails", f"loads no {draft.algorithm.title} draft from a {container.title}, {source}")
        return
    if (container := draft.target_container) and not engine.loads(container):
        yield Issue("unknown", f"cannot be judged with a target in {container.title}")
        return
    try:
        in_engine = engine.build(draft, flags)
        if undetermined := list(undetermined_settings(engine.release, draft, in_engine.layer_kind)):
            yield from undetermined
            return
        if flags.tp and (sizes := uneven_sizes(engine, in_engine, draft.target, flags.tp)):
            yield Issue("fails", f"cannot split {listing(sizes.values(), 6)} over {flags.tp} GPUs", "split")
        yield from _capture_issues(engine, draft.target, flags) if draft.target else ()
        yield from _target_issues(draft, in_engine)
        yield from engine.other_issues(draft, in_engine, flags)
        yield from _model_issues(engine, draft, in_engine, flags) or _unconfirmed(engine, draft, flags)
        yield from _tap_issues(engine, draft, in_engine, flags)
    except EngineFailure as raised:
        yield raised.issue


def _model_issues(engine: Engine, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> list[Issue]:
    """How the model that the engine builds differs from the trained one, in its weights or its settings."""
    return [*weight_issues(engine, draft, in_engine), *setting_issues(engine, draft, in_engine, flags)]


def _unconfirmed(engine: Engine, draft: Checkpoint, flags: Flags) -> Iterator[Issue]:
    """A release that was never run is not `ok` for a draft that the nearest releases which were run mishandle."""
    for other in engine.nearest_run_releases():
        try:
            issues = _model_issues(other, draft, other.build(draft, flags), flags)
        except EngineFailure as raised:
            issues = [raised.issue]
        if issues:
            yield Issue("unknown", f"has not been run in this release, and {other.version} {issues[0].reason}")
            return


def uneven_sizes(engine: Engine, spec: DraftSpec, target: TargetSpec | None, tp: int) -> dict[str | None, str]:
    """What the engine cannot split over `tp` GPUs, in words, by config key. The target's heads have the key None."""
    splits = engine.splits(spec, tp)  # empty for an engine without tensor parallelism
    uneven = [name for name, fits in splits.items() if not fits]
    if splits and not uneven and target and target.heads and target.heads % tp:
        return {None: f"the target's {target.heads} heads"}
    return {name: f"{name} {getattr(spec, name)}" for name in uneven}


def _capture_issues(engine: Engine, target: TargetSpec, flags: Flags) -> Iterator[Issue]:
    release, name = engine.release, clip(target.architecture) or "a target without architectures"
    if not flags.own_target_class:
        yield Issue(
            "unknown", "is not known to capture aux hidden states with this --model-impl", fix="Drop --model-impl."
        )
    elif target.architecture in release.refused:
        yield Issue("fails", f"cannot capture aux hidden states from {name}", "target")
    elif release.model_types and not any(word in target.text_type for word in release.model_types):
        yield Issue("fails", f"refuses EAGLE-3 for the target's model_type, {clip(target.text_type)}", "target")
    elif target.architecture not in release.targets:
        yield Issue("unknown", f"is not known to capture aux hidden states from {name}{_known_from(engine, target)}")
    elif not release.capture(target.architecture).whole_state:
        yield Issue("degrades", f"captures the states of {name} without their residual stream", "target")
    elif flags.stages > 1 and not release.capture(target.architecture).pipeline:
        reason = f"cannot pass the aux hidden states of {name} from one pipeline stage to the next"
        yield Issue("fails", reason, fix="Drop the pipeline-parallel size, and split by tensors alone.")


def _known_from(engine: Engine, target: TargetSpec) -> str:
    """A clause on the first later release that captures from this class. Empty if there is none."""
    later = (versions := engine.known_versions())[versions.index(engine.release.version) + 1 :]
    first = next((version for version in later if target.architecture in engine.load(version).targets), None)
    return f" before {first}" if first else ""


def _target_issues(draft: Checkpoint, in_engine: DraftSpec) -> Iterator[Issue]:
    if (target := draft.target) is None:
        yield Issue("unknown", NEEDS_TARGET)
        return
    if getattr(draft.from_weights, key := draft.from_weights.state_width_key) != target.hidden_size:
        yield Issue("fails", f"raises at the first request, because {key} is not the target's hidden_size")
    if in_engine.vocab_size < target.vocab_size:
        yield Issue("unknown", "cannot be judged, because the target has tokens beyond the draft's vocab_size")
    if max(draft.proposed_tokens, default=draft.from_weights.draft_vocab_size - 1) >= target.vocab_size:
        yield Issue("degrades", "lets the draft propose tokens beyond the target's vocab_size")
    if draft.rope_theta_is_unknown:
        yield Issue("unknown", f"uses the RoPE base {DEFAULT_THETA:g}, because the config has no rope_theta")


def setting_issues(engine: Engine, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
    """Compare the settings that no shape shows. The taps are compared apart, since they depend on the target."""
    spec = draft.from_config
    context = flags.context or (draft.target.context if draft.target else spec.rope.max_length)
    trained, served = spec.computation(context), in_engine.computation(context)
    changed = differences(trained, served)
    # If the engine builds another kind of attention, the tensors show that, and RoPE adds nothing.
    if (rope := [name for name in changed if name.startswith("rope_")]) and spec.mla == in_engine.mla:
        reason = f"does not compute RoPE with the config's {listing(name.removeprefix('rope_') for name in rope)}"
        yield Issue("degrades", reason, path=spec.path_of("rope_theta"))
    if "attention_scale" in changed and spec.mla == in_engine.mla:
        factors = f"by {served['attention_scale']:.3g} for YaRN, and the draft was trained with"
        reason = f"scales the attention {factors} {trained['attention_scale']:.3g}"
        yield Issue("degrades", reason, path=spec.path_of("rope_theta"))
    for name in (name for name in changed if name not in (*rope, "attention_scale")):
        path, fix = spec.path_of(name), engine.window_fix(draft) if name == "sliding_window" else None
        reason = f"ignores {path[-1]}" if trained[name] else f"turns {name} on if the key is absent"
        if name == "sliding_window" and spec.trainer_format.ignores_window:
            reason = f"applies the config's sliding window, which {spec.trainer_format.title} does not train with"
        if fix and flags.window:
            reason = f"gives the draft a window of {flags.window:,} positions, which it was not trained with"
        yield Issue("degrades", reason, path=path, fix=fix)
    if draft.unsupported_settings:
        yield Issue("unknown", f"cannot be judged, because the contract does not cover {draft.unsupported_settings[0]}")
    else:
        yield from unsupported_keys(engine.release, draft, in_engine.layer_kind, engine.handled_keys)
    yield from unsupported_rope_keys(engine.release, draft)


def captured_taps(engine: Engine, draft: Checkpoint, flags: Flags) -> Taps | None:
    """The engines silently skip an id that repeats or that matches no layer."""
    asked = engine.taps(draft, flags) if draft.from_config.uses_taps else ()
    if not asked:
        return asked
    first, last = 0, max(asked)
    if target := draft.target:
        capture = engine.release.capture(target.architecture)
        first, last = (0 if capture.first_tap else 1), target.layers - (0 if capture.last_tap else 1)
    taps = [tap for tap in asked if first <= tap <= last]
    return tuple(sorted({*taps}) if engine.sorts_taps else taps)


def _tap_issues(engine: Engine, draft: Checkpoint, in_engine: DraftSpec, flags: Flags) -> Iterator[Issue]:
    spec, taps = draft.from_config, captured_taps(engine, draft, flags)
    if not spec.uses_taps:
        return
    path, why = spec.taps_path, _why_no_ids(engine, spec)
    topic: Topic | None = "taps" if spec.taps_doubt else None
    if taps is not None and len(taps) != in_engine.tap_count:
        reason = f"captures the taps {show(taps)}, but builds fc for {in_engine.tap_count} states"
        lost = sorted({*(engine.taps(draft, flags) or ())} - {*taps})
        yield Issue("fails", reason + (f", because this target gives no tap {lost[0]}" if lost else ""), path=path)
    elif taps is not None and spec.taps and taps != spec.taps and spec.uses_default_taps:
        reason = f"has the default taps {show(taps)} for this target, and the config does not say which were trained"
        yield Issue("unknown", reason, path=path)
    elif taps is not None and spec.taps and len(taps) != len(spec.taps) and draft.layout_or_assumed.weakly_implied:
        yield Issue("unknown", f"captures the taps {show(taps)}, and the config lists another number", path=path)
    elif taps is not None and spec.taps is not None and taps != spec.taps:
        why = f". {spec.taps_doubt.removesuffix('.')}" if spec.taps_doubt else why
        yield Issue(
            "degrades", f"captures the taps {show(taps)}, not {show(spec.taps)}{why}", topic, path, trusts_taps=True
        )
    elif taps is None and why and not spec.uses_default_taps and not flags.taps:
        # Even without the target, the ids can rule out the default taps under either numbering.
        ids = ascending(spec.target_dependent_ids)
        if not any(map(spec.algorithm.could_be_default_taps, [spec.taps] if spec.taps else [ids, shifted(ids)])):
            yield Issue("degrades", f"captures its default taps{why}", topic, path)


def _why_no_ids(engine: Engine, spec: DraftSpec) -> str:
    """A clause on why the engine finds no aux layer ids. Empty if it finds them."""
    if (path := engine.ids_path) is None:
        return ", because it reads no aux layer ids from the config"
    level = "the top-level " if len(path) == 1 else ""
    return "" if spec.ids.get(path) else f", because it reads only {level}{dotted(path)}, which is absent"
