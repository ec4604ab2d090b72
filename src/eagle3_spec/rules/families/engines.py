"""Rules that report the engines' verdicts as findings."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from eagle3_spec.checkpoint.draft import Blocked
from eagle3_spec.engines import default_engines, engine_for
from eagle3_spec.engines.checks import uneven_sizes
from eagle3_spec.engines.commandline import Command
from eagle3_spec.engines.issues import Issue
from eagle3_spec.engines.verdicts import EngineResult
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.locate import Location
from eagle3_spec.report.validation import Severity
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.wording import listing, lower_first

FAMILY = Family("engines", needs_verdicts=True)
_ALREADY_REPORTED = "other findings already report the cause"


@Rule("tensor-parallel", FAMILY, "error", "config", engine_topic="split")
def tensor_parallel(run: Run) -> Iterator[Problem]:
    """Checks that the draft can be split over the number of GPUs given with `--tp`.

    The rule applies to the engines named with `--engine`, or else to both SGLang and vLLM.

    Why: Otherwise the engine crashes at start-up, after it has loaded the target.
    Fix: Choose another tensor-parallel size. vLLM's draft_tensor_parallel_size does not help, because vLLM splits the
    draft anyway.
    """
    if (tp := run.options.tp) is None:
        raise Skipped("option", "no tensor-parallel size was given")
    keys = run.options.engines or default_engines(run.draft.location.config_container)
    engines = {key: engine_for(key) for key in keys}
    split_fields = [name for engine in engines.values() for name in engine.splits(run.draft.from_weights, tp)]
    spec = run.spec_from_weights(*split_fields)
    sizes_by_engine = {key: uneven_sizes(engine, spec, run.draft.target, tp) for key, engine in engines.items()}
    failing = {key: sizes for key, sizes in sizes_by_engine.items() if sizes}
    if not failing:
        return
    titles_by_sizes = defaultdict(list)  # engines that fail on the same sizes share a sentence
    for key, sizes in failing.items():
        titles_by_sizes[listing(sizes.values(), 6)].append(engines[key].title)
    message = " ".join(
        f"{listing(dict.fromkeys(titles))} cannot split {sizes} over {tp} GPUs."
        for sizes, titles in titles_by_sizes.items()
    )
    first_field = next(name for sizes in failing.values() for name in sizes)
    path = spec.path_of(first_field) if first_field else None  # None stands for the target's number of heads
    only_engine = next(iter(failing)) if len(failing) == 1 and len(engines) > 1 else None
    yield Problem(message, "Choose another tensor-parallel size (--tp).", path, engine=only_engine)


@Rule("serving-command", FAMILY, "error", "config")
def serving_command(run: Run) -> Iterator[Problem]:
    """Checks that the command given with `--command` is valid and has the flags that the draft needs.

    A problem that affects only some GPUs is a warning. So is a flag that never reaches the engine, if the draft does
    not need that flag.

    Why: With a wrong or missing flag, the engine crashes after it has loaded the target, or silently accepts fewer
    draft tokens.
    Fix: Set the flag that the finding names, or use the command that `eagle3-spec launch` prints.
    """
    if run.options.command is None:
        raise Skipped("option", "no serving command was given")
    if _serves_training_state(run.options.command, run.draft.location):
        message = "The command's draft is a SpecForge training state, which no engine can load."
        yield Problem(message, "Export the draft with `eagle3-spec fix`, and serve the copy.")
    for key in run.options.engines:
        engine_result = run.engine_results[key]
        minor_issues = [*engine_result.gpu_issues, *engine_result.flags.warnings]
        for issue in [*engine_result.issues, *minor_issues]:
            if _is_caused_by_command(run, engine_result, issue):
                severity: Severity | None = None if issue.is_certain and issue not in minor_issues else "warning"
                message = f"With this command, {engine_result.engine.label} {issue.reason}."
                yield Problem(message, str(issue.fix), issue.path, engine=key, severity=severity)


def _serves_training_state(command: Command, location: Location) -> bool:
    """Return whether the command names the training state that is being checked, its folder or its run's folder."""
    if not (location.is_training_state and location.folder and command.serving.draft):
        return False
    served = Path(os.path.realpath(command.invocation.files.host_path(command.serving.draft)))
    return served in (location.folder / str(location.chosen), location.folder, location.folder.parent)


def _is_caused_by_command(run: Run, engine_result: EngineResult, issue: Issue) -> bool:
    return bool(issue.fix and run.options.command and run.options.command.engine == engine_result.engine.name)


@Rule("engine-verdict", FAMILY, "warning", "config")
def engine_verdict(run: Run) -> Iterator[Problem]:
    """Checks that the engines serve the draft as it was trained.

    By default the engines are SGLang and vLLM, or llama.cpp for a GGUF, and a problem in one of them is a warning. If
    you give a target and none of them serves the draft, even with the flags that `eagle3-spec launch` prints, that is
    an error. If you name engines with `--engine`, a problem in any of them is an error.

    Why: A valid draft can still run incorrectly in one engine, and the engine usually prints no warning.
    Fix: Follow the finding. It says whether a later release of the engine, a flag from `eagle3-spec launch`, or
    `eagle3-spec fix` solves the problem.
    """
    if run.options.engines:
        yield from _check_named_engines(run)
    else:
        yield from _check_default_engines(run)


def _check_named_engines(run: Run) -> Iterator[Problem]:
    """Yield an error for each named engine that does not serve the draft. Raise if a verdict is unknown."""
    engine_results = {key: run.engine_results[key] for key in run.options.engines}
    is_tp_reported = any(error.engine_topic == "split" and not error.unselected for error in run.errors)
    for key, engine_result in engine_results.items():
        tp_issues = [issue for issue in engine_result.issues if is_tp_reported and issue.topic == "split"]
        unreported = [
            issue
            for issue in _certain(engine_result.issues)
            if issue not in tp_issues and not _is_caused_by_command(run, engine_result, issue)
        ]
        if unreported:
            problem = _engine_error(run, key, unreported)
            # `fix` cannot help while the tensor-parallel size is wrong too.
            yield replace(problem, fixable=False) if tp_issues else problem
    for engine_result in engine_results.values():
        if engine_result.outcome == "unknown":
            reasons = _reasons(engine_result, engine_result.issues)
            raise CannotCheckError(f"The verdict is unknown for {engine_result.engine.label}, which {reasons}")


def _check_default_engines(run: Run) -> Iterator[Problem]:
    """Yield errors if no default engine serves the draft. Otherwise yield a warning for each one that does not."""
    if run.errors:
        if all(error.unselected for error in run.errors):  # the report shows no error, but the draft must not pass
            raise Blocked(f"{run.errors[0].finding.rule} failed")
        raise Skipped("explained", _ALREADY_REPORTED)
    if run.draft.target is None:
        yield from _unexplained_warnings(run)
        raise Skipped("target", "no target was given")
    engine_results = run.engine_results.values()
    if all(_certain(engine_result.issues_despite_flags) for engine_result in engine_results):
        for key, engine_result in run.engine_results.items():
            yield _engine_error(run, key, _certain(engine_result.issues_despite_flags))
        return
    warnings = list(_unexplained_warnings(run))
    yield from warnings
    if not any(engine_result.serves_with_flags for engine_result in engine_results):
        advice = "If you have tested the draft in your engine, add --ignore engine-verdict."
        doubt = "Cannot tell whether any engine can be made to serve this draft as it was trained."
        raise CannotCheckError(f"{doubt} {_first_issues(run)} {advice}")
    engines_with_problems = sum(engine_result.outcome in ("fails", "degrades") for engine_result in engine_results)
    if len(warnings) < engines_with_problems:
        raise Skipped("explained", _ALREADY_REPORTED)


def _first_issues(run: Run) -> str:
    """Describe each engine's first issue. An issue that all the engines share is described once."""
    issues = [(result, result.issues_despite_flags[0]) for result in run.engine_results.values()]
    if len(issues) > 1 and len({issue.reason for _, issue in issues}) == 1:
        (first, issue), *others = issues
        return f"{first.sentence(issue)}. The same is true of {listing(other.engine.title for other, _ in others)}."
    return " ".join(f"{result.sentence(issue)}." for result, issue in issues)


def _certain(issues: list[Issue]) -> list[Issue]:
    return [issue for issue in issues if issue.is_certain]


def _unexplained_warnings(run: Run) -> Iterator[Problem]:
    """Yield a warning for each engine that has an issue which no other finding explains."""
    explained = {record.engine_topic for record in run.found if record.engine_topic and not record.unselected}
    for key, engine_result in run.engine_results.items():
        certain = _certain(engine_result.issues)
        if issues := [issue for issue in certain if not issue.from_finding and issue.topic not in explained]:
            yield _engine_problem(key, engine_result, issues, suggest_other_engine=True)


def _engine_error(run: Run, key: str, issues: list[Issue]) -> Problem:
    """Return an engine's issues as an error. If warnings already report every cause, the error replaces them."""
    engine_result = run.engine_results[key]
    # Without --engine, an error means that every default engine has a problem, so there is no other one to suggest.
    problem = _engine_problem(key, engine_result, issues, suggest_other_engine=bool(run.options.engines))
    problem = replace(problem, severity="error")
    topics = {issue.topic for issue in issues}
    warnings = [record for record in run.found if record.finding.severity == "warning" and record.engine_topic]
    causes = [
        record for record in warnings if record.engine_topic in topics and not (record.ignored or record.unselected)
    ]
    if {cause.engine_topic for cause in causes} != topics:
        return problem
    run.restated += [cause.finding for cause in causes]
    details = [cause.finding.message for cause in causes if cause.finding.message not in problem.message]
    message = " ".join([problem.message, *details])
    hint = _upgrade_first(engine_result, " ".join(cause.finding.hint for cause in causes))
    fixable = causes[0].fixable or problem.fixable
    return replace(problem, message=message, hint=hint, fixable=fixable, hint_after_fix=None)


def _engine_problem(
    key: str, engine_result: EngineResult, issues: list[Issue], *, suggest_other_engine: bool
) -> Problem:
    """Describe one engine's issues, and what the user can do about them."""
    effect = "cannot serve this draft" if engine_result.outcome == "fails" else "would silently run this draft wrongly"
    message = f"{engine_result.engine.label} {effect}. It {_reasons(engine_result, issues)}"
    topics = {issue.topic for issue in issues}
    change = "Choose another target" if "target" in topics else "Train or export the draft differently"
    if topics == {"split"}:
        hint = "Choose another tensor-parallel size."
    elif not engine_result.blocking_issues:
        hint = f"Start the engine with the flags that `eagle3-spec launch --engine {key}` prints."
    elif suggest_other_engine:
        hint = f"Use another engine, or {lower_first(change)}. No launch flag solves this."
    else:
        hint = f"{change}. No launch flag solves this. To check another engine or release, add --engine."
    caution = ""
    if any(issue.assumes_config_taps for issue in issues):
        caution = " If you are not sure that training used the config's layers, run `eagle3-spec probe --diagnose`."
    upgrade = f"Alternatively, {lower_first(_upgrade(engine_result))}" if engine_result.works_from else ""
    return Problem(
        message,
        _upgrade_first(engine_result, hint) + caution,
        next((issue.path for issue in issues if issue.path), None),
        expected="ok",
        actual=engine_result.outcome,
        engine=key,
        fixable=bool(engine_result.blocking_issues) and topics.isdisjoint({"split", "target"}),
        hint_after_fix=upgrade + caution,
    )


def _reasons(engine_result: EngineResult, issues: list[Issue]) -> str:
    """Join reasons so that they can follow "It" or "which". Each reason after the first gets its own sentence."""
    return f". {engine_result.engine.title} also ".join(issue.reason for issue in issues) + "."


def _upgrade_first(engine_result: EngineResult, hint: str) -> str:
    """Put an upgrade before the hint, if a later release of the engine serves the draft."""
    if not engine_result.works_from:
        return hint
    return f"{_upgrade(engine_result)} If you cannot upgrade, {lower_first(hint)}"


def _upgrade(engine_result: EngineResult) -> str:
    return (
        f"Upgrade to {engine_result.engine.title} {engine_result.works_from}, the first later release that serves this "
        "draft, and use the flags from `eagle3-spec launch`."
    )
