"""Look up the terms that reports use. `explain` answers from here, and the docs' glossary is generated from it."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any, NamedTuple

from eagle3_spec.algorithms import ALGORITHMS
from eagle3_spec.spec import schemas
from eagle3_spec.spec.paths import dotted, lookup
from eagle3_spec.wording import listing


class Term(NamedTuple):
    meaning: str
    synonyms: list[str]


def terms() -> dict[str, Term]:
    """Return the shared glossary and each algorithm's own, in alphabetical order."""
    packages = [__package__, *(type(algorithm).__module__.rpartition(".")[0] for algorithm in ALGORITHMS)]
    entries: dict[str, Any] = {}
    for package in packages:
        if (file := files(package) / "glossary.toml").is_file():
            entries |= tomllib.loads(file.read_text("utf-8"))
    return {
        name: Term(" ".join(entries[name]["meaning"].split()), entries[name].get("synonyms", []))
        for name in sorted(entries, key=str.lower)
    }


def all_entries() -> dict[str, str]:
    """Return the meaning of each term, config key and JSON key. The glossary wins if a word is several of these."""
    entries = {name: term.meaning for name, term in terms().items()}
    for name, meaning in _schema_keys():
        entries.setdefault(name, meaning)
    return entries


def _schema_keys() -> Iterator[tuple[str, str]]:
    # The newest config schema comes first, because the older one describes the same keys with more limits.
    for name in sorted(schemas.NAMES, key=lambda name: name != "config/v2"):
        is_config = name.startswith(("config/", "speculators/", "profiles/", "dflash"))
        where = "config.json" if is_config else f"the JSON format {name}"
        schema = schemas.schema(name)
        keys = dict(_described_keys(schema, schema, ()))
        # The first entry for a name wins, so a name without dots means the key that is nearest to the top level.
        for path in sorted(keys, key=len):
            meaning = f"The key {dotted(path)} of {where}. {keys[path]}"
            if len(path) == 1 and (nested := [dotted(other) for other in keys if other[1:] == path]):
                meaning += f" There is also {listing(nested)}."
            yield dotted(path), meaning
            yield path[-1], meaning


def _described_keys(root: dict[str, Any], node: Any, parent: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield the path and the description of every key in one node of a JSON Schema, and in the nodes below it."""
    if not isinstance(node, dict):
        return
    if "$ref" in node:
        node = lookup(root, tuple(node["$ref"].split("/")[1:]))
    for key, value in node.get("properties", {}).items():
        if "description" in value:
            yield (*parent, key), value["description"]
        yield from _described_keys(root, value, (*parent, key))
    for child in (*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")):
        yield from _described_keys(root, child, parent)


def normalised(word: str) -> str:
    """Reduce a word to a form that ignores letter case, hyphens, underscores and a plural s."""
    return re.sub(r"[-_ ]+", " ", word.lower()).strip(" `'\".,:").removesuffix("s")


def look_up(query: str, entries: Mapping[str, str]) -> tuple[str, str] | None:
    """Return the term that a query names, and its meaning. For a dotted name, use its last known part."""
    # If several names have the same normalised form, a glossary term wins, and otherwise the first entry.
    names = {normalised(name): name for name in reversed([*entries])}
    for name, term in terms().items():
        names |= dict.fromkeys(map(normalised, (name, *term.synonyms)), name)
    parts = [part for part in query.split(".") if part != "weight"]
    for candidate in (query, *reversed(parts)):
        if known := names.get(normalised(candidate)):
            return known, entries[known]
    return None
