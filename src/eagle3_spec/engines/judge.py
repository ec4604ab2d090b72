"""Give a verdict, by comparing the model that an engine builds with the one that was trained."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.commandline import Command
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import Effect, Issue
from eagle3_spec.engines.reading import captured_taps, read
from eagle3_spec.report.validation import Verdict, VerdictName
from eagle3_spec.spec.config.dialects import IDS_KEY
from eagle3_spec.spec.draft import Taps

_WORST_FIRST: tuple[Effect, ...] = ("fails", "unreadable", "degrades", "unknown")


@dataclass(frozen=True)
class Case:
    """What every engine is asked about."""

    draft: Checkpoint
    known: tuple[Issue, ...]
    """The effects of the rules' findings, which are the same in every engine."""
    has_errors: bool
    flags: Flags
    command: Command | None = None
    """Its flags replace those above for the engine that it starts."""

    def flags_for(self, engine: Engine) -> Flags:
        if self.command is None or self.command.engine != engine.name:
            return self.flags
        lacking = [words for feature, words in self.command.uses if feature not in engine.release.features]
        mend = "Use a later release, or the command that `eagle3-spec launch` prints for this one."
        faults = (*self.command.flags.faults, *(Issue("fails", f"has no {words}", mend=mend) for words in lacking))
        return replace(self.command.flags, tp=self.flags.tp, faults=faults)


@dataclass(frozen=True)
class Judgement:
    engine: Engine
    issues: list[Issue]
    """Under the engine's default flags, or those of the user's command."""
    issues_with_flags: list[Issue]
    """Those that remain under the flags that `launch` prints."""
    taps: Taps | None = None
    draft_has_errors: bool = False
    needed_flags: Flags = field(default_factory=Flags)
    gpu_issues: list[Issue] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    works_from: str | None = None

    @property
    def outcome(self) -> VerdictName:
        effects = {issue.effect for issue in self.issues}
        if any(issue.is_decided for issue in self.issues):
            return "fails" if "fails" in effects else "degrades"
        return "unknown" if effects else "ok"

    @property
    def serves_with_flags(self) -> bool:
        """Whether the engine is known to serve the draft as it was trained, if need be with the flags of `launch`."""
        return not self.issues or not self.issues_with_flags

    @property
    def blocking_issues(self) -> list[Issue]:
        """What keeps `launch` from printing a command. If the draft has an error, undecided issues do too."""
        return [issue for issue in self.issues_with_flags if issue.is_decided or self.draft_has_errors]

    def sentence(self, issue: Issue) -> str:
        return f"{self.engine.title} {issue.reason}"

    def limits(self) -> Iterator[str]:
        """What the verdict does not cover and no flag changes, as sentences without their full stop."""
        engine = self.engine
        yield from self.remarks
        if engine.other_version and not engine.next_release:
            newest = engine.release.version
            yield f"{engine.label} is newer than any known release, and this is the verdict of {newest}"

    def verdict(self) -> Verdict:
        issues = sorted(self.issues, key=lambda issue: _WORST_FIRST.index(issue.effect))
        return Verdict(
            version=self.engine.version,
            evidence=self.engine.evidence,
            verdict=self.outcome,
            taps=None if self.taps is None else list(self.taps),
            reasons=[self.sentence(issue) for issue in issues if issue.is_decided],
            undecided=[self.sentence(issue) for issue in issues if not issue.is_decided],
            flags_mend=self.outcome in ("fails", "degrades") and not self.blocking_issues,
            caveats=[*map(self.sentence, self.gpu_issues), *self.limits()],
            works_from=self.works_from,
        )


def judge(engine: Engine, case: Case) -> Judgement:
    if engine.release is engine.next_release:
        issues = [Issue("unknown", f"is older than the oldest known release, {engine.release.version}")]
        return replace(_judge_release(engine, case), issues=issues, issues_with_flags=issues, taps=None, gpu_issues=[])
    earlier, *later = (_judge_release(neighbour, case) for neighbour in engine.neighbours)
    judgement = replace(_between(earlier, later[0]) if later else earlier, engine=engine)
    if any(issue.is_decided and not issue.from_finding for issue in judgement.issues_with_flags):
        return replace(judgement, works_from=_first_that_works(engine, case))
    return judgement


def _judge_release(engine: Engine, case: Case) -> Judgement:
    draft, known = case.draft, [engine.effect_of(issue, case.draft) for issue in case.known]
    # The first finding that stops every engine is reason enough.
    fatal = [issue for effect in ("fails", "unreadable") for issue in known if issue.effect == effect][:1]
    if draft.look_alike:  # the engine may well serve it with another method, which is not checked here
        fatal = []
    if not draft.has_config or draft.uncovered or (draft.weights and not draft.has_layout):
        issues = fatal or [Issue("unknown", f"cannot be judged, because {draft.blocked()}")]
        return Judgement(engine, issues, issues, None, case.has_errors)
    flags = case.flags_for(engine)
    needed = engine.needed_flags(draft, flags)
    given, flagged = (fatal or [*read(engine, draft, chosen), *known] for chosen in (flags, needed))
    if not flags.is_complete:  # a flag that is out of sight may be the mend
        given = [replace(issue, effect="unknown") if issue.mend else issue for issue in given]
    taps = None if IDS_KEY in draft.parsed.unreadable else captured_taps(engine, draft, flags)
    gpu_issues, remarks = list(engine.gpu_issues(draft, flags)), list(_remarks(engine, draft, flags))
    return Judgement(engine, given, flagged, taps, case.has_errors, needed, gpu_issues, remarks)


def _remarks(engine: Engine, draft: Checkpoint, flags: Flags) -> Iterator[str]:
    if (cap := engine.context_cap(draft)) and (flags.context is None or flags.context > cap):
        yield f"{engine.title} limits the server to {cap:,} positions, the reach of the draft's RoPE"
    if draft.target and draft.target.rotated:
        yield "The target is quantised in a rotated basis, so only a draft that was trained on it will be accepted"


def _between(earlier: Judgement, later: Judgement) -> Judgement:
    """A version that is not known gets the verdict on which the known releases around it agree."""
    one, other = (f"{item.engine.version}, whose verdict is {item.outcome}" for item in (earlier, later))
    doubt = [Issue("unknown", f"lies between {one}, and {other}")]
    agree_with_flags = bool(earlier.blocking_issues) == bool(later.blocking_issues)
    return replace(
        earlier,
        issues=earlier.issues if earlier.outcome == later.outcome else doubt,
        issues_with_flags=earlier.issues_with_flags if agree_with_flags else doubt,
        taps=earlier.taps if earlier.taps == later.taps else None,
    )


def _first_that_works(engine: Engine, case: Case) -> str | None:
    """The first later release that serves the draft, with the flags that `launch` prints for it."""
    versions = engine.known_versions()
    for version in versions[versions.index(engine.release.version) + 1 :]:
        left = _judge_release(type(engine)(engine.load(version)), case).issues_with_flags
        # Without a target every verdict is undecided, so only decided issues count.
        if not (left if case.draft.target else [issue for issue in left if issue.is_decided]):
            return version
    return None
