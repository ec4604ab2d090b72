"""Give a verdict, by comparing the model that an engine builds with the one that was trained."""

from collections.abc import Iterator
from dataclasses import dataclass

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.issues import Effect, EngineFailure, Issue, Topic
from eagle3_spec.engines.loading import weight_issues
from eagle3_spec.report.validation import Verdict, VerdictName
from eagle3_spec.spec.config.dialects import EAGLE_CONFIG_IDS, IDS_KEY
from eagle3_spec.spec.draft import DraftSpec, Taps
from eagle3_spec.spec.pointers import dotted
from eagle3_spec.spec.rope import DEFAULT_THETA
from eagle3_spec.spec.taps import ascending, could_be_default, shifted
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.wording import clip, listing, show

_WORST_FIRST: tuple[Effect, ...] = ("fails", "unreadable", "degrades", "unknown")


@dataclass(frozen=True)
class Judgement:
    engine: Engine
    issues: list[Issue]
    """Under the engine's default flags."""
    issues_with_flags: list[Issue]
    """Those that remain under the flags that `launch` prints."""
    taps: Taps | None = None
    draft_has_errors: bool = False

    @property
    def outcome(self) -> VerdictName:
        effects = {issue.effect for issue in self.issues}
        if any(issue.is_decided for issue in self.issues):
            return "fails" if "fails" in effects else "degrades"
        return "unknown" if effects else "ok"

    @property
    def blocking_issues(self) -> list[Issue]:
        """What keeps `launch` from printing a command. If the draft has an error, undecided issues do too."""
        return [issue for issue in self.issues_with_flags if issue.is_decided or self.draft_has_errors]

    def sentence(self, issue: Issue) -> str:
        return f"{self.engine.title} {issue.reason}"

    def verdict(self) -> Verdict:
        issues = sorted(self.issues, key=lambda issue: _WORST_FIRST.index(issue.effect))
        return Verdict(
            version=self.engine.release.version,
            evidence=self.engine.release.evidence,
            verdict=self.outcome,
            taps=None if self.taps is None else list(self.taps),
            reasons=[self.sentence(issue) for issue in issues if issue.is_decided],
            undecided=[self.sentence(issue) for issue in issues if not issue.is_decided],
            flags_mend=self.outcome in ("fails", "degrades") and not self.blocking_issues,
        )


def judge(engine: Engine, draft: Checkpoint, known: tuple[Issue, ...], has_errors: bool, tp: int | None) -> Judgement:
    """`known` holds the effects of the rules' findings, which are the same in every engine."""
    # The first finding that stops every engine is reason enough.
    fatal = [issue for effect in ("fails", "unreadable") for issue in known if issue.effect == effect][:1]
    if not draft.has_config or draft.uncovered or (draft.weights and not draft.has_layout):
        issues = fatal or [Issue("unknown", f"cannot be judged, because {draft.blocked()}")]
        return Judgement(engine, issues, issues, None, has_errors)
    default, flagged = (fatal or [*_read(engine, draft, with_flags, tp), *known] for with_flags in (False, True))
    taps = None if IDS_KEY in draft.parsed.unreadable else captured_taps(engine, draft, False)
    return Judgement(engine, default, flagged, taps, has_errors)


def _read(engine: Engine, draft: Checkpoint, with_flags: bool, tp: int | None) -> Iterator[Issue]:
    try:
        built = engine.build(draft, with_flags)
        if tp and (sizes := uneven_sizes(engine, built, draft.target, tp)):
            yield Issue("fails", f"cannot split {listing(sizes.values(), 6)} over {tp} GPUs", "split")
        yield from _target_issues(engine, draft, built)
        yield from engine.other_issues(draft, built, with_flags)
        yield from weight_issues(engine, draft, built)
        yield from setting_issues(draft, built)
        yield from _tap_issues(engine, draft, built, with_flags)
    except EngineFailure as raised:
        yield raised.issue


def uneven_sizes(engine: Engine, spec: DraftSpec, target: TargetSpec | None, tp: int) -> dict[str | None, str]:
    """What the engine cannot split over `tp` GPUs, in words, by config key. The target's heads have the key None."""
    uneven = [name for name, fits in engine.splits(spec, tp).items() if not fits]
    if not uneven and target and target.heads and target.heads % tp:
        return {None: f"the target's {target.heads} heads"}
    return {name: f"{name} {getattr(spec, name)}" for name in uneven}


def _target_issues(engine: Engine, draft: Checkpoint, built: DraftSpec) -> Iterator[Issue]:
    if (target := draft.target) is None:
        yield Issue("unknown", "cannot be judged on the taps, width, context and dtype without a target")
        return
    if target.architecture in engine.release.refused_targets:
        yield Issue("fails", f"cannot capture aux hidden states from {target.architecture}")
    elif target.architecture not in engine.release.targets:
        name = clip(target.architecture) or "a target without architectures"
        yield Issue("unknown", f"is not known to capture aux hidden states from {name}")
    if getattr(draft.spec, key := draft.spec.state_width_key) != target.hidden_size:
        yield Issue("fails", f"raises at the first request, because {key} is not the target's hidden_size")
    if built.vocab_size < target.vocab_size:
        yield Issue("unknown", "cannot be judged, because the target has tokens beyond the draft's vocab_size")
    if max(draft.proposed_tokens, default=draft.spec.draft_vocab_size - 1) >= target.vocab_size:
        yield Issue("degrades", "lets the draft propose tokens beyond the target's vocab_size")
    if draft.rope_theta_is_unknown:
        yield Issue("unknown", f"uses the RoPE base {DEFAULT_THETA:g}, because the config has no rope_theta")


def setting_issues(draft: Checkpoint, built: DraftSpec) -> Iterator[Issue]:
    """Compare the settings that no shape shows. The taps are compared apart, since they depend on the target."""
    spec, context = draft.declared, draft.target.context if draft.target else draft.declared.rope.max_length
    meant, used = spec.meaning(context), built.meaning(context)
    differences = meant.differences(used)
    # If the engine builds another kind of attention, the tensors show that, and RoPE adds nothing.
    if (rope := [name for name in differences if name.startswith("rope_")]) and spec.mla == built.mla:
        reason = f"does not compute RoPE with the config's {listing(name.removeprefix('rope_') for name in rope)}"
        yield Issue("degrades", reason, place=spec.place("rope_theta"))
    for name in (name for name in differences if name not in rope):
        reason = f"ignores {name}" if getattr(meant, name) else f"turns {name} on if the key is absent"
        yield Issue("degrades", reason, place=spec.place(name))
    for setting in draft.uncovered_settings:
        yield Issue("unknown", f"cannot be judged, because the contract does not cover {setting}")


def captured_taps(engine: Engine, draft: Checkpoint, with_flags: bool) -> Taps | None:
    """The engines silently skip an id that repeats or that matches no layer."""
    asked = engine.taps(draft, with_flags) if draft.declared.use_aux_hidden_state else ()
    if not asked:
        return asked
    last, able = max(asked), engine.release.last_tap_targets
    if target := draft.target:
        last = target.layers if able is None or target.architecture in able else target.layers - 1
    return tuple(sorted({tap for tap in asked if 0 <= tap <= last}))


def _tap_issues(engine: Engine, draft: Checkpoint, built: DraftSpec, with_flags: bool) -> Iterator[Issue]:
    spec, taps = draft.declared, captured_taps(engine, draft, with_flags)
    if not spec.use_aux_hidden_state:
        return
    place, why = spec.place("num_aux_hidden_states"), _why_no_ids(engine, spec)
    topic: Topic | None = "taps" if spec.taps_doubt else None
    if taps is not None and len(taps) != built.num_aux_hidden_states:
        reason = f"captures the taps {show(taps)}, but builds fc for {built.num_aux_hidden_states} states"
        yield Issue("fails", reason, place=place)
    elif taps is not None and spec.taps is not None and taps != spec.taps:
        why = f". {spec.taps_doubt.removesuffix('.')}" if spec.taps_doubt else why
        yield Issue("degrades", f"captures the taps {show(taps)}, not {show(spec.taps)}{why}", topic, place)
    elif taps is None and why and not spec.uses_default_taps and not with_flags:
        # Even without the target, the ids can rule out the default taps under either numbering.
        ids = ascending(spec.ids.get(EAGLE_CONFIG_IDS, ()))
        if not any(map(could_be_default, [spec.taps] if spec.taps else [ids, shifted(ids)])):
            yield Issue("degrades", f"captures its default taps{why}", topic, place)


def _why_no_ids(engine: Engine, spec: DraftSpec) -> str:
    """A clause on why the engine finds no aux layer ids. Empty if it finds them."""
    if (place := engine.ids_place) is None:
        return ", because it reads no aux layer ids from the config"
    level = "the top-level " if len(place) == 1 else ""
    return "" if spec.ids.get(place) else f", because it reads only {level}{dotted(place)}, which is absent"
