"""Wrap, colour and escape lines of text for a terminal or a log."""

import textwrap
from dataclasses import dataclass

from eagle3_spec.wording import printable

_CODES = {"bold": "1", "dim": "2", "red": "1;31", "green": "1;32", "yellow": "1;33", "blue": "1;34"}
_EIGHTHS = " ▏▎▍▌▋▊▉"


def bar(share: float, width: int) -> str:
    """Draw a bar that fills this share of `width` characters."""
    full, eighths = divmod(round(share * width * 8), 8)
    return ("█" * full + _EIGHTHS[eighths]).rstrip()


def safe_line(line: str) -> str:
    """Escape whatever a terminal or a CI runner would interpret as a command."""
    line = printable(line).replace("##[", "##\\[").replace("##vso[", "##vso\\[")
    return line.replace("::", "\\::", 1) if line.lstrip().startswith("::") else line


@dataclass(frozen=True)
class Terminal:
    width: int | None = None
    """None for a pipe or a file. Lines are not wrapped there, so that they can be searched."""
    colour: bool = False

    def paint(self, text: str, style: str) -> str:
        return f"\x1b[{_CODES[style]}m{safe_line(text)}\x1b[0m" if self.colour else safe_line(text)

    def paragraph(self, text: str, indent: int = 0) -> str:
        return " " * indent + self._wrapped(text, indent)

    def led_by(self, word: str, text: str, style: str) -> str:
        """Return a coloured word, such as a status, followed by wrapped text."""
        return f"{self.paint(word, style)} {self._wrapped(text, len(word) + 1)}"

    def row(self, label: str, text: str, column: int, style: str = "dim") -> str:
        """Return an indented label, followed by text whose lines all start at the given column."""
        return "  " + self.paint(label.ljust(column - 2), style) + self._wrapped(text, column)

    def _wrapped(self, text: str, indent: int) -> str:
        text = printable(text)
        if self.width is None:
            return safe_line(text)
        lines = textwrap.wrap(text, max(self.width - indent, 20), break_long_words=False, break_on_hyphens=False)
        return ("\n" + " " * indent).join(map(safe_line, lines))
