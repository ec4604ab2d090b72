"""Render the comparison of two drafts as text or Markdown."""

import math

from eagle3_spec.render import summary
from eagle3_spec.render.markdown import findings_table
from eagle3_spec.render.markup import escape, table
from eagle3_spec.render.terminal import Terminal, bar
from eagle3_spec.render.text import finding_lines
from eagle3_spec.report.diff import Comparison, SettingChange, TensorChange, VocabularyChange
from eagle3_spec.wording import count, listing, show

_MAX_BAR_WIDTH = 24
_MAX_LABEL_WIDTH = 48
_PERCENT_WIDTH = 8


def diff_text(comparison: Comparison, terminal: Terminal) -> str:
    lines = [terminal.paint(f"A  {comparison.a}", "bold"), terminal.paint(f"B  {comparison.b}", "bold")]
    longest_label = max(map(len, [*comparison.tensors, "max_position_embeddings"]))
    column = min(longest_label, _MAX_LABEL_WIDTH) + 4
    bar_width = min((terminal.width or 200) - column - _PERCENT_WIDTH - 3, _MAX_BAR_WIDTH)
    for title, rows in _sections(comparison, bar_width).items():
        lines += ["", terminal.paint(title, "blue")]
        lines += [terminal.row(f"{label} ", text, column) for label, text in rows.items()]
    for finding in comparison.findings:
        lines += ["", *finding_lines(finding, terminal)]
    status, details = _outcome(comparison)
    return "\n".join([*lines, "", terminal.led_by(status, details, "bold")]) + "\n"


def diff_markdown(comparison: Comparison) -> str:
    """Return the comparison as Markdown, without local paths."""
    status, details = _outcome(comparison)
    a, b = summary.public_names([comparison.a, comparison.b])
    blocks = [f"### {escape(a)} (A) → {escape(b)} (B)", f"**{status}** {escape(details)}"]
    if comparison.findings:
        blocks.append(findings_table(comparison.findings))
    for title, rows in _sections(comparison, _MAX_BAR_WIDTH // 2).items():
        blocks.append(table((title, "Change"), ([escape(label), escape(text.strip())] for label, text in rows.items())))
    return "\n\n".join(blocks) + "\n"


def _outcome(comparison: Comparison) -> tuple[str, str]:
    """Return the two parts of the summary line: SAME or DIFFERENT, and the rest."""
    if comparison.same:
        status = "SAME"
        scope = "settings and weights" if comparison.tensors else "settings"
    else:
        status = "DIFFERENT"
        differing = [count(len(comparison.config), "setting")] if comparison.config else []
        if changed_tensors := sum(change.status != "same" for change in comparison.tensors.values()):
            differing.append(f"{changed_tensors:,} of {count(len(comparison.tensors), 'tensor')}")
        scope = f"in {listing(differing)}"
    findings = summary.finding_counts(comparison.findings, comparison.fail_on)
    not_compared = "".join(f". {sentence.removesuffix('.')}" for sentence in comparison.not_compared)
    return status, f"{scope}: {findings}{not_compared}"


def _sections(comparison: Comparison, bar_width: int) -> dict[str, dict[str, str]]:
    """Return the rows of each section by its title. A row is a label and its text."""
    sections = {
        "Settings": {change.setting: _setting_text(change) for change in comparison.config} or {"all": "same"},
        "Tensors": _tensor_rows(comparison.tensors, bar_width),
        "Vocabulary": _vocabulary_rows(comparison.vocabulary) if comparison.vocabulary else {},
    }
    return {title: rows for title, rows in sections.items() if rows}


def _setting_text(change: SettingChange) -> str:
    absent = "the default" if change.setting == "taps" else "none"
    return " → ".join(absent if value is None else show(value) for value in (change.a, change.b))


def _tensor_rows(changes: dict[str, TensorChange], bar_width: int) -> dict[str, str]:
    if all(change.status == "same" for change in changes.values()):
        return {f"all {len(changes)}": "same"} if changes else {}
    largest_change = max(change.relative_change or 0 for change in changes.values())
    rows = {name: _tensor_text(change, largest_change, bar_width) for name, change in changes.items()}
    was_trained = any(change.relative_change and change.dtype_a == change.dtype_b for change in changes.values())
    if was_trained:  # then an unchanged weight was frozen. Skip d2t and t2d, the only names without a ".".
        rows |= {name: "frozen" for name, text in rows.items() if text == "same" and "." in name}
    return rows


def _tensor_text(change: TensorChange, largest_change: float, bar_width: int) -> str:
    if change.status == "shape":
        return f"{change.shape_a} → {change.shape_b}"
    if change.status in ("only_a", "only_b"):
        return f"only in {change.status[-1].upper()}"
    dtypes = f" ({change.dtype_a} → {change.dtype_b})" if change.dtype_a != change.dtype_b else ""
    if not change.relative_change:
        return f"{change.status}{dtypes}"
    drawn_bar = bar(change.relative_change / largest_change, bar_width) or "▏"
    return f"{_percent(change.relative_change):>{_PERCENT_WIDTH}} {drawn_bar}{dtypes}"


def _vocabulary_rows(change: VocabularyChange) -> dict[str, str]:
    if not change.has_changed:
        return {"tokens": f"the same {change.kept:,}, in the same order"}
    kept = f"{change.kept:,} kept ({change.moved:,} moved to another row)"
    rows = {"tokens": f"{kept}, {change.added:,} added, {change.removed:,} removed"}
    if change.head_change is not None:
        rows["lm_head"] = f"the kept tokens' rows changed by {_percent(change.head_change)} (measured on a sample)"
    return rows


def _percent(fraction: float) -> str:
    """Format a fraction as a percentage, with enough decimals that a small change does not look like zero."""
    if 0 < fraction < 1e-6:
        return "<0.0001%"
    decimals = max(-math.floor(math.log10(fraction)) - 1, 0) if fraction else 0
    return f"{fraction:.{decimals}%}"
