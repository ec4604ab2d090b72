"""The comparison of two drafts, as text or Markdown."""

import math

from eagle3_spec.render import summary
from eagle3_spec.render.markdown import findings_table
from eagle3_spec.render.markup import escape, table
from eagle3_spec.render.terminal import Terminal, bar
from eagle3_spec.render.text import finding_lines
from eagle3_spec.report.diff import Comparison, SettingChange, TensorChange, VocabularyChange
from eagle3_spec.wording import count, listing, show

_BAR_WIDTH = 24


def _percent(share: float) -> str:
    """With two significant digits at least, so that a small change does not read as none."""
    if 0 < share < 1e-6:
        return "<0.0001%"
    return f"{share:.{max(-math.floor(math.log10(share)) - 1, 0) if share else 0}%}"


def _setting(change: SettingChange) -> str:
    absent = "the default" if change.setting == "taps" else "none"
    return " → ".join(absent if value is None else show(value) for value in (change.a, change.b))


def _tensor(change: TensorChange, largest: float, width: int) -> str:
    if change.status == "shape":
        return f"{change.shape_a} → {change.shape_b}"
    if change.status in ("only_a", "only_b"):
        return f"only in {change.status[-1].upper()}"
    types = f" ({change.dtype_a} → {change.dtype_b})" if change.dtype_a != change.dtype_b else ""
    if not change.relative_change:
        return f"{change.status}{types}"
    return f"{_percent(change.relative_change):>8} {bar(change.relative_change / largest, width) or '▏'}{types}"


def _tensors(comparison: Comparison, width: int) -> dict[str, str]:
    """If other tensors were trained, one that is the same has stayed frozen."""
    changes = comparison.tensors
    if all(item.status == "same" for item in changes.values()):
        return {f"all {len(changes)}": "same"} if changes else {}
    largest = max(item.relative_change or 0 for item in changes.values())
    is_trained = any(item.relative_change and item.dtype_a == item.dtype_b for item in changes.values())
    cells = {name: _tensor(item, largest, width) for name, item in changes.items()}
    return {name: "frozen" if is_trained and text == "same" and "." in name else text for name, text in cells.items()}


def _vocabulary(change: VocabularyChange) -> dict[str, str]:
    if not (change.moved or change.added or change.removed):
        return {"tokens": f"the same {change.kept:,}, in the same order"}
    kept = f"{change.kept:,} kept ({change.moved:,} in another row)"
    cells = {"tokens": f"{kept}, {change.added:,} added, {change.removed:,} removed"}
    if change.head_change is not None:
        cells["head"] = f"a kept token's own row has changed by {_percent(change.head_change)}, in a sample"
    return cells


def _sections(comparison: Comparison, width: int) -> dict[str, dict[str, str]]:
    sections = {
        "Settings": {item.setting: _setting(item) for item in comparison.config} or {"all": "same in meaning"},
        "Tensors": _tensors(comparison, width),
        "Vocabulary": _vocabulary(comparison.vocabulary) if comparison.vocabulary else {},
    }
    return {title: rows for title, rows in sections.items() if rows}


def _outcome(comparison: Comparison) -> tuple[str, str]:
    differing = sum(item.status != "same" for item in comparison.tensors.values())
    parts = [count(len(comparison.config), "setting")] if comparison.config else []
    parts += [f"{differing:,} of {count(len(comparison.tensors), 'tensor')}"] if differing else []
    same = "in meaning" if comparison.tensors else "in their settings"
    what = same if comparison.same else f"in {listing(parts)}"
    gaps = "".join(f". {gap.removesuffix('.')}" for gap in comparison.not_compared)
    findings = summary.severities(comparison.findings, comparison.fail_on)
    return "SAME" if comparison.same else "DIFFERENT", f"{what}: {findings}{gaps}"


def diff_text(comparison: Comparison, terminal: Terminal) -> str:
    lines = [terminal.paint(f"A  {comparison.a}", "bold"), terminal.paint(f"B  {comparison.b}", "bold")]
    column = min(max(map(len, [*comparison.tensors, "max_position_embeddings"])), 48) + 4
    for title, rows in _sections(comparison, min((terminal.width or 200) - column - 11, _BAR_WIDTH)).items():
        lines += ["", terminal.paint(title, "blue")]
        lines += [terminal.row(f"{label} ", text, column) for label, text in rows.items()]
    for finding in comparison.findings:
        lines += ["", *finding_lines(finding, terminal)]
    word, rest = _outcome(comparison)
    return "\n".join([*lines, "", terminal.led_by(word, rest, "bold")]) + "\n"


def diff_markdown(comparison: Comparison) -> str:
    word, rest = _outcome(comparison)
    a, b = summary.public_names([comparison.a, comparison.b])
    blocks = [f"### {escape(a)} (A) → {escape(b)} (B)", f"**{word}** {escape(rest)}"]
    blocks += [findings_table(comparison.findings)] if comparison.findings else []
    for title, rows in _sections(comparison, _BAR_WIDTH // 2).items():
        blocks.append(table((title, "Change"), ([escape(label), escape(text.strip())] for label, text in rows.items())))
    return "\n\n".join(blocks) + "\n"
