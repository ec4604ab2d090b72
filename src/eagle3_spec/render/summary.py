"""The parts of a result that several formats show."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from eagle3_spec.algorithms import format_label
from eagle3_spec.engines import engine_title
from eagle3_spec.engines.reading import NEEDS_TARGET
from eagle3_spec.io.containers import container_of, holds_config
from eagle3_spec.render.terminal import safe_line
from eagle3_spec.report.validation import DEPTHS, SEVERITIES, FailOn, Finding, Parameters, Report, Verdict, reaches
from eagle3_spec.wording import count, listing

if TYPE_CHECKING:
    from eagle3_spec.report.launch import Launch

_MOST_REASONS = 2
_NO_TARGET = "No target was given, so this pass does not show that an engine will serve it."


def status(report: Report) -> str:
    return "PASSED" if report.ok else "FAILED" if report.failures else "INCOMPLETE"


def severities(findings: list[Finding], fail_on: FailOn = "error") -> str:
    found = Counter(finding.severity for finding in findings)
    counts = ", ".join(count(found[severity], severity) for severity in SEVERITIES if found[severity]) or "no findings"
    return f"{counts} (warnings fail)" if fail_on == "warning" and found["warning"] else counts


def tally(report: Report) -> str:
    """The last line of a report, after its status. For a pass, it says for which engines the pass holds."""
    findings, passed = severities(report.findings, report.fail_on), count(len(report.passed), "rule")
    line = f"at depth {report.depth}: {findings}; {passed} passed"
    if report.passed_for:
        line = f"for {_engine_names(report.passed_for)} {line}"
    limits = list(_limits_of_pass(report)) if report.ok else []
    return " ".join([f"{line}.", *limits]) if limits else line


def _engine_names(keys: list[str]) -> str:
    """Name the engines, each with its release if that is not the newest."""
    return listing((f"{engine_title(key)} {key.partition('@')[2]}".strip() for key in keys), len(keys))


def _limits_of_pass(report: Report) -> Iterator[str]:
    if unserved := _unserved(report):
        yield f"{unserved}."
    if report.target is None:
        yield _NO_TARGET
    elif report.passed_for == []:
        yield "No engine is known to serve it, but the rule engine-verdict does not count in this run."


def _unserved(report: Report) -> str:
    """The engines that do not serve the draft as intended, as a clause. Empty if there are none."""
    facts = (
        f"{engine_title(key)} {'fails on' if item.verdict == 'fails' else 'silently degrades'} this draft"
        + (" without the flags that `eagle3-spec launch` prints" if item.flags_mend else "")
        for key, item in report.engines.items()
        if item.verdict in ("fails", "degrades")
    )
    return ", and ".join(facts)


def overview(reports: list[Report]) -> list[tuple[str, str, str]]:
    """For each of several reports: its short name, its status, and the rules that it failed or else its findings."""
    rows = []
    for name, report in zip(report_names(reports), reports, strict=True):
        failed = listing(dict.fromkeys(finding.rule for finding in report.failures))
        engines = f"for {_engine_names(report.passed_for)}" if report.passed_for else ""
        passed = "; ".join(filter(None, [engines, severities(report.findings), _unserved(report)]))
        rows.append((name, status(report), passed if report.ok else failed or "not fully checked"))
    return rows


def outcome_of_all(reports: list[Report]) -> str:
    line, rows = f"{sum(report.ok for report in reports)} of {len(reports)} passed", overview(reports)
    passed = [report for report in reports if report.ok]
    if engines := engines_of_all(passed):
        line += f" for {_engine_names(engines)}"
    elif passed:
        line += ", but no target was given" if passed[0].target is None else ", but no one engine serves them all"
    for word, label in (("FAILED", "failed"), ("INCOMPLETE", "not fully checked")):
        if names := [name for name, outcome, _ in rows if outcome == word]:
            line += f"; {label}: {listing(names, 8)}"
    return line


def engines_of_all(reports: list[Report]) -> list[str]:
    """The engines for which every one of these reports passed."""
    lists = [report.passed_for or [] for report in reports]
    return [key for key in lists[0] if all(key in keys for keys in lists)] if lists else []


def report_names(reports: list[Report]) -> list[str]:
    names = public_names([report.source for report in reports])
    return [report.source if report.revision else name for report, name in zip(reports, names, strict=True)]


def public_names(sources: list[str]) -> list[str]:
    """For text that gets published: of each local path, only as many last parts as tell the sources apart."""
    local = {source: PurePath(source).parts for source in sources if "://" not in source}
    for depth in range(1, max(map(len, local.values()), default=0) + 1):
        names = {source: str(PurePath(*parts[-depth:])) for source, parts in local.items()}
        if len(set(names.values())) == len(set(local.values())):
            return [names.get(source, source) for source in sources]
    return sources


def path_of(finding: Finding) -> str:
    return f"{finding.file}:{finding.line}" if finding.line else finding.file or ""


def facts(report: Report) -> list[tuple[str, str]]:
    """Labelled lines on what the draft is, and on what was not checked."""
    rows = []
    if report.revision:
        rows.append(("commit", report.revision))
    if report.dialect:
        contract = f"contract {report.contract}" if report.contract else "meets no contract"
        rows.append(("config", f"{format_label(report.dialect)}, {contract}"))
    if counted := report.parameters:
        rows.append(("parameters", _parameters(counted)))
    if forward := report.forward:
        ran = f"a module of {forward.weights:,} weights ran a prefill and {forward.steps} steps"
        ran += f" on {forward.device} in {forward.dtype}"
        rows.append(
            ("forward", ran + (f", with seeded rows for {listing(forward.stand_ins)}" if forward.stand_ins else ""))
        )
    if report.head_evidence is not None:
        rows.append(("head", f"{report.head_evidence:g} standard errors of evidence that it fits this map and target"))
    for key, verdict in report.engines.items():
        if _only_lacks_target(report, verdict):
            continue
        title = engine_title(key)
        has_finding = any(finding.engine == key and finding.actual == verdict.verdict for finding in report.findings)
        rows.append((title, _verdict(verdict, title, has_finding)))
        rows += [("", f"note: {caveat}") for caveat in verdict.caveats]
    rows += [("" if index else "not checked", text) for index, text in enumerate(_unchecked(report))]
    return rows + ([("next", _next_check(report))] if report.ok else [])


def _parameters(counted: Parameters) -> str:
    total = f"{counted.total:,} = {counted.weights:,} weights + {counted.vocab_maps:,} in maps"
    if counted.assumed:
        return f"{total}, assuming {counted.assumed}"
    return total if counted.stored == counted.total else f"{total} by the config; the files hold {counted.stored:,}"


def _only_lacks_target(report: Report, verdict: Verdict) -> bool:
    is_open = report.target is None and verdict.verdict == "unknown" and not verdict.caveats
    return is_open and all(reason.endswith(NEEDS_TARGET) for reason in verdict.undecided)


def _next_check(report: Report) -> str:
    """The one check that is most likely to find what this run could not."""
    if report.target is None:
        return "Add --target, with the model that the draft is for, to see whether the engines will serve it."
    if not reaches(report.depth, "values"):
        return "Check the draft's folder at --depth values, which reads every weight."
    if report.depth != "forward":
        return "Add --depth forward, which runs the draft in torch."
    return "Measure how many tokens the target accepts with `eagle3-spec probe`."


def _verdict(verdict: Verdict, title: str, has_finding: bool) -> str:
    taps = f", taps {', '.join(map(str, verdict.taps))}" if verdict.taps else ""
    evidence = "" if verdict.evidence == "run" else ", from source"
    reasons = [] if has_finding else [reason.replace(title, "it", 1) for reason in verdict.reasons or verdict.undecided]
    if len(reasons) > _MOST_REASONS + 1:
        reasons[_MOST_REASONS:] = [f"and {len(reasons) - _MOST_REASONS} more reasons"]
    mend = " (a launch flag mends it)" if verdict.flags_mend else ""
    mend += f" ({verdict.works_from} serves it)" if verdict.works_from else ""
    return f"{verdict.verdict} ({verdict.version}{evidence}){taps}{': ' if reasons else ''}{'; '.join(reasons)}{mend}"


def _unchecked(report: Report) -> list[str]:
    """Rules that wait for a deeper depth or for a target share one line. The JSON lists each skip."""
    kinds, by_reason = {skip.kind for skip in report.skipped}, defaultdict(list)
    flags = [f"--depth {depth}" for depth in DEPTHS if "depth" in kinds and not reaches(report.depth, depth)]
    flags += ["--target"] if "target" in kinds else []
    for skip in report.skipped:
        # An option that only pins a value leaves no gap, and the verdicts that a finding explains are shown.
        if skip.kind not in ("depth", "target", "option", "explained"):
            by_reason[skip.reason].append(skip.rule)
    titles = [engine_title(key) for key, verdict in report.engines.items() if _only_lacks_target(report, verdict)]
    gaps = [f"the rules that need {listing(flags)}"] if flags else []
    gaps += [f"whether {listing(dict.fromkeys(titles))} will serve it"] if titles else []
    lines = ["; ".join(gaps)] if gaps else []
    names = list(dict.fromkeys(name for verdict in report.engines.values() for name in verdict.unchecked_flags))
    lines += [f"the effect of {listing(names, len(names))} in the command"] if names else []
    return lines + [f"{listing(rules, 3)}: {reason}" for reason, rules in by_reason.items()]


def repository_place(report: Report, finding: Finding, root: Path) -> tuple[Path, int] | None:
    """The finding's path and line, or None for the Hub. Weights are seldom in git, so config.json stands for them."""
    if report.folder is None:
        return None
    in_weights = finding.file is None or (container_of(finding.file) and not holds_config(finding.file))
    path = Path(report.folder, "config.json" if in_weights else str(finding.file))
    return path.relative_to(root) if path.is_relative_to(root) else path, finding.line or 1


def engine_label(launch: "Launch") -> str:
    return f"{engine_title(launch.engine)} {launch.version}"


def launch_refusal(launch: "Launch") -> str:
    heading = f"No flag is known to make {engine_label(launch)} serve this draft as intended:"
    return "\n".join([heading, *(safe_line(f"  - {reason}") for reason in launch.obstacles)])
