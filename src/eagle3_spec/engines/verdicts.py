"""Turn the issues that `checks` finds into an engine's verdict, including for versions between the known releases."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.checks import captured_taps, find_issues
from eagle3_spec.engines.commandline import Command
from eagle3_spec.engines.flags import Flags
from eagle3_spec.engines.issues import Effect, Issue
from eagle3_spec.report.validation import Verdict, VerdictName
from eagle3_spec.spec.draft import Taps

_WORST_FIRST: tuple[Effect, ...] = ("fails", "unreadable", "degrades", "unknown")


@dataclass(frozen=True)
class CheckInputs:
    """The draft and the flags that every engine is checked with."""

    draft: Checkpoint
    rule_issues: tuple[Issue, ...]
    """The effects of the rules' findings, which apply to every engine."""
    has_errors: bool
    flags: Flags
    command: Command | None = None
    """The user's serving command. For the engine that it starts, its flags replace `flags`."""
    works_cache: dict[tuple[str, str], bool] = field(default_factory=dict)
    """Whether a release serves the draft with the flags that `launch` prints, by (engine, version)."""

    def flags_for(self, engine: Engine, requested: Engine) -> Flags:
        """Return the flags as the known release `engine` parses them. `requested` is the version the user named."""
        if self.command is None or self.command.engine != engine.name:
            return self.flags
        flags = self.command.flags_in(
            engine.release.version, engine.method(self.draft) if self.draft.has_config else None
        )
        rejected = list(_rejected_flags(self.command, requested) if requested.unknown_version else flags.unsupported)
        return replace(
            flags,
            tp=self.flags.tp,  # the caller has already combined --tp with the command's tensor-parallel size
            command_issues=(*rejected, *flags.command_issues),
            is_rejected=flags.is_rejected or any(issue.is_certain for issue in rejected),
            is_complete=flags.is_complete and not rejected,
        )


def _rejected_flags(command: Command, requested: Engine) -> Iterator[Issue]:
    """Yield the flags that an unknown version may reject. That is certain only if both neighbouring releases do."""
    by_version = {engine.version: command.flags_in(engine.version).unsupported for engine in requested.neighbours}
    by_reason = {issue.reason: issue for issues in by_version.values() for issue in issues}
    for reason, issue in by_reason.items():
        versions = [version for version, issues in by_version.items() if reason in (each.reason for each in issues)]
        if len(versions) > 1:
            yield issue
        else:
            doubt = f"cannot be checked, because the flags of this version are not known, and {versions[0]} {reason}"
            yield replace(issue, effect="unknown", reason=doubt)


@dataclass(frozen=True)
class EngineResult:
    """The full result of checking a draft against one engine. `verdict` returns the part that goes into a report."""

    engine: Engine
    issues: list[Issue]
    """The issues with the engine's default flags, or with the flags of the user's command."""
    issues_despite_flags: list[Issue]
    """The issues that remain with the flags that `launch` prints."""
    taps: Taps | None = None
    draft_has_errors: bool = False
    needed_flags: Flags = field(default_factory=Flags)
    """The flags that `launch` prints."""
    gpu_issues: list[Issue] = field(default_factory=list)
    """The issues that occur only on some kinds of GPU."""
    remarks: list[str] = field(default_factory=list)
    works_from: str | None = None
    """The first later release that serves the draft, if this version does not."""
    flags: Flags = field(default_factory=Flags)
    """The flags that `issues` were found with."""

    @property
    def outcome(self) -> VerdictName:
        effects = {issue.effect for issue in self.issues}
        if any(issue.is_certain for issue in self.issues):
            return "fails" if "fails" in effects else "degrades"
        return "unknown" if effects else "ok"

    @property
    def serves_with_flags(self) -> bool:
        """Whether the engine is known to serve the draft as it was trained, with or without the flags of `launch`."""
        return not self.issues or not self.issues_despite_flags

    @property
    def blocking_issues(self) -> list[Issue]:
        """The issues that stop `launch` from printing a command. If the draft has an error, uncertain ones count."""
        return [issue for issue in self.issues_despite_flags if issue.is_certain or self.draft_has_errors]

    def sentence(self, issue: Issue) -> str:
        return f"{self.engine.title} {issue.reason}"

    def caveats(self) -> Iterator[str]:
        """Yield the limits of the verdict that no flag changes, as sentences without a full stop."""
        engine = self.engine
        yield from self.remarks
        if engine.unknown_version and not engine.next_release:
            yield f"{engine.label} is newer than any known release, so this is the verdict for {engine.release.version}"

    def verdict(self) -> Verdict:
        issues = sorted(self.issues, key=lambda issue: _WORST_FIRST.index(issue.effect))
        return Verdict(
            version=self.engine.version,
            evidence=self.engine.evidence,
            verdict=self.outcome,
            taps=None if self.taps is None else list(self.taps),
            reasons=[self.sentence(issue) for issue in issues if issue.is_certain],
            undecided=[self.sentence(issue) for issue in issues if not issue.is_certain],
            flags_mend=self.outcome in ("fails", "degrades") and not self.blocking_issues,
            caveats=[*map(self.sentence, self.gpu_issues), *self.caveats()],
            works_from=self.works_from,
            unchecked_flags=list(self.flags.unchecked),
        )


def check_engine(engine: Engine, inputs: CheckInputs) -> EngineResult:
    """Check the draft against any version of an engine, known or not."""
    if engine.release is engine.next_release:  # both are the oldest release if no known release is earlier
        issues = [Issue("unknown", f"is older than the oldest known release, {engine.release.version}")]
        engine_result = _check_release(engine, inputs, engine)
        return replace(engine_result, issues=issues, issues_despite_flags=issues, taps=None, gpu_issues=[])
    earlier, *later = (_check_release(neighbour, inputs, engine) for neighbour in engine.neighbours)
    engine_result = replace(_combine(earlier, later[0]) if later else earlier, engine=engine)
    if any(issue.is_certain and not issue.from_finding for issue in engine_result.issues_despite_flags):
        return replace(engine_result, works_from=_first_working_version(engine, inputs))
    return engine_result


def serving_releases(engine: Engine, inputs: CheckInputs) -> list[str]:
    """Return the engine's known releases that certainly serve the draft, with the flags that `launch` prints."""
    return [version for version in engine.known_versions() if _check_version(engine, version, inputs).serves_with_flags]


def _check_version(engine: Engine, version: str, inputs: CheckInputs) -> EngineResult:
    """Check the draft against another known release of this engine."""
    release = type(engine)(engine.load(version))
    return _check_release(release, inputs, release)


def _check_release(engine: Engine, inputs: CheckInputs, requested: Engine) -> EngineResult:
    """Check the draft against one known release. `requested` is the version that the user named."""
    draft = inputs.draft
    flags = inputs.flags_for(engine, requested)
    rule_issues = [engine.effect_of(issue, draft) for issue in inputs.rule_issues]
    # A finding that stops every engine hides all other issues. `fatal` holds at most one, preferably a certain one.
    fatal = [issue for effect in ("fails", "unreadable") for issue in rule_issues if issue.effect == effect][:1]
    if (
        draft.other_model_kind or draft.unsupported_variant
    ):  # the engine may serve this model with another method, which we do not check
        fatal = []
    is_blocked = not draft.has_config or draft.unsupported or (draft.weights and not draft.has_layout)
    if is_blocked or not engine.can_check(draft.algorithm):
        untested = f"this release has not been tested with {draft.algorithm.title} drafts"
        issues = (is_blocked and fatal) or [
            Issue("unknown", f"cannot be checked, because {draft.blocked() if is_blocked else untested}")
        ]
        # A command that the engine's parser rejects fails with any draft.
        parse_errors = [issue for issue in flags.command_issues if issue.effect == "fails" and flags.is_rejected]
        return EngineResult(engine, [*parse_errors, *issues], issues, draft_has_errors=inputs.has_errors)
    needed_flags = engine.needed_flags(draft, flags)
    issues = fatal or [*find_issues(engine, draft, flags), *rule_issues]
    has_readable_taps = draft.algorithm.taps_key[-1] not in draft.parsed.invalid_keys
    return EngineResult(
        engine,
        issues=_allow_for_unread_flags(issues, flags),
        issues_despite_flags=fatal or [*find_issues(engine, draft, needed_flags), *rule_issues],
        taps=captured_taps(engine, draft, flags) if has_readable_taps else None,
        draft_has_errors=inputs.has_errors,
        needed_flags=needed_flags,
        gpu_issues=list(engine.gpu_issues(draft, flags)),
        remarks=list(_remarks(engine, draft, flags)),
        flags=flags,
    )


def _allow_for_unread_flags(issues: list[Issue], flags: Flags) -> list[Issue]:
    """Do not blame a missing flag for certain if the user's command was rejected, or could not be read completely."""
    depends_on_flags = [issue for issue in issues if issue.fix and issue not in flags.command_issues]
    if flags.is_rejected:
        return [issue for issue in issues if issue not in depends_on_flags]
    if not flags.is_complete:  # a variable or a file may set the missing flag
        return [replace(issue, effect="unknown") if issue in depends_on_flags else issue for issue in issues]
    return issues


def _remarks(engine: Engine, draft: Checkpoint, flags: Flags) -> Iterator[str]:
    cap = engine.context_cap(draft)
    if cap and (flags.context is None or flags.context > cap):
        yield f"{engine.title} limits the server to {cap:,} positions, the longest context the draft's RoPE supports"
    yield from (*engine.remarks(draft, flags), *flags.remarks)
    if draft.target and draft.target.rotated:
        yield "The target is quantised in a rotated basis, so a draft works only if it was trained on this same target"


def _combine(earlier: EngineResult, later: EngineResult) -> EngineResult:
    """Return the result for a version between two known releases: what they agree on, and otherwise unknown."""
    before, after = (f"{result.engine.version} (verdict: {result.outcome})" for result in (earlier, later))
    doubt = [Issue("unknown", f"is an unknown version between {before} and {after}")]
    agree_with_flags = bool(earlier.blocking_issues) == bool(later.blocking_issues)
    return replace(
        earlier,
        issues=earlier.issues if earlier.outcome == later.outcome else doubt,
        issues_despite_flags=earlier.issues_despite_flags if agree_with_flags else doubt,
        taps=earlier.taps if earlier.taps == later.taps else None,
    )


def _first_working_version(engine: Engine, inputs: CheckInputs) -> str | None:
    """Return the first later release that serves the draft, with the flags that `launch` prints for that release."""
    for version in engine.later_versions():
        key = (engine.name, version)
        if key not in inputs.works_cache:
            issues = _check_version(engine, version, inputs).issues_despite_flags
            if not inputs.draft.target:  # every release then has an uncertain issue, so only the certain ones count
                issues = [issue for issue in issues if issue.is_certain]
            inputs.works_cache[key] = not issues
        if inputs.works_cache[key]:
            return version
    return None
