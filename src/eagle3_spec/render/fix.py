"""The result of `fix`, as text or Markdown."""

from eagle3_spec.render.markdown import render_markdown, shorten_paths
from eagle3_spec.render.markup import escape
from eagle3_spec.render.summary import draft_names
from eagle3_spec.render.terminal import Terminal
from eagle3_spec.render.text import render_text
from eagle3_spec.report.fix import FixResult


def _title(result: FixResult, name: str) -> str:
    return f"{'Wrote' if result.written else 'Would write'} {name}:"


def _changes(result: FixResult) -> list[str]:
    return result.changes or ["nothing needed changing"]


def fix_text(result: FixResult, terminal: Terminal) -> str:
    title = terminal.paint(_title(result, result.report.source), "bold")
    items = (terminal.row("-", change, 4) for change in _changes(result))
    return "\n".join([title, *items, "", render_text([result.report], terminal)])


def fix_markdown(result: FixResult) -> str:
    title = escape(_title(result, draft_names([result.report])[0]))
    items = (f"- {escape(shorten_paths(change))}" for change in _changes(result))
    return "\n".join([title, "", *items, "", render_markdown([result.report])])
