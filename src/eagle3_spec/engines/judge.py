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
    serves: dict[tuple[str, str], bool] = field(default_factory=dict)
    """For each engine and release tried so far, whether it serves the draft with the flags of `launch`."""

    def flags_for(self, engine: Engine, asked: Engine) -> Flags:
        """The flags as one known release reads them. `asked` is the version that this release stands for."""
        if self.command is None or self.command.engine != engine.name:
            return self.flags
        flags = self.command.flags_in(engine.release.version)
        lacking = list(_lacking(self.command, asked) if asked.other_version else flags.unsupported)
        is_refused = flags.is_refused or any(issue.is_decided for issue in lacking)
        is_complete = flags.is_complete and not lacking
        faults = (*lacking, *flags.faults)
        return replace(flags, tp=self.flags.tp, faults=faults, is_refused=is_refused, is_complete=is_complete)


def _lacking(command: Command, asked: Engine) -> Iterator[Issue]:
    """A version that is not known surely refuses a flag only if the known releases on both sides of it do."""
    found = {item.version: command.flags_in(item.version).unsupported for item in asked.neighbours}
    issues = {issue.reason: issue for lacking in found.values() for issue in lacking}
    for reason, issue in issues.items():
        versions = [version for version, lacking in found.items() if reason in (item.reason for item in lacking)]
        if len(versions) > 1:
            yield issue
        else:
            doubt = f"cannot be judged, because its flags are not known, and {versions[0]} {reason}"
            yield replace(issue, effect="unknown", reason=doubt)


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
    flags: Flags = field(default_factory=Flags)
    """The flags that were judged."""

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
            unchecked_flags=list(self.flags.unchecked),
        )


def judge(engine: Engine, case: Case) -> Judgement:
    if engine.release is engine.next_release:
        issues = [Issue("unknown", f"is older than the oldest known release, {engine.release.version}")]
        judgement = _judge_release(engine, case, engine)
        return replace(judgement, issues=issues, issues_with_flags=issues, taps=None, gpu_issues=[])
    earlier, *later = (_judge_release(neighbour, case, engine) for neighbour in engine.neighbours)
    judgement = replace(_between(earlier, later[0]) if later else earlier, engine=engine)
    if any(issue.is_decided and not issue.from_finding for issue in judgement.issues_with_flags):
        return replace(judgement, works_from=_first_that_works(engine, case))
    return judgement


def _judge_release(engine: Engine, case: Case, asked: Engine) -> Judgement:
    draft, known = case.draft, [engine.effect_of(issue, case.draft) for issue in case.known]
    # The first finding that stops every engine is reason enough.
    fatal = [issue for effect in ("fails", "unreadable") for issue in known if issue.effect == effect][:1]
    if draft.other_model_kind:  # the engine may well serve it with another method, which is not checked here
        fatal = []
    flags = case.flags_for(engine, asked)
    if not draft.has_config or draft.unsupported or (draft.weights and not draft.has_layout):
        issues = fatal or [Issue("unknown", f"cannot be judged, because {draft.blocked()}")]
        # A command that the parser refuses fails with any draft.
        refusals = [issue for issue in flags.faults if issue.effect == "fails" and flags.is_refused]
        return Judgement(engine, [*refusals, *issues], issues, None, case.has_errors)
    if engine.algorithm != draft.algorithm.name:
        issues = [Issue("unknown", f"cannot be judged, because its handling of {draft.algorithm.title} is not known")]
        return Judgement(engine, issues, issues, None, case.has_errors)
    needed = engine.needed_flags(draft, flags)
    given, flagged = (fatal or [*read(engine, draft, chosen), *known] for chosen in (flags, needed))
    depends_on_flags = [issue for issue in given if issue.fix and issue not in flags.faults]
    if flags.is_refused:
        given = [issue for issue in given if issue not in depends_on_flags]
    elif not flags.is_complete:  # the missing flag may be set by a variable or a file
        given = [replace(issue, effect="unknown") if issue in depends_on_flags else issue for issue in given]
    taps = None if draft.algorithm.taps_key[-1] in draft.parsed.unreadable else captured_taps(engine, draft, flags)
    gpu_issues, remarks = list(engine.gpu_issues(draft, flags)), list(_remarks(engine, draft, flags))
    return Judgement(engine, given, flagged, taps, case.has_errors, needed, gpu_issues, remarks, flags=flags)


def _remarks(engine: Engine, draft: Checkpoint, flags: Flags) -> Iterator[str]:
    if (cap := engine.context_cap(draft)) and (flags.context is None or flags.context > cap):
        yield f"{engine.title} limits the server to {cap:,} positions, the reach of the draft's RoPE"
    yield from flags.remarks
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
        if (key := (engine.name, version)) not in case.serves:
            later = type(engine)(engine.load(version))
            left = _judge_release(later, case, later).issues_with_flags
            # Without a target every verdict is undecided, so only decided issues count.
            case.serves[key] = not (left if case.draft.target else [issue for issue in left if issue.is_decided])
        if case.serves[key]:
            return version
    return None
