"""The labelled rows of a report: each engine's verdict, the parameter count, and what was not checked."""

from collections import defaultdict
from collections.abc import Iterator

from eagle3_spec.algorithms import DEFAULT_ALGORITHM, algorithm_named, format_label
from eagle3_spec.engines import engine_title
from eagle3_spec.engines.checks import NEEDS_TARGET
from eagle3_spec.render.summary import has_unselected_rules
from eagle3_spec.report.validation import Depth, Parameters, Report, Skip, Verdict, reaches
from eagle3_spec.wording import count, listing

LabelledRow = tuple[str, str]
"""A label and its text. A row with an empty label continues the row above."""

_ADDED_AT_DEPTH: dict[Depth, str] = {
    "structure": "the tensors",
    "values": "the weights' values",
    "forward": "a forward pass",
}
# The kinds of skip that no other row of the report mentions. None is the kind in a report from an older release.
_UNMENTIONED_SKIPS = ("unavailable", "blocked", "cut-short", "failed", None)


def detail_rows(report: Report, verbose: bool) -> list[LabelledRow]:
    rows = [row for key in report.engines for row in _engine_rows(report, key, verbose)]
    if report.revision:
        rows.append(("commit", report.revision))
    if report.parameters:
        rows.append(("parameters", _parameters(report.parameters, verbose)))
    if report.forward:
        rows.append(("forward pass", f"ran on {report.forward.device} in {report.forward.dtype}"))
    if verbose:
        rows += _verbose_rows(report)
    rows += _with_label("ignored", _by_reason([skip for skip in report.skipped if skip.kind == "ignored"]))
    rows += _with_label("not checked", list(_not_checked(report, verbose)))
    if verbose:
        rows += _with_label("skipped rules", _by_reason([skip for skip in report.skipped if skip.kind != "ignored"]))
    if report.ok:
        rows.append(("next", _next_step(report)))
    return rows


def _with_label(label: str, lines: list[str]) -> list[LabelledRow]:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _only_lacks_target(report: Report, verdict: Verdict) -> bool:
    """Return whether the verdict is `unknown` for no other reason than that no target was given."""
    if report.target is not None or verdict.verdict != "unknown" or verdict.caveats:
        return False
    return all(reason.endswith(NEEDS_TARGET) for reason in verdict.undecided)


def _engine_rows(report: Report, key: str, verbose: bool) -> list[LabelledRow]:
    verdict = report.engines[key]
    if _only_lacks_target(report, verdict):
        return []
    title = engine_title(key)
    reasons = [reason.replace(title, "it", 1) for reason in verdict.reasons or verdict.undecided]
    # Only a finding of engine-verdict has the verdict in `actual`, and that finding already gives the reasons.
    has_finding = any(finding.engine == key and finding.actual == verdict.verdict for finding in report.findings)
    taps = f"it reads the target after layers {listing(verdict.taps, len(verdict.taps))}" if verdict.taps else ""
    if has_finding:
        lines = [f"{verdict.verdict}: see the finding above"]
    elif not reasons:
        lines = [f"{verdict.verdict}: {taps}" if taps else verdict.verdict]
    elif verbose:
        lines = [f"{verdict.verdict}: {reasons[0]}", *reasons[1:]]
    else:
        more = f" (--verbose shows {count(len(reasons) - 1, 'more reason')})" if reasons[1:] else ""
        lines = [f"{verdict.verdict}: {reasons[0]}{more}"]
    if verbose and reasons and taps:
        lines.append(taps.replace("it reads", "otherwise it would read") if verdict.verdict == "fails" else taps)
    if verdict.flags_mend:
        lines.append("to avoid this, use the flags from `eagle3-spec launch`")
    if verdict.works_from and not has_finding:
        lines.append(f"{title} {verdict.works_from} is the first later release that serves the draft")
    if verdict.evidence != "run":
        lines.append("this verdict is based on the engine's source code, which was not run")
    if verbose or not report.failures:  # caveats would distract from the errors
        lines += [f"note: {caveat}" for caveat in verdict.caveats]
    return _with_label(f"{title} {verdict.version}", lines)


def _parameters(counted: Parameters, verbose: bool) -> str:
    text = f"{counted.total:,}"
    if verbose:
        text += f" ({counted.weights:,} weights and {counted.vocab_maps:,} entries in the vocabulary maps)"
    if counted.assumed:
        return f"{text} according to the config (this counts {counted.assumed})"
    if counted.stored != counted.total:
        return f"{text} according to the config, but the files hold {counted.stored:,}"
    return text


def _verbose_rows(report: Report) -> Iterator[LabelledRow]:
    if forward := report.forward:
        work = f"a prefill and {forward.steps} draft steps" if forward.steps else "one block"
        yield "", f"a module of {forward.weights:,} weights ran {work}"
        if forward.stand_ins:
            yield "", f"random values replaced the target's {listing(forward.stand_ins)}"
    if report.dialect:
        algorithm = algorithm_named(report.algorithm)
        schema = f"schema {report.contract}" if report.contract else "invalid under every schema"
        schema = schema if algorithm is DEFAULT_ALGORITHM else algorithm.title
        yield "config", f"{format_label(report.dialect)} ({schema})"
    if report.head_evidence is not None:
        matches = "matches" if "head-mismatch" in report.passed else "was compared with"
        evidence = f"the evidence for a match is {report.head_evidence:g} standard errors"
        yield "lm_head", f"{matches} the target's head and the vocabulary map ({evidence})"
    yield "rules", f"{len(report.passed)} passed at depth {report.depth}"


def _not_checked(report: Report, verbose: bool) -> Iterator[str]:
    kinds = {skip.kind for skip in report.skipped}
    if has_unselected_rules(report):
        yield "the rules that --select leaves out"
    deeper = {depth: what for depth, what in _ADDED_AT_DEPTH.items() if not reaches(report.depth, depth)}
    if "depth" in kinds and deeper:
        yield listing(f"{what} (--depth {depth})" for depth, what in deeper.items())
    titles = [engine_title(key) for key, verdict in report.engines.items() if _only_lacks_target(report, verdict)]
    if titles:
        yield f"whether {listing(dict.fromkeys(titles))} will serve the draft (--target)"
    elif "target" in kinds:
        yield "whether the draft fits its target (--target)"
    if flags := list(dict.fromkeys(name for verdict in report.engines.values() for name in verdict.unchecked_flags)):
        yield f"the effect of {listing(flags, len(flags))} in the command"
    if not verbose and (skips := [skip for skip in report.skipped if skip.kind in _UNMENTIONED_SKIPS]):
        yield f"{count(len(skips), 'rule')} that could not run in full (--verbose says which, and why)"


def _by_reason(skips: list[Skip]) -> list[str]:
    rules = defaultdict(list)
    for skip in skips:
        rules[skip.reason].append(skip.rule)
    return [f"{listing(names, len(names))}: {reason}" for reason, names in rules.items()]


def _next_step(report: Report) -> str:
    """Return the one further check that is most likely to find what this run could not."""
    if has_unselected_rules(report):
        return "Run the check without --select, so that every rule counts."
    if report.suggested_target:
        return f"Add --target {report.suggested_target}, the model card's base_model, to check the draft against it."
    if report.target is None:
        return "Add --target MODEL, the model that the draft speeds up, to see whether the engines will serve it."
    if not reaches(report.depth, "values"):
        return "Validate the whole checkpoint with --depth values, which reads every weight."
    if report.depth != "forward":
        return "Add --depth forward, which runs the draft in torch."
    return "Measure how many draft tokens the target accepts, with `eagle3-spec probe`."
