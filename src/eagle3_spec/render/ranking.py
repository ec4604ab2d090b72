"""The output of `probe` for several drafts: a table with the best draft first."""

from collections.abc import Callable, Iterator

from eagle3_spec.render.blocks import Block, Command, Heading, Rows, Table, blocks_markdown, blocks_text
from eagle3_spec.render.markdown import public_name, shorten_paths
from eagle3_spec.render.probe import payoff_advice, status_line, with_interval
from eagle3_spec.render.summary import public_names
from eagle3_spec.render.terminal import Terminal
from eagle3_spec.report.probe import ProbeReport, Ranking
from eagle3_spec.wording import clip, count, listing

_MAX_COLUMNS = 8


def ranking_text(ranking: Ranking, terminal: Terminal) -> str:
    blocks = list(_blocks(ranking, str))
    if ranking.reports and (payoff := payoff_advice(ranking.reports[0])):
        advice, command = payoff
        blocks += [advice, Command(command)]
    return blocks_text(blocks, terminal)


def ranking_markdown(ranking: Ranking) -> str:
    """Return Markdown in which local paths are cut to their last parts."""
    paths = [*_sources(ranking), *(report.target for report in ranking.reports)]
    reports = [report.model_copy(update={"target": public_name(report.target)}) for report in ranking.reports]
    public = ranking.model_copy(update={"reports": reports})
    return blocks_markdown(_blocks(public, lambda text: shorten_paths(text, paths)))


def _sources(ranking: Ranking) -> list[str]:
    return [*(report.source for report in ranking.reports), *(draft.source for draft in ranking.unmeasured)]


def _blocks(ranking: Ranking, shorten: Callable[[str], str]) -> Iterator[Block]:
    sources = _sources(ranking)
    names = dict(zip(sources, public_names(sources), strict=True))
    reports = ranking.reports
    if reports:
        best = reports[0]
        settings = f"as {best.engine} loads them" if best.engine else "with the settings in config.json"
        yield Heading(f"Best: {names[best.source]}, with an accept length of {best.accept_length:.2f}")
        yield (
            f"Measured {count(len(reports), 'draft')} on {best.target}, {settings}, on the same "
            f"{count(best.sequences, 'sequence')}. Ranges in brackets are 95% confidence intervals."
        )
        yield Table(_rows(reports, names))
        if close := [names[report.source] for report in reports[1:] if _may_equal_best(report)]:
            yield f"The gap to the best draft is not statistically significant for {listing(close)}. Use more prompts."
        yield from map(Table, _breakdowns(reports, names))
        yield from map(shorten, _notes(reports, names))
    for draft in ranking.unmeasured:
        yield Heading(f"{'FAILED' if draft.broken else 'NOT MEASURED'}: {names[draft.source]}", "red")
        yield shorten(" ".join(draft.reason.split()))
    if failed := [report for report in reports if not report.ok]:
        for report in failed:
            yield Heading(str(status_line(report)).replace("FAILED", f"FAILED {names[report.source]}", 1), "red")
        yield "To find the cause, probe that draft alone."
    elif ranking.ok and (minimum := reports[0].min_accept_length):
        yield Heading(f"PASSED: every accept length reaches the minimum of {minimum:g}", "green")


def _may_equal_best(report: ProbeReport) -> bool:
    interval = report.standing.difference_interval if report.standing else None
    return interval is None or interval[0] < 0 <= interval[1]


def _rows(reports: list[ProbeReport], names: dict[str, str]) -> Rows:
    rows = [["rank", "draft", "accept length", "difference from the best", "top-1 agreement", "coverage"]]
    for rank, report in enumerate(reports, 1):
        standing = report.standing if rank > 1 else None
        difference = with_interval(standing.difference, standing.difference_interval, "+.2f") if standing else ""
        accept_length = with_interval(report.accept_length, report.accept_length_interval, ".2f")
        shares = [with_interval(share, None, ".1%") for share in (report.steps[0].top1, report.coverage)]
        rows.append([str(rank), names[report.source], accept_length, difference, *shares])
    return rows


def _breakdowns(reports: list[ProbeReport], names: dict[str, str]) -> Iterator[Rows]:
    """Yield tables of the accept length by category and by context length, with one row for each draft."""
    by_category = [{name: group.accept_length for name, group in report.groups.items()} for report in reports]
    by_context: list[dict[str, float | None]]
    by_context = [
        {f"{part.min_tokens:,}–{part.max_tokens:,}": part.accept_length for part in report.contexts}
        for report in reports
    ]
    for title, values in (("accept length by category", by_category), ("accept length by context length", by_context)):
        columns = list(values[0])
        for start in range(0, len(columns) if len(columns) > 1 else 0, _MAX_COLUMNS):
            shown = columns[start : start + _MAX_COLUMNS]
            rows = [[title, *(clip(column, 20) for column in shown)]]
            for report, cells in zip(reports, values, strict=True):
                rows.append([names[report.source], *(with_interval(cells.get(name), None, ".2f") for name in shown)])
            yield rows


def _notes(reports: list[ProbeReport], names: dict[str, str]) -> Iterator[str]:
    """Yield each note once. Name its drafts unless it applies to all of them."""
    for note in dict.fromkeys(note for report in reports for note in report.notes):
        drafts = [names[report.source] for report in reports if note in report.notes]
        yield note if len(drafts) == len(reports) else f"{listing(drafts)}: {note}"
