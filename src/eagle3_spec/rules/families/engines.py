"""The engines' verdicts, as findings."""

from collections.abc import Iterator
from dataclasses import replace

from eagle3_spec.checkpoint.draft import Blocked
from eagle3_spec.engines import default_engines, engine_for
from eagle3_spec.engines.issues import Issue
from eagle3_spec.engines.judge import Judgement
from eagle3_spec.engines.reading import uneven_sizes
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.wording import listing

FAMILY = Family("engines", needs_verdicts=True)
_EXPLAINED = "other findings give the cause"


@Rule("tensor-parallel", FAMILY, "error", "config", explains="split")
def tensor_parallel(run: Run) -> Iterator[Problem]:
    """The draft splits over the GPUs given with `--tp`, in the engines named, or else in both SGLang and vLLM.

    Why: The engines raise at start-up, after they have loaded the target.
    Fix: Choose another size. vLLM's draft_tensor_parallel_size does not help: the draft is split all the same.
    """
    if (tp := run.options.tp) is None:
        raise Skipped("option", "no tensor-parallel size was given")
    engines = {
        key: engine_for(key) for key in run.options.engines or default_engines(run.draft.location.config_container)
    }
    spec = run.spec_from_weights(
        *(name for engine in engines.values() for name in engine.splits(run.draft.from_weights, tp))
    )
    by_engine = {key: uneven_sizes(engine, spec, run.draft.target, tp) for key, engine in engines.items()}
    if uneven := {key: sizes for key, sizes in by_engine.items() if sizes}:
        titles: dict[str, dict[str, None]] = {}  # the engines that fail on the same sizes share a sentence
        for key, sizes in uneven.items():
            titles.setdefault(listing(sizes.values(), 6), {})[engines[key].title] = None
        message = " ".join(f"{listing(names)} cannot split {words} over {tp} GPUs." for words, names in titles.items())
        first = next(name for sizes in uneven.values() for name in sizes)
        only_one = next(iter(uneven)) if len(uneven) == 1 and len(engines) > 1 else None
        yield Problem(message, "Choose another --tp.", spec.path_of(first) if first else None, engine=only_one)


@Rule("serving-command", FAMILY, "error", "config")
def serving_command(run: Run) -> Iterator[Problem]:
    """The command given with `--command` is one that the release takes, and has the flags that the draft needs.

    A fault on some GPUs only is a warning. So is a flag that never reaches the engine, if the draft does not need it.

    Why: With a wrong or missing flag, the engine crashes after it has loaded the target, or drafts badly in silence.
    Fix: Set the flag that the finding names, or use the command that `eagle3-spec launch` prints.
    """
    if run.options.command is None:
        raise Skipped("option", "no command was given")
    for key in run.options.engines:
        judgement = run.judgements[key]
        uncertain = [*judgement.gpu_issues, *judgement.flags.warnings]
        for issue in [*judgement.issues, *uncertain]:
            if _is_in_command(run, judgement, issue):
                is_certain = issue.is_decided and issue not in uncertain
                message = f"With this command, {judgement.engine.label} {issue.reason}."
                yield Problem(
                    message, str(issue.fix), issue.path, engine=key, severity=None if is_certain else "warning"
                )


def _is_in_command(run: Run, judgement: Judgement, issue: Issue) -> bool:
    return bool(issue.fix and run.options.command and run.options.command.engine == judgement.engine.name)


@Rule("engine-verdict", FAMILY, "warning", "config")
def engine_verdict(run: Run) -> Iterator[Problem]:
    """SGLang and vLLM, or llama.cpp for a GGUF, serve the draft as it was trained.

    With a target, it is an error if none of them does, even with the flags that `launch` prints. With `--engine`, it
    is an error if any named engine does not.

    Why: A draft can meet the contract and still be wrong in one engine, which mostly gives no warning.
    Fix: The finding says whether `eagle3-spec launch` has a flag for it, or `eagle3-spec fix` can rewrite the draft.
    """
    yield from _check_named_engines(run) if run.options.engines else _check_default_engines(run)


def _check_named_engines(run: Run) -> Iterator[Problem]:
    named = {key: run.judgements[key] for key in run.options.engines}
    reported = {item.explains for item in run.errors if item.explains == "split" and not item.unselected}
    for key, judgement in named.items():
        decided = (issue for issue in judgement.issues if issue.is_decided and issue.topic not in reported)
        if issues := [issue for issue in decided if not _is_in_command(run, judgement, issue)]:
            problem = _error(run, key, issues)
            # `fix` cannot help while the tensor-parallel size is wrong too.
            yield (
                replace(problem, fixable=False)
                if any(issue.topic in reported for issue in judgement.issues)
                else problem
            )
    for judgement in named.values():
        if judgement.outcome == "unknown":
            reasons = "; ".join(f"it {issue.reason}" for issue in judgement.issues)
            raise CannotCheckError(f"The verdict of {judgement.engine.label} is unknown: {reasons}.")


def _check_default_engines(run: Run) -> Iterator[Problem]:
    if run.errors:
        if all(item.unselected for item in run.errors):
            raise Blocked(f"{run.errors[0].finding.rule} failed")
        raise Skipped("explained", _EXPLAINED)
    if run.draft.target is None:
        yield from _unexplained_problems(run)
        raise Skipped("target", "no target was given")
    judgements = run.judgements.values()
    if all(any(issue.is_decided for issue in judgement.issues_with_flags) for judgement in judgements):
        for key, judgement in run.judgements.items():
            issues = [issue for issue in judgement.issues_with_flags if issue.is_decided]
            yield _error(run, key, issues)
        return
    problems = list(_unexplained_problems(run))
    yield from problems
    if not any(judgement.serves_with_flags for judgement in judgements):
        raise CannotCheckError(_why_undecided(run))
    if len(problems) < sum(judgement.outcome in ("fails", "degrades") for judgement in judgements):
        raise Skipped("explained", _EXPLAINED)


def _error(run: Run, key: str, issues: list[Issue]) -> Problem:
    """Report an engine's issues as an error. If warnings already give every cause, the error takes their place."""
    problem = replace(_problem(key, run.judgements[key], issues, bool(run.options.engines)), severity="error")
    topics = {issue.topic for issue in issues}
    warnings = [item for item in run.found if item.finding.severity == "warning" and item.explains]
    causes = [item for item in warnings if item.explains in topics and not (item.ignored or item.unselected)]
    if {item.explains for item in causes} != topics:
        return problem
    run.restated += [item.finding for item in causes]
    message = " ".join([problem.message, *(item.finding.message for item in causes)])
    hint = " ".join([*(item.finding.hint for item in causes), *_later_release(run.judgements[key])])
    return replace(problem, message=message, hint=hint, fixable=causes[0].fixable or problem.fixable)


def _later_release(judgement: Judgement) -> Iterator[str]:
    if judgement.works_from:
        release = f"{judgement.engine.title} {judgement.works_from}"
        yield f"{release} is the first later release that serves it, with the flags that `launch` prints."


def _unexplained_problems(run: Run) -> Iterator[Problem]:
    """Yield a warning for each engine that has an issue which no other finding explains."""
    topics = {item.explains for item in run.found if item.explains and not item.unselected}
    for key, judgement in run.judgements.items():
        decided = (issue for issue in judgement.issues if issue.is_decided)
        if issues := [issue for issue in decided if not issue.from_finding and issue.topic not in topics]:
            yield _problem(key, judgement, issues)


def _why_undecided(run: Run) -> str:
    reasons = " ".join(f"{item.sentence(item.issues_with_flags[0])}." for item in run.judgements.values())
    advice = "Fix the cause if you can. If you have tried the draft in your engine, add --ignore engine-verdict."
    return f"No engine is known to serve this draft for this target. {reasons} {advice}"


def _problem(key: str, judgement: Judgement, issues: list[Issue], others_may_serve: bool = True) -> Problem:
    effect = "fails on" if judgement.outcome == "fails" else "silently degrades"
    message = f"{judgement.engine.label} {effect} this draft: {'; '.join(f'it {item.reason}' for item in issues)}."
    path, blocked = next((issue.path for issue in issues if issue.path), None), bool(judgement.blocking_issues)
    hint = f"Launch it with the flags that `eagle3-spec launch --engine {key}` prints."
    if blocked:
        change = "Choose another target" if any(issue.topic == "target" for issue in issues) else "Change the draft"
        hint = f"{change}, or serve it with another engine: no launch flag mends this."
        if not others_may_serve:
            hint = f"{change}: no launch flag fixes this. To check it for another engine or release, add --engine."
    if all(issue.topic == "split" for issue in issues):
        hint = "Choose another tensor-parallel size."
    hint = " ".join([hint, *_later_release(judgement)])
    if any(issue.trusts_taps for issue in issues):
        hint += " The config's taps are taken on trust: `eagle3-spec probe --diagnose` checks them."
    fixable = blocked and not any(issue.topic in ("split", "target") for issue in issues)
    return Problem(message, hint, path, expected="ok", actual=judgement.outcome, engine=key, fixable=fixable)
