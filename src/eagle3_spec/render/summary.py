"""The parts of a report that several formats put into words."""

from collections import Counter, defaultdict

from eagle3_spec.engines import ENGINES
from eagle3_spec.report import DEPTHS, SEVERITIES, Finding, Report, Verdict
from eagle3_spec.rules.registry import EXPLAINED
from eagle3_spec.wording import count, listing

_FLAGS = {
    **{f"needs depth {depth}": f"--depth {depth}" for depth in DEPTHS},
    "no target was given": "--target",
    "no tensor-parallel size was given": "--tp",
    "no profile was given": "--profile",
    "no count was given to expect": "--expect-parameters",
    "no contract was named": "--contract",
}


def status(report: Report) -> str:
    return "PASSED" if report.ok else "FAILED" if report.failures else "INCOMPLETE"


def tally(report: Report) -> str:
    found = Counter(finding.severity for finding in report.findings)
    parts = [count(found[severity], severity) for severity in SEVERITIES if found[severity]]
    strict = " (warnings fail)" if report.fail_on == "warning" and found["warning"] else ""
    passed = count(len(report.passed), "rule")
    return f"at depth {report.depth}: {', '.join(parts) or 'no findings'}{strict}; {passed} passed"


def place(finding: Finding) -> str:
    return f"{finding.file}:{finding.line}" if finding.line else finding.file or ""


def facts(report: Report) -> list[tuple[str, str]]:
    """Labelled lines on what the draft is, and on what was not checked."""
    rows = []
    if report.revision:
        rows.append(("commit", report.revision))
    if report.dialect:
        contract = f"contract {report.contract}" if report.contract else "meets no contract"
        rows.append(("config", f"{report.dialect} dialect, {contract}"))
    if counted := report.parameters:
        rows.append(
            (
                "parameters",
                f"{counted.total:,} = {counted.weights:,} weights + {counted.vocab_maps:,} in maps",
            )
        )
        if counted.assumed:
            rows.append(("", f"assuming {counted.assumed}"))
        elif counted.stored != counted.total:
            rows.append(("", f"by the config; the files hold {counted.stored:,}"))
    if forward := report.forward:
        rows.append(("forward", f"prefill and {forward.steps} draft steps on {forward.device} in {forward.dtype}"))
        stand_ins = f"; seeded rows stood in for {listing(forward.stand_ins)}" if forward.stand_ins else ""
        rows.append(("", f"the module has {forward.weights:,} weights{stand_ins}"))
    told = {finding.engine for finding in report.findings}
    rows += [
        (ENGINES[key].title if key in ENGINES else key, _verdict(verdict, key in told))
        for key, verdict in report.engines.items()
    ]
    return rows + [("" if index else "not checked", text) for index, text in enumerate(_unchecked(report))]


def _verdict(verdict: Verdict, has_finding: bool) -> str:
    taps = f", taps {', '.join(map(str, verdict.taps))}" if verdict.taps else ""
    evidence = "" if verdict.evidence == "run" else ", from source"
    reasons = "" if has_finding else "; ".join(verdict.reasons or verdict.undecided)
    mend = " (a launch flag mends it)" if verdict.flags_mend else ""
    return f"{verdict.verdict} ({verdict.version}{evidence}){taps}{': ' if reasons else ''}{reasons}{mend}"


def _unchecked(report: Report) -> list[str]:
    """Rules that only wait for a depth or an option share one line. The JSON lists each."""
    by_reason = defaultdict(list)
    for skip in report.skipped:
        by_reason[skip.reason].append(skip.rule)
    by_reason.pop(EXPLAINED, None)  # the verdicts themselves are shown
    waiting = [flag for reason, flag in _FLAGS.items() if by_reason.pop(reason, None)]
    lines = [f"what needs {listing(waiting, len(waiting))}"] if waiting else []
    return lines + [f"{listing(rules, 3)}: {reason}" for reason, rules in by_reason.items()]
