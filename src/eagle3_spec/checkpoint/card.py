"""Read a draft's model card: the base models in its front matter, and its blocks of code."""

import re
from dataclasses import dataclass, field
from typing import Any

from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import Location

CARD = "README.md"
MAX_CARD_BYTES = 1_000_000
_FRONT_MATTER = re.compile(r"\s*?^---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_BASE_MODEL_KEY = re.compile(r"^base_model[ \t]*:", re.MULTILINE)


@dataclass(frozen=True)
class CodeBlock:
    line: int
    lines_before_code: int
    language: str
    code: str


@dataclass(frozen=True)
class Card:
    file: str
    base_models: list[str] = field(default_factory=list)
    base_model_line: int | None = None
    code_blocks: list[CodeBlock] = field(default_factory=list)
    problem: str | None = None
    """Why the card or its front matter cannot be read. The text completes the sentence "README.md ..."."""


def read_card(location: Location) -> Card | None:
    """Return the draft's card, or None. A single file has none, because README.md may describe other files."""
    if location.is_one_file or location.is_training_state:
        return None
    source = location.source
    name = min((name for name in source.names if name.lower() == CARD.lower()), default=None)
    if name is None:
        return None
    try:
        if source.size(name) > MAX_CARD_BYTES:
            return Card(name, problem=f"is larger than {MAX_CARD_BYTES:,} bytes")
        text = re.sub("\r\n?", "\n", source.read(name, 0, source.size(name)).decode("utf-8-sig"))
    except FileFault:
        return Card(name, problem="cannot be opened")
    except UnicodeError:
        return Card(name, problem="is not UTF-8 text")
    front_matter = _FRONT_MATTER.match(text)
    if front_matter is None:
        return Card(name, code_blocks=_code_blocks(text))
    base_models, problem = _base_models("\n" * text.count("\n", 0, front_matter.start(1)) + front_matter[1])
    key = _BASE_MODEL_KEY.search(text, 0, front_matter.end())
    line = text.count("\n", 0, key.start()) + 1 if key else None
    body = "\n" * front_matter[0].count("\n") + text[front_matter.end() :]  # the blank lines keep the line numbers
    return Card(name, base_models, line, _code_blocks(body), problem)


def _base_models(front_matter: str) -> tuple[list[str], str | None]:
    """Return the values of base_model, and any reason why they cannot be read."""
    import yaml  # PyYAML is slow to import

    try:
        # Composing builds only the syntax tree, so aliases are not expanded and no tag creates an object.
        root: Any = yaml.compose(front_matter, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        return [], "has front matter that is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")
    if not isinstance(root, yaml.MappingNode):
        return [], None
    nodes = [value for key, value in root.value if key.value == "base_model"][-1:]
    items = [item for node in nodes for item in (node.value if isinstance(node, yaml.SequenceNode) else [node])]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        return [], "has a base_model that is neither a model's name nor a list of names"
    return [item.value.strip() for item in items if item.value.strip() and not item.tag.endswith(":null")], None


def _code_blocks(text: str) -> list[CodeBlock]:
    from markdown_it import MarkdownIt  # markdown-it-py is slow to import

    blocks = []
    for token in MarkdownIt("commonmark").disable("inline").parse(text):
        if token.type in ("fence", "code_block") and token.map:
            language = next(iter(token.info.lower().split()), "")
            lines_before_code = token.map[0] + (token.type == "fence")
            blocks.append(CodeBlock(token.map[0] + 1, lines_before_code, language, token.content))
    return blocks
