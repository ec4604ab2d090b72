"""A probe's report, as text or Markdown."""

import re
import shlex
from itertools import zip_longest
from pathlib import PurePath

from eagle3_spec.render.markdown import shorten_paths
from eagle3_spec.render.markup import escape, fenced, table
from eagle3_spec.render.terminal import Terminal, bar, safe_line
from eagle3_spec.report.probe import MIN_AGREEMENT, WORTH_HAVING, Diagnosis, Interval, ProbeReport
from eagle3_spec.wording import count, shell_join, show

Rows = list[list[str]]
_CHART_WIDTH = 12


def _figure(value: float | None, interval: Interval | None, form: str) -> str:
    if value is None:
        return "–"
    return f"{value:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")


def _title(report: ProbeReport) -> str:
    reading = f"{report.engine} reads it" if report.engine else "its config means it"
    return f"{report.source} on {report.target}, as {reading}"


def _setting(report: ProbeReport) -> str:
    sequences = count(report.sequences, "sequence")
    covered = (
        ""
        if report.coverage is None
        else f"; the draft's vocabulary covers {report.coverage:.0%} of the answers' tokens"
    )
    return f"{sequences}, taps {show(report.taps)}, {report.device}, {report.dtype}; intervals are 95%{covered}"


def _steps(report: ProbeReport) -> Rows:
    rows = [["step", "rows", "top-1 agreement", "overlap", "accept length"]]
    for number, step in enumerate(report.steps, 1):
        top1 = _figure(step.top1, step.top1_interval, ".1%")
        overlap = _figure(step.overlap, step.overlap_interval, ".3f")
        rows.append([str(number), f"{step.rows:,}", top1, overlap, _figure(step.accept_length, None, ".2f")])
    return rows


def _accept_length(report: ProbeReport) -> str:
    length = _figure(report.accept_length, report.accept_length_interval, ".2f")
    if report.rounds is None or report.accepted is None:  # a stored report that averaged over every row
        return f"Accept length {length}, from {count(report.accept_rows, 'row')}"
    return f"Accept length {length}: {count(report.accepted, 'token')} accepted in {count(report.rounds, 'round')}"


def _gate(report: ProbeReport) -> str | None:
    if not report.ok and (agreement := report.steps[0].top1) < MIN_AGREEMENT:
        share = (
            f"Its first choice is the target's on {agreement:.1%} of the rows, and the least is {MIN_AGREEMENT:.0%}."
        )
        return f"FAILED: the draft predicts almost nothing. {share}"
    if report.min_accept_length is None:
        return None
    return f"{'PASSED' if report.ok else 'FAILED'}: the minimum is {report.min_accept_length:g}"


def _ranking(diagnosis: Diagnosis) -> Rows:
    rows = [
        [_figure(item.gain, item.interval, "+.3f"), item.reading + (", measured at step 2" if item.step > 1 else "")]
        for item in diagnosis.ranking
    ]
    header = ["change in fit", "reading (the fit is the overlap at the draft's best temperature)"]
    return [header, *rows] if rows else []


def _chart(diagnosis: Diagnosis) -> list[str]:
    """A column for each tap. The bars span only the range that occurs, so that small differences show."""
    values = [value for column in diagnosis.by_layer for value in column.values()]
    if not values:
        return []
    low, span = min(values), max(values) - min(values) or 1
    bars = {value: bar(0.05 + 0.95 * (value - low) / span, _CHART_WIDTH) for value in values}
    marked = diagnosis.tap_ranges or [[tap] for tap in diagnosis.taps]
    columns = [
        [f"{'>' if layer in layers else ' '}{layer:>2} {value:.3f} {bars[value]}" for layer, value in column.items()]
        for layers, column in zip(marked, diagnosis.by_layer, strict=True)
    ]
    rows = [list(row) for row in zip_longest(*columns, fillvalue="")]
    return ["Fit by layer, with one tap moved at a time (> cannot be told from the best):", *_aligned(rows)]


def _aligned(rows: Rows) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [safe_line("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def _samples(diagnosis: Diagnosis) -> str:
    searched = count(diagnosis.searched_sequences, "sequence")
    return f"Diagnosis: searched on {searched}, with {diagnosis.held_out_sequences} more held out"


def _conclusion(diagnosis: Diagnosis) -> list[str]:
    settings = f"taps {show(diagnosis.taps)} and rope_theta {diagnosis.rope_theta:.0f}"
    flags = [flag for flag in ("norm_before_residual", "norm_output") if getattr(diagnosis, flag)]
    settings += f", with {' and '.join(flags)}" if flags else ""
    is_changed = bool(diagnosis.mends or diagnosis.gain_interval)
    result = f"The best reading found has {settings}." if is_changed else f"No change is advised to {settings}."
    lines = [f"{'Conclusive' if diagnosis.conclusive else 'Not conclusive'}. {result}", *diagnosis.doubts]
    if is_changed and diagnosis.accept_length and diagnosis.present_accept_length:
        gain = _figure(diagnosis.accept_length - diagnosis.present_accept_length, diagnosis.gain_interval, "+.2f")
        effect = (
            f"The accept length would go from {diagnosis.present_accept_length:.2f} to {diagnosis.accept_length:.2f}"
        )
        unproven = f"No change to the files is advised: that takes a sure gain of over {WORTH_HAVING:.0%}."
        lines.append(f"{effect}, by {gain}. {'To mend it:' if diagnosis.mends else unproven}")
    return lines


def probe_text(report: ProbeReport, terminal: Terminal) -> str:
    blocks = [
        [terminal.paint(_title(report), "bold"), terminal.paragraph(_setting(report), 2)],
        _aligned(_steps(report)),
    ]
    blocks.append([terminal.paint(_accept_length(report), "bold"), *(terminal.paragraph(n, 2) for n in report.notes)])
    if diagnosis := report.diagnosis:
        blocks += [[terminal.paint(_samples(diagnosis), "bold"), *_aligned(_ranking(diagnosis))], _chart(diagnosis)]
        mends = (f"  {safe_line(mend)}" for mend in diagnosis.mends)
        blocks.append([*map(terminal.paragraph, _conclusion(diagnosis)), *mends])
    if gate := _gate(report):
        blocks.append([terminal.paint(gate, "green" if report.ok else "red")])
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _public_name(source: str) -> str:
    """Cut a local path to its last part. A name of the form org/name may be a Hub repository, and stays."""
    return source if "://" in source or re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) else PurePath(source).name or source


def _public_text(text: str, report: ProbeReport) -> str:
    """Remove the local paths from a note, or from a `fix` command that may end it."""
    note, start, arguments = text.partition("eagle3-spec fix ")
    if "--target" not in arguments or "`" in note[-1:]:  # the note only mentions the command
        return shorten_paths(text, (report.source, report.target))
    words = [_public_name(word) for word in shlex.split(arguments)]
    return shorten_paths(note, (report.source, report.target)) + start + shell_join(words)


def _without_local_paths(report: ProbeReport) -> ProbeReport:
    diagnosis = report.diagnosis
    if diagnosis:
        diagnosis = diagnosis.model_copy(update={"mends": [_public_text(mend, report) for mend in diagnosis.mends]})
    names = {"source": _public_name(report.source), "target": _public_name(report.target)}
    return report.model_copy(
        update={**names, "notes": [_public_text(note, report) for note in report.notes], "diagnosis": diagnosis}
    )


def probe_markdown(report: ProbeReport) -> str:
    report = _without_local_paths(report)

    def grid(rows: Rows) -> str:
        return table(rows[0], ([escape(cell) for cell in row] for row in rows[1:]))

    blocks = [f"### {escape(_title(report))}", escape(_setting(report))]
    blocks += [grid(_steps(report)), f"**{_accept_length(report)}**", *map(escape, report.notes)]
    if diagnosis := report.diagnosis:
        blocks += [f"#### {_samples(diagnosis)}", *([grid(_ranking(diagnosis))] if diagnosis.ranking else [])]
        blocks += [fenced("\n".join(chart))] if (chart := _chart(diagnosis)) else []
        blocks += [*map(escape, _conclusion(diagnosis)), *(fenced(safe_line(mend)) for mend in diagnosis.mends)]
    if gate := _gate(report):
        blocks.append(f"**{gate}**")
    return "\n\n".join(blocks) + "\n"
