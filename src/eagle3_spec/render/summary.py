"""The parts of a report that several formats put into words."""

from collections import Counter, defaultdict

from eagle3_spec.report import SEVERITIES, Finding, Report
from eagle3_spec.wording import count, listing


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
    return rows + [("" if index else "not checked", text) for index, text in enumerate(_unchecked(report))]


def _unchecked(report: Report) -> list[str]:
    by_reason = defaultdict(list)
    for skip in report.skipped:
        by_reason[skip.reason].append(skip.rule)
    # The options that were not used go on one line.
    unused = [rule for reason in list(by_reason) if reason.startswith("no ") for rule in by_reason.pop(reason)]
    if unused:
        by_reason["not asked for"] = unused
    return [f"{listing(rules, 3)}: {reason}" for reason, rules in by_reason.items()]
