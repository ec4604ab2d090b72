"""Escaped text, tables and code blocks in Markdown."""

import html
import re
from collections.abc import Iterable, Sequence

from eagle3_spec.wording import printable

# An underscore inside a word is not markup. It is left alone, because tensor names have many.
_SPECIAL = re.compile(r"[\\`*\[\]|#!]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = re.compile(r"[~$@{]")  # these are written as HTML entities instead of with a backslash
_AUTOLINK = re.compile(r"(?i)(:|www)(?=//|\.)")


def escape(text: str) -> str:
    """Escape text so that none of it is rendered as markup, HTML, a link or a mention."""
    text = _SPECIAL.sub(r"\\\g<0>", html.escape(printable(text), quote=False))
    text = _ENTITIES.sub(lambda match: f"&#{ord(match[0])};", text)
    # &#8288; is an invisible word joiner. It keeps a URL from becoming a link, and an @name from becoming a mention.
    return _AUTOLINK.sub(r"\1&#8288;", text).replace("&#64;", "&#64;&#8288;")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table. The cells must already be escaped."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
