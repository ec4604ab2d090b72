"""The flags that each release's server takes, and what it does with them. Only `--command` loads these facts.

An engine's file holds named lists. Each list groups its items by the ranges of releases that have them.
"""

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

FOLDER = Path(__file__).parent

Behaviour = Literal[
    "config-mappings",  # a mapping in a --config file becomes JSON
    "config-booleans",  # SGLang passes true or false from a --config file to a flag that takes a value
    "lora",  # the release is written to serve LoRA adapters beside a draft
    "refuses-lora",  # SGLang refuses LoRA adapters beside a draft
    "serve-command",  # SGLang has `sglang serve`
    "positional-model",  # `sglang serve` takes the target without --model-path
    "short-model-flag",  # `sglang serve` finds the target after --model too
    "model-type-flag",  # `sglang serve` has --model-type
    "dry-run-flag",  # `sglang serve` has --dry-run
    "model-flag",  # `vllm serve` takes --model
    "model-after-served-name",  # with --served-model-name, `vllm serve` takes the model anywhere in the line
    "dashed-keys",  # vLLM takes dashes in the keys of --speculative-config
    "speculators-settings",  # vLLM applies --speculative-config to a speculators draft that is served alone
    "remote-verifier",  # such a draft must name its target by a Hub id
    "backend-variable",  # vLLM reads VLLM_ATTENTION_BACKEND
    "v1-runner",  # vLLM has the V1 model runner
    "runner-choice",  # vLLM may choose the V2 model runner by itself
    "v1-separate-backend",  # under the V1 runner, the draft does not inherit the attention backend
    "v2-backend-key",  # the V2 runner applies attention_backend in --speculative-config
]


@dataclass(frozen=True)
class Flag:
    names: Sequence[str]
    setting: str
    """Flags that set the same thing share this name."""
    values: int | Literal["?", "*", "+"] = 0
    """How many values it takes, as in argparse."""
    kind: Literal["integer", "leading-integer", "number", "size", "json"] | None = None
    """What each value must be. A size is an integer that may end in a unit, as in 32k."""
    units: Mapping[str, int] = field(default_factory=dict)
    choices: Sequence[str] = ()
    keys: Sequence[str] = ()
    """The dotted keys of its JSON value. At a level that has none here, any key is taken."""
    any_case: bool = False
    also: Sequence[str] = ()
    """The words that it takes apart from its kind and its choices, such as None."""
    off: Sequence[str] = ()
    """The names that turn a switch off."""
    required: bool = False
    removed: bool = False
    """The parser knows it only to refuse it."""
    variable: str | None = None
    """The environment variable that sets it too."""


@dataclass(frozen=True)
class Backend:
    """One of vLLM's attention backends."""

    name: str
    attention: Literal["plain", "mla", "sparse"] | None = None
    """The only kind of attention that it takes. None if that is not known."""
    cache_types: Sequence[str] = ()
    has_other_cache_types: bool = True


@dataclass(frozen=True)
class Parser:
    """The command line of one release."""

    flags: Mapping[str, Flag]
    """By each of their names."""
    behaviours: Set[Behaviour]
    backends: Mapping[str, Backend]
    lists: Mapping[str, list[Any]]


@cache
def _stored(engine: str) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads((FOLDER / f"{engine}.json").read_bytes())
    return stored


def parsed_releases(engine: str) -> list[str]:
    """From the oldest to the newest."""
    return list(_stored(engine)["releases"])


def stored_lists(engine: str, version: str) -> dict[str, list[Any]]:
    """The lists of one release. Empty for a release whose parser has not been run."""
    stored = dict(_stored(engine))
    order = {name: index for index, name in enumerate(stored.pop("releases"))}

    def includes(ranges: str) -> bool:
        pairs = (item.split("..") for item in ranges.split())
        return any(order[first] <= order.get(version, -1) <= order.get(last, len(order)) for first, last in pairs)

    lists = {
        name: [item for ranges, items in groups.items() if includes(ranges) for item in items]
        for name, groups in stored.items()
    }
    return {name: items for name, items in lists.items() if items}


def by_name(flags: Iterable[Flag]) -> dict[str, Flag]:
    return {name: flag for flag in flags for name in flag.names}


@cache
def load_parser(engine: str, version: str) -> Parser:
    lists = stored_lists(engine, version)
    flags = ((item["names"][0], item) for item in lists.get("flags", ()))
    return Parser(
        by_name(Flag(**item, choices=lists.get(name, ()), keys=lists.get(f"{name} keys", ())) for name, item in flags),
        {*lists.get("behaviours", ()), *lists.get("source-behaviours", ())},
        {item["name"]: Backend(**item) for item in lists.get("backends", ())},
        lists,
    )


def releases_with(engine: str, name: str) -> list[str]:
    """The releases that take this flag."""
    flags = ((version, load_parser(engine, version).flags.get(name)) for version in parsed_releases(engine))
    return [version for version, flag in flags if flag and not flag.removed]
