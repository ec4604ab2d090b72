"""Run the console examples in the README and the docs, and replace their output with what they print now."""

import contextlib
import re
import tempfile
import textwrap
from pathlib import Path

from testkit import ROOT
from testkit.doc_examples import PAGES, blocks, commands_in, prepare, shell

WIDTH = 100
# The part of a line that its continuation lines are indented under: a label, a bullet, a status, or plain indentation.
LABEL = re.compile(r"  help: |  - |(PASSED|FAILED):? |  \S+( \S+)?  +| *")


def wrapped(line: str) -> str:
    indent = " " * len(LABEL.match(line)[0])
    return textwrap.fill(line, WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)


def update(page: str) -> None:
    text = (ROOT / page).read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        prepare(page, Path(folder))
        for _, block in blocks(page, "console"):
            for command, shown in commands_in(block):
                output = "".join(wrapped(line) + "\n" for line in shell(command).splitlines())
                text = text.replace(f"$ {command}\n{shown}", f"$ {command}\n{output}")
    (ROOT / page).write_text(text, "utf-8")


if __name__ == "__main__":
    for page in PAGES:
        update(page)
