"""Decide which files the fixed copy has, and provide their contents without writing them.

Apart from the config and the weights, only the files that a published draft needs are copied. Others may be private.
"""

import json
import math
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from eagle3_spec.commands.fix.rewrite import OutputTensor, Rewrite
from eagle3_spec.io.arrays import tensor_bytes, tensor_chunks
from eagle3_spec.io.containers import SAFETENSORS
from eagle3_spec.io.containers.safetensors import aligned_order, header_bytes
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.jsondoc import MAX_CONFIG_BYTES, read_json
from eagle3_spec.io.locate import CONFIG, WEIGHTS
from eagle3_spec.io.sources.base import CHUNK_BYTES, Source
from eagle3_spec.spec.paths import walk
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.wording import listing

Part = bytes | OutputTensor
"""A part of a planned file: either new bytes, or a tensor whose bytes are read from the original draft."""

_MAX_LISTED_FILES = 100
_MODEL_CARD = re.compile(r"readme([-_.][a-z]{2}([-_][a-z]{2})?)?(\.md)?", re.IGNORECASE)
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
# The destination of a Markdown link, a link definition, an HTML attribute, or the model card's thumbnail.
_LINK = re.compile(
    r"""(?:\]\(|\]:|\b(?:src|href|srcset)=|\bthumbnail:)\s*(?:<([^>\n]+)>|"([^"\n]+)"|'([^'\n]+)'|([^\s)>]+))"""
)
_FROM_IMPORT = re.compile(r"^[ \t]*from[ \t]+(\.*)([\w.]*)[ \t]+import[ \t]+(\([^()]*\)|.*)", re.MULTILINE)
_IMPORT = re.compile(r"^[ \t]*import[ \t]+(.*)", re.MULTILINE)


class PlannedFiles(Source):
    """The files of the copy. They can be read like any other source, so the copy is validated before it is written."""

    def __init__(self, original: Source, parts: dict[str, list[Part]]) -> None:
        self._original = original
        self.parts = parts
        """The parts of each file, by its path in the copy."""

    @property
    def names(self) -> list[str]:
        return sorted(name for name in self.parts if "/" not in name)

    @property
    def total_size(self) -> int:
        return sum(map(self.size, self.parts))

    def size(self, name: str) -> int:
        return sum(map(_length, self.parts[name]))

    def read(self, name: str, start: int, length: int) -> bytes:
        data = b""
        for part in self.parts[name]:
            first = max(start, 0)
            last = min(start + length, _length(part))
            if first < last:
                data += self._read_part(part, first, last)
            start -= _length(part)  # make it relative to the next part
        return data

    def stream(self, name: str) -> Iterator[bytes | memoryview]:
        for part in self.parts[name]:
            length = _length(part)
            if isinstance(part, bytes) or part.block_order:
                for start in range(0, length, CHUNK_BYTES):
                    yield self._read_part(part, start, min(start + CHUNK_BYTES, length))
            else:
                yield from tensor_chunks(self._original, part.tensor, 0, length)

    def _read_part(self, part: Part, first: int, last: int) -> bytes:
        if isinstance(part, bytes):
            return part[first:last]
        if part.block_order is None:
            return tensor_bytes(self._original, part.tensor, first, last)
        # Read the whole rows that cover the range, reorder the blocks in each row, and then cut out the range.
        row_bytes = part.tensor.nbytes // part.tensor.elements * part.tensor.shape[-1]
        block_bytes = row_bytes // len(part.block_order)
        offset = first % row_bytes
        rows = tensor_bytes(self._original, part.tensor, first - offset, math.ceil(last / row_bytes) * row_bytes)
        starts = (row + block * block_bytes for row in range(0, len(rows), row_bytes) for block in part.block_order)
        reordered = b"".join(rows[start : start + block_bytes] for start in starts)
        return reordered[offset : offset + last - first]


def _length(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part.tensor.nbytes


def plan_files(rewrite: Rewrite) -> PlannedFiles:
    """Plan the files of the copy, and record in `rewrite` which files are converted or left out."""
    draft = rewrite.draft
    source = draft.source
    if draft.location.is_config_only:
        return PlannedFiles(source, {CONFIG: _config_file(rewrite)})
    weights = draft.weights
    assert weights is not None
    weights_files = list(dict.fromkeys(tensor.file for tensor in weights.tensors.values()))
    if weights.index:
        weights_files.append(weights.index)
    files_inside, links_outside = source.tree()
    # The config and the weights have been validated, so they are copied even if they link to outside the folder.
    kept = {*weights_files, CONFIG, *_files_to_publish(source, files_inside, rewrite.config)}
    files = {name: _copied_file(source, name) for name in sorted(kept - {CONFIG})}
    files[CONFIG] = _config_file(rewrite)

    tensors_changed = rewrite.tensors != {name: OutputTensor(tensor) for name, tensor in weights.tensors.items()}
    engines_open_files = all(engine.reads_file(name, draft) for engine in rewrite.engines for name in weights_files)
    if weights.container is not SAFETENSORS or tensors_changed or not engines_open_files:
        files = {name: parts for name, parts in files.items() if name not in weights_files}
        files[WEIGHTS] = _safetensors_file(rewrite.tensors, {"format": "pt"} | weights.metadata)
        if weights_files != [WEIGHTS]:
            rewrite.changes.append(f"{listing(weights_files)} → {WEIGHTS}")

    unneeded = _unneeded_files(files_inside, kept)
    links = [name for name in links_outside if name not in kept]
    rewrite.left_out = sorted({*unneeded, *links})
    if unneeded:
        rewrite.changes.append(f"{listing(unneeded, _MAX_LISTED_FILES)} left out (not needed in a release)")
    if links:
        rewrite.changes.append(f"{listing(links, _MAX_LISTED_FILES)} left out (not a file inside the checkpoint)")
    return PlannedFiles(source, files)


def _copied_file(source: Source, name: str) -> list[Part]:
    """Plan an unchanged copy of a file, by treating the whole file as one tensor of bytes."""
    return [OutputTensor(StoredTensor(name, "U8", (source.size(name),), name, 0))]


def _config_file(rewrite: Rewrite) -> list[Part]:
    """Plan config.json. If nothing in it needs changing, its original bytes are kept."""
    draft = rewrite.draft
    if rewrite.config is draft.parsed.data and not (draft.trained_values or (draft.document and draft.document.faults)):
        return _copied_file(draft.source, draft.location.config_name)
    return [(json.dumps(rewrite.config, indent=2) + "\n").encode()]


def _safetensors_file(outputs: dict[str, OutputTensor], metadata: dict[str, str]) -> list[Part]:
    tensors = aligned_order([replace(output.tensor, name=name) for name, output in sorted(outputs.items())])
    in_file_order = (outputs[tensor.name] for tensor in tensors)
    return [header_bytes(tensors, metadata), *(output.data or output for output in in_file_order)]


def _unneeded_files(files: list[str], kept: set[str]) -> list[str]:
    """List the files that are not kept. If nothing in a top-level folder is kept, list the folder instead."""
    needed_folders = {name.partition("/")[0] for name in kept}
    entries = set()
    for name in set(files) - kept:
        top_level, slash, _ = name.partition("/")
        entries.add(name if top_level in needed_folders else top_level + slash)
    return sorted(entries)


def _files_to_publish(source: Source, files: list[str], config: dict[str, Any]) -> set[str]:
    """Select the model card and its images, the licence, the tokenizer, and the code that the configs refer to."""
    cards = [name for name in files if _MODEL_CARD.fullmatch(name)]
    images = (image for card in cards for image in _linked_images(_read_text(source, card)))
    known = (name for name in files if name in _SIDE_FILES or _LICENCE.fullmatch(name) or _TOKENIZER.fullmatch(name))
    configs = [config]
    if _TOKENIZER_CONFIG in files:
        with suppress(FileFault):  # a file that cannot be parsed is still copied
            configs.append(read_json(source, _TOKENIZER_CONFIG).data)
    return {*cards, *known, *images, *_remote_code(source, files, configs)} & set(files)


def _read_text(source: Source, name: str) -> str:
    return source.read(name, 0, min(source.size(name), MAX_CONFIG_BYTES)).decode(errors="replace")


def _linked_images(card: str) -> Iterator[str]:
    for link in _LINK.finditer(card):
        without_query = re.split("[?#]", link[link.lastindex or 0])[0]  # only one of the groups matches
        path = posixpath.normpath(unquote(without_query)).lstrip("/")
        if path.lower().endswith(_IMAGE_SUFFIXES):
            yield path


def _remote_code(source: Source, files: list[str], configs: list[dict[str, Any]]) -> set[str]:
    """Return the Python files that an auto_map names, and the checkpoint's other Python files that they import."""
    classes = (value for config in configs for _, value in walk(config.get("auto_map")) if isinstance(value, str))
    to_visit = [f"{name.rpartition('.')[0]}.py" for name in classes]
    needed = set()
    while to_visit:
        name = to_visit.pop()
        if name in files and name not in needed:
            needed.add(name)
            to_visit += _imported_files(name, _read_text(source, name))
    return needed


def _imported_files(name: str, code: str) -> Iterator[str]:
    """Yield each file that an import in this module could refer to: a module, or the __init__.py of a package."""
    clauses = (clause.split() for line in _IMPORT.findall(code) for clause in line.split(","))
    modules = [words[0].split(".") for words in clauses if words]
    for dots, module, imported in _FROM_IMPORT.findall(code):
        package = name.split("/")[: -len(dots)] if dots else []
        parent = [*package, *filter(None, module.split("."))]
        modules += [[*parent, word] for word in re.findall(r"[\w*]+", imported)]
    for parts in modules:
        for length in range(1, len(parts) + 1):
            path = "/".join(parts[:length])
            yield f"{path}.py"
            yield f"{path}/__init__.py"
