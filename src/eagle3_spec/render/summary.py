"""The result lines and the short names that several output formats share."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

from eagle3_spec.engines import engine_title
from eagle3_spec.render.terminal import safe_line
from eagle3_spec.report.validation import FailOn, Finding, Report, severity_counts
from eagle3_spec.wording import listing

if TYPE_CHECKING:
    from eagle3_spec.report.inspection import Inspection
    from eagle3_spec.report.launch import Launch

_CHECKED_AT_DEPTH = {
    "config": "checked the config",
    "structure": "checked the config and the tensors' names and shapes",
    "values": "checked the config, the tensors and every weight",
    "forward": "checked the config, the tensors and every weight, and ran the draft",
}
_EFFECTS = {"fails": "cannot serve this draft", "degrades": "would silently run this draft wrongly"}
_EXPORT_FIRST = "The engines cannot load a training state, so export it with `eagle3-spec fix`."


def status(report: Report) -> str:
    if report.ok:
        return "PASSED"
    return "FAILED" if report.failures else "INCOMPLETE"


def finding_counts(findings: list[Finding], fail_on: FailOn) -> str:
    """Count the findings, and say so if --fail-on makes their warnings fail the check."""
    warnings_fail = fail_on == "warning" and any(finding.severity == "warning" for finding in findings)
    return severity_counts(findings) + (" (--fail-on warning)" if warnings_fail else "")


def result_line(report: Report) -> str:
    """Return a report's last line. For a pass, the line says what was checked, and for which engines the pass holds."""
    findings = finding_counts(report.findings, report.fail_on)
    if report.failures:
        return f"FAILED: {findings}."
    if not report.ok:
        return "INCOMPLETE: no rule failed, but the draft could not be fully checked."
    scope = f" for {_engine_names(report.passed_for)}" if report.passed_for else ""
    checked = _CHECKED_AT_DEPTH[report.depth]
    if has_unselected_rules(report):
        checked = f"counted only the selected rules, at depth {report.depth}"
    sentences = [f"PASSED{scope}: {checked}."]
    if report.findings:
        sentences.append(f"Found {findings}.")
    return " ".join([*sentences, *_limits_of_pass(report)])


def _limits_of_pass(report: Report) -> Iterator[str]:
    if ignored := _ignored_rules_with_findings(report):
        yield f"Ignored the findings of {ignored}."
    if problems := _engine_problems(report):
        yield f"{problems}."
    if report.training_state:
        yield _EXPORT_FIRST
    if report.target is None:
        yield "No target was given, so this does not show that an engine will serve the draft."
    elif report.passed_for == []:  # None would mean a report from an older release
        yield "The engines' verdicts did not count towards this result, because the rule engine-verdict did not run."


def has_unselected_rules(report: Report) -> bool:
    return any(skip.kind == "unselected" for skip in report.skipped)


def _ignored_rules_with_findings(report: Report) -> str:
    return listing(skip.rule for skip in report.skipped if skip.kind == "ignored" and skip.hides_findings)


def _engine_problems(report: Report) -> str:
    """Say which engines do not serve the draft as it was trained. Return an empty string if all of them do."""
    clauses = []
    for key, verdict in report.engines.items():
        if verdict.verdict in _EFFECTS:
            effect = "needs the flags from `eagle3-spec launch`" if verdict.flags_mend else _EFFECTS[verdict.verdict]
            clauses.append(f"{engine_title(key)} {effect}")
    return ", and ".join(clauses)


def _engine_names(keys: list[str]) -> str:
    """Name the engines, each with its release if that is not the newest."""
    return listing((f"{engine_title(key)} {key.partition('@')[2]}".strip() for key in keys), len(keys))


def overview(reports: list[Report]) -> list[tuple[str, str, str]]:
    """Return one table row for each report: the draft's name, its status, and a short reason."""
    rows = []
    for name, report in zip(draft_names(reports), reports, strict=True):
        failed = listing(dict.fromkeys(finding.rule for finding in report.failures))
        engines = f"for {_engine_names(report.passed_for)}" if report.passed_for else ""
        findings = severity_counts(report.findings) + (" in the selected rules" if has_unselected_rules(report) else "")
        if ignored := _ignored_rules_with_findings(report):
            findings += f"; ignored {ignored}"
        passed = "; ".join(filter(None, [engines, findings, _engine_problems(report)]))
        rows.append((name, status(report), passed if report.ok else failed or "not fully checked"))
    return rows


def outcome_of_all(reports: list[Report]) -> str:
    """Return the last line of a run over several drafts."""
    passed = [report for report in reports if report.ok]
    line = f"{len(passed)} of {len(reports)} passed"
    if engines := engines_of_all(passed):
        line += f" for {_engine_names(engines)}"
    elif passed and passed[0].target is None:
        line += ", but no target was given"
    elif not all(report.passed_for for report in passed):
        line += ", but not every draft has an engine that serves it"
    elif passed:
        line += ", but no single engine serves them all"
    rows = overview(reports)
    for listed_status, label in (("FAILED", "failed"), ("INCOMPLETE", "not fully checked")):
        if names := [name for name, row_status, _ in rows if row_status == listed_status]:
            line += f"; {label}: {listing(names, 8)}"
    return line


def engines_of_all(reports: list[Report]) -> list[str]:
    """Return the engines for which every one of these reports passed."""
    lists = [report.passed_for or [] for report in reports]
    return [key for key in lists[0] if all(key in keys for keys in lists)] if lists else []


def draft_names(results: "Sequence[Report | Inspection]") -> list[str]:
    """Return each draft's public name. A Hub repository, which is a source with a revision, keeps its full name."""
    names = public_names([result.source for result in results])
    return [result.source if result.revision else name for result, name in zip(results, names, strict=True)]


def public_names(sources: list[str]) -> list[str]:
    """Shorten local paths for text that gets published. Keep only enough trailing parts to tell the sources apart."""
    local = {source: PurePath(source).parts for source in sources if "://" not in source}
    for kept in range(1, max(map(len, local.values()), default=0) + 1):
        names = {source: str(PurePath(*parts[-kept:])) for source, parts in local.items()}
        if len(set(names.values())) == len(set(local.values())):
            return [names.get(source, source) for source in sources]
    return sources


def file_and_line(finding: Finding) -> str:
    return f"{finding.file}:{finding.line}" if finding.line else finding.file or ""


def engine_label(launch: "Launch") -> str:
    return f"{engine_title(launch.engine)} {launch.version}"


def launch_refusal(launch: "Launch") -> str:
    heading = f"No launch flag makes {engine_label(launch)} serve this draft as it was trained:"
    return "\n".join([heading, *(safe_line(f"  - {reason}") for reason in launch.obstacles)])
