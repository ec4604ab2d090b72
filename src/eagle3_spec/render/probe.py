"""Show a probe's report as text or Markdown: first the result and what to do, and then the evidence."""

import shlex
from collections.abc import Iterator
from itertools import zip_longest

from eagle3_spec.algorithms import algorithm_named
from eagle3_spec.render.blocks import Rows, aligned, markdown_table
from eagle3_spec.render.markdown import public_name, shorten_paths
from eagle3_spec.render.markup import escape, fenced
from eagle3_spec.render.terminal import Terminal, bar, safe_line
from eagle3_spec.report.estimate import PROMPT_TOKENS
from eagle3_spec.report.probe import (
    COMMAND_INTRO,
    MIN_AGREEMENT,
    MIN_GAIN,
    REPORTED_FLAGS,
    Diagnosis,
    Interval,
    ProbeReport,
    first_step_agreement,
)
from eagle3_spec.wording import clip, count, flag, listing, shell_join, show

_CHART_WIDTH = 12
_LOW_ACCEPT_LENGTH = 2  # about the break-even point of Kimi-K2 on SGLang
_RANKING_TITLE = "How well other settings fit the weights (fit is the overlap at the draft's best temperature)"
_CHART_TITLE = "Fit by layer, with one column for each tap (> marks the best layers)"


def probe_text(report: ProbeReport, terminal: Terminal) -> str:
    def section(title: str, sentences: list[str]) -> list[str]:
        return [terminal.paint(title, "bold"), *(terminal.paragraph(sentence, 2) for sentence in sentences)]

    status = status_line(report)
    result = [terminal.paint(status, "green" if report.ok else "red")] if status else []
    blocks = [result + section(_accept_length(report), [_accept_length_meaning(report)])]
    for note, command in _notes(report):
        blocks.append([terminal.paragraph(note), *([f"  {safe_line(command)}"] if command else [])])
    diagnosis = report.diagnosis
    if diagnosis:
        blocks.append(section(_diagnosis_title(diagnosis), _conclusion(diagnosis)))
    blocks.append(section(_subject(report), _conditions(report)))
    blocks += map(aligned, _tables(report))
    if diagnosis and diagnosis.ranking:
        blocks.append([terminal.paint(_RANKING_TITLE, "bold"), *aligned(_ranking(diagnosis))])
    if diagnosis and (chart := _chart(diagnosis)):
        blocks.append([terminal.paint(_CHART_TITLE, "bold"), *chart])
    if payoff := payoff_advice(report):
        advice, command = payoff
        blocks.append([terminal.paragraph(advice), f"  {safe_line(command)}"])
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def probe_markdown(report: ProbeReport) -> str:
    """Return Markdown that is safe to publish. It has only the last part of a local path, and no server's URL."""
    paths = (report.source, report.target)
    source = "a private address" if report.server else public_name(report.source)
    report = report.model_copy(update={"source": source, "target": public_name(report.target)})
    blocks = [f"### {escape(_subject(report))}"]
    if status := status_line(report):
        blocks.append(f"**{status}**")
    blocks.append(f"**{_accept_length(report)}.** {_accept_length_meaning(report)}")
    for note, command in _notes(report):
        blocks.append(escape(shorten_paths(note, paths)))
        if command:
            blocks.append(fenced(safe_line(shell_join([public_name(word) for word in shlex.split(command)]))))
    diagnosis = report.diagnosis
    if diagnosis:
        blocks += [f"#### {_diagnosis_title(diagnosis)}", *map(escape, _conclusion(diagnosis))]
    blocks += ["#### Measurements", escape(" ".join(_conditions(report))), *map(markdown_table, _tables(report))]
    if diagnosis and diagnosis.ranking:
        blocks += [f"#### {_RANKING_TITLE}", markdown_table(_ranking(diagnosis))]
    if diagnosis and (chart := _chart(diagnosis)):
        blocks += [f"#### {_CHART_TITLE}", fenced("\n".join(chart))]
    return "\n\n".join(blocks) + "\n"


def status_line(report: ProbeReport) -> str | None:
    """Return the PASSED or FAILED line, or None if the draft works and no minimum was set."""
    agreement = first_step_agreement(report.steps, report.accept_length)
    if not report.ok and agreement < MIN_AGREEMENT:
        needed = f"at least {MIN_AGREEMENT:.0%} is required"
        return f"FAILED: the draft predicts almost nothing (top-1 agreement is {agreement:.1%}, and {needed})"
    if report.min_accept_length is None:
        return None
    if report.ok:
        return f"PASSED: the accept length reaches the minimum of {report.min_accept_length:g}"
    return f"FAILED: the accept length is below the minimum of {report.min_accept_length:g}"


def _accept_length(report: ProbeReport) -> str:
    return f"Accept length {with_interval(report.accept_length, report.accept_length_interval, '.2f')}"


def _accept_length_meaning(report: ProbeReport) -> str:
    steps = report.server.draft_steps if report.server else len(report.steps)
    maximum = f", and at most {steps + 1}" if steps else ""
    return f"Each forward pass of the target yields this many tokens: 1 without a draft{maximum}."


def payoff_advice(report: ProbeReport) -> tuple[str, str] | None:
    """Return a sentence on whether the accept length is enough, and the command that estimates the speed-up.

    Return None for a draft that `estimate` declines.
    """
    if not algorithm_named(report.algorithm).has_speedup_measurements:
        return None
    advice = "To estimate the speed-up on your GPUs, run:"
    if report.accept_length < _LOW_ACCEPT_LENGTH:
        advice = f"An accept length below {_LOW_ACCEPT_LENGTH} may be too low to speed up a large target. {advice}"
    server = report.server
    words = ["eagle3-spec", "estimate", "DRAFT" if server else report.source]
    words += ["--target", "TARGET" if server else report.target]  # a server may use any name for its model
    words += ["--gpu", "GPU", "--engine", report.engine.split()[0].lower() if report.engine else "ENGINE"]
    words += flag("--draft-tokens", server.draft_steps if server else len(report.steps))
    if server and server.tree_tokens:
        words += ["--topk", str(server.topk), "--tree-tokens", str(server.tree_tokens)]
    if (report.mean_prompt_tokens or 0) > PROMPT_TOKENS:
        words += ["--prompt-tokens", str(report.mean_prompt_tokens)]
    return advice, shell_join([*words, "--accept-length", f"{report.accept_length:.2f}"])


def _notes(report: ProbeReport) -> Iterator[tuple[str, str]]:
    """Yield (text, command) for each note, with the most important note first. Most notes have no command."""
    notes = list(report.notes)
    # A diagnosis stores the `fix` command separately. Show it under the last note, which names the cause.
    if report.diagnosis and report.diagnosis.mends:
        notes[-1:] = [" ".join([*notes[-1:], COMMAND_INTRO, report.diagnosis.mends[0]])]
    for note in reversed(notes):
        text, intro, command = note.partition(COMMAND_INTRO)
        yield text + intro, command.strip()


def _subject(report: ProbeReport) -> str:
    if report.server:
        return f"Measured {report.target}, served by {report.engine} at {report.source}"
    settings = f"as {report.engine} loads it" if report.engine else "with the settings in config.json"
    return f"Measured {report.source} on {report.target}, {settings}"


def _conditions(report: ProbeReport) -> list[str]:
    """Return the sentences that say what was measured."""
    sequences = count(report.sequences, "sequence")
    if report.rounds is None or report.accepted is None:  # stored reports may lack these counts
        total = f"The accept length is the mean over {count(report.accept_rows, 'position')}"
    else:
        total = f"The target accepted {count(report.accepted, 'draft token')} in {count(report.rounds, 'round')}"
    if server := report.server:
        origin = "the server's replies" if server.counted_from == "replies" else "the server's /metrics"
        sentences = [
            f"{total} on {sequences}, at temperature {server.temperature:g}.",
            f"These counts are from {origin}.",
        ]
    else:
        sentences = [
            f"{total} on {sequences} ({report.device}, {report.dtype}).",
            f"The draft reads the target after layers {listing(report.taps, len(report.taps))} (its taps).",
        ]
    if report.coverage is not None:
        sentences.append(f"The draft's vocabulary covers {report.coverage:.0%} of the answer tokens.")
    if len(report.contexts) == 1 and not server:
        sentences.append(f"No context was longer than {report.contexts[0].max_tokens:,} tokens.")
    return [*sentences, "Ranges in brackets are 95% confidence intervals."]


def _tables(report: ProbeReport) -> list[Rows]:
    """Return the results by draft step, by category and by context length. A table is left out if it has no rows."""
    steps = _server_steps(report) if report.server else _steps(report)
    contexts = _contexts(report) if len(report.contexts) > 1 else []  # one range would only repeat the total
    return [rows for rows in (steps, _categories(report), contexts) if len(rows) > 1]


def _categories(report: ProbeReport) -> Rows:
    rows = [["category", "sequences", "accept length", "coverage"]]
    for name, group in report.groups.items():
        accept_length = with_interval(group.accept_length, group.accept_length_interval, ".2f")
        rows.append([clip(name, 60), f"{group.sequences:,}", accept_length, with_interval(group.coverage, None, ".1%")])
    return [row[:-1] for row in rows] if report.server else rows


def _contexts(report: ProbeReport) -> Rows:
    rows = [["context length", "rounds", "accept length"]]
    for context in report.contexts:
        accept_length = with_interval(context.accept_length, context.accept_length_interval, ".2f")
        rows.append([f"{context.min_tokens:,} to {context.max_tokens:,}", f"{context.rounds:,}", accept_length])
    return rows


def _server_steps(report: ProbeReport) -> Rows:
    rows = [["draft step", "rounds that reached it", "accepted"]]
    for number, step in enumerate(report.steps, 1):
        rows.append([str(number), f"{step.rows:,}", with_interval(step.top1, step.top1_interval, ".1%")])
    return rows


def _steps(report: ProbeReport) -> Rows:
    rows = [["draft step", "tokens scored", "top-1 agreement", "overlap", "accept length"]]
    for number, step in enumerate(report.steps, 1):
        top1 = with_interval(step.top1, step.top1_interval, ".1%")
        overlap = with_interval(step.overlap, step.overlap_interval, ".3f")
        rows.append([str(number), f"{step.rows:,}", top1, overlap, with_interval(step.accept_length, None, ".2f")])
    return rows


def _diagnosis_title(diagnosis: Diagnosis) -> str:
    return f"Diagnosis: {'conclusive' if diagnosis.conclusive else 'not conclusive'}"


def _conclusion(diagnosis: Diagnosis) -> list[str]:
    values = [f"taps {show(diagnosis.taps)}", f"rope_theta {diagnosis.rope_theta:.0f}"]
    values += [f"{flag} true" for flag in REPORTED_FLAGS if getattr(diagnosis, flag)]
    if diagnosis.own_embedding is not None:
        values.append(f"the {'draft' if diagnosis.own_embedding else 'target'}'s embedding table")
    settings = listing(values, len(values))
    if diagnosis.mends or diagnosis.gain_interval:
        sentences = [f"The weights fit best with {settings}.", *_expected_gain(diagnosis)]
    else:
        sentences = [f"No change is recommended. The current settings are {settings}."]
    searched = count(diagnosis.searched_sequences, "sequence")
    sample = f"The search used {searched}, and {diagnosis.held_out_sequences} more were held out to confirm its result."
    return [*sentences, *diagnosis.doubts, sample]


def _expected_gain(diagnosis: Diagnosis) -> Iterator[str]:
    old = diagnosis.present_accept_length
    new = diagnosis.accept_length
    if not (old and new):
        return
    gain = with_interval(new - old, diagnosis.gain_interval, "+.2f")
    yield f"With these settings, the accept length goes from {old:.2f} to {new:.2f}, a change of {gain}."
    if not diagnosis.mends:
        yield (
            f"A `fix` command is suggested only if the gain is statistically significant and over {MIN_GAIN:.0%}, and "
            "`fix` can make the change."
        )


def _ranking(diagnosis: Diagnosis) -> Rows:
    rows = [["change in fit", "settings"]]
    for comparison in diagnosis.ranking:
        step = f", measured at step {comparison.step}" if comparison.step > 1 else ""
        rows.append([with_interval(comparison.gain, comparison.interval, "+.3f"), comparison.reading + step])
    return rows


def _chart(diagnosis: Diagnosis) -> list[str]:
    """Return a bar chart with a column for each tap. The bars start near the lowest fit, so small differences show."""
    fits = [fit for column in diagnosis.by_layer for fit in column.values()]
    if not fits:
        return []
    lowest = min(fits)
    span = max(fits) - lowest or 1
    bars = {fit: bar(0.05 + 0.95 * (fit - lowest) / span, _CHART_WIDTH) for fit in fits}
    best_layers = diagnosis.tap_ranges or [[tap] for tap in diagnosis.taps]
    columns = [
        [f"{'>' if layer in best else ' '}{layer:>2} {fit:.3f} {bars[fit]}" for layer, fit in column.items()]
        for best, column in zip(best_layers, diagnosis.by_layer, strict=True)
    ]
    return aligned([list(row) for row in zip_longest(*columns, fillvalue="")])


def with_interval(value: float | None, interval: Interval | None, spec: str) -> str:
    """Format a value with the format `spec`, followed by its confidence interval if it has one."""
    if value is None:
        return "–"
    return f"{value:{spec}}" + (f" ({interval[0]:{spec}} to {interval[1]:{spec}})" if interval else "")
