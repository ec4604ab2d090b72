"""Choose the files that a release needs beside its config and weights. Everything else may be private."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.jsondoc import MAX_CONFIG_BYTES, read_json
from eagle3_spec.io.sources.base import Source
from eagle3_spec.spec.paths import walk

_CARD = re.compile(r"readme([-_.][a-z]{2}([-_][a-z]{2})?)?(\.md)?", re.IGNORECASE)
_LICENCE = re.compile(
    r"(licen[cs]e|copying|notice|use_policy|third_party_notices)([-_](mit|apache|model|code)|[-_.][0-9.]+)*(\.md|\.txt)?",
    re.IGNORECASE,
)
_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|tiktoken|spiece|sentencepiece\.bpe)\.model|[^/.]+\.tiktoken"
    r"|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)
_SIDE_FILES = ("hf_quant_config.json", "generation_config.json", ".gitattributes")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
# The destination of a Markdown link, of a link definition, of an HTML attribute, or of the card's thumbnail.
_LINK = re.compile(
    r"""(?:\]\(|\]:|\b(?:src|href|srcset)=|\bthumbnail:)\s*(?:<([^>\n]+)>|"([^"\n]+)"|'([^'\n]+)'|([^\s)>]+))"""
)
_FROM_IMPORT = re.compile(r"^[ \t]*from[ \t]+(\.*)([\w.]*)[ \t]+import[ \t]+(\([^()]*\)|.*)", re.MULTILINE)
_IMPORT = re.compile(r"^[ \t]*import[ \t]+(.*)", re.MULTILINE)


def release_files(source: Source, files: list[str], config: dict[str, Any]) -> set[str]:
    """Of these files, return the model card, the licence, the tokenizer, and the code and images that they name."""
    cards = [name for name in files if _CARD.fullmatch(name)]
    plain = (name for name in files if name in _SIDE_FILES or _LICENCE.fullmatch(name) or _TOKENIZER.fullmatch(name))
    images = (image for card in cards for image in _images(_text(source, card)))
    configs = [config]
    if _TOKENIZER_CONFIG in files:
        with suppress(FileFault):  # if it cannot be parsed, still copy it, but skip its auto_map
            configs.append(read_json(source, _TOKENIZER_CONFIG).data)
    return {*cards, *plain, *images, *_code(source, files, configs)} & {*files}


def left_out_entries(files: list[str], kept: set[str]) -> list[str]:
    """List the files that are not kept. If a whole folder is left out, list the folder instead."""
    needed_folders = {name.partition("/")[0] for name in kept}
    parts = ((name, *name.partition("/")) for name in files if name not in kept)
    return sorted({name if top in needed_folders else top + slash for name, top, slash, _ in parts})


def _text(source: Source, name: str) -> str:
    return source.read(name, 0, min(source.size(name), MAX_CONFIG_BYTES)).decode(errors="replace")


def _images(card: str) -> Iterator[str]:
    for link in _LINK.finditer(card):
        path = posixpath.normpath(unquote(re.split("[?#]", link[link.lastindex or 0])[0])).lstrip("/")
        if path.lower().endswith(_IMAGE_SUFFIXES):
            yield path


def _code(source: Source, files: list[str], configs: list[dict[str, Any]]) -> set[str]:
    """The modules that an auto_map names, and those of the checkpoint's own modules that they import."""
    classes = (value for config in configs for _, value in walk(config.get("auto_map")) if isinstance(value, str))
    waiting, found = [f"{name.rpartition('.')[0]}.py" for name in classes], set()
    while waiting:
        if (name := waiting.pop()) in files and name not in found:
            found.add(name)
            waiting += _imported_files(name, _text(source, name))
    return found


def _imported_files(name: str, code: str) -> Iterator[str]:
    """Yield each file that an import in this module may stand for: a module, or the __init__.py of a package."""
    modules = [item.split()[0].split(".") for line in _IMPORT.findall(code) for item in line.split(",") if item.split()]
    for dots, module, items in _FROM_IMPORT.findall(code):
        package = name.split("/")[: -len(dots)] if dots else []
        modules += [[*package, *filter(None, module.split(".")), item] for item in re.findall(r"[\w*]+", items)]
    for parts in modules:
        for path in ("/".join(parts[:length]) for length in range(1, len(parts) + 1)):
            yield from (f"{path}.py", f"{path}/__init__.py")
