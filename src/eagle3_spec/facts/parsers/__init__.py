"""The flags that each release of a server accepts, and how it handles them. Only `--command` loads these facts.

`python -m derive.flags` writes one JSON file for each engine, apart from TensorRT-LLM. Such a file holds named lists,
for example "flags" and "behaviours". To avoid repetition, each list groups its items by the releases that have them:
the key "0.12.0..0.14.0 0.20.0.." means the releases from 0.12.0 to 0.14.0, and all releases from 0.20.0 on.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from eagle3_spec.facts.releases import read_facts

FOLDER = Path(__file__).parent

Behaviour = Literal[
    "config-mappings",  # a nested mapping in a --config file is passed on as JSON
    "config-booleans",  # SGLang passes true or false from a --config file to a flag that needs a value
    "lora",  # the release supports LoRA adapters together with a draft
    "refuses-lora",  # SGLang rejects LoRA adapters together with a draft
    "serve-command",  # SGLang has `sglang serve`
    "positional-model",  # `sglang serve` accepts the target without --model-path
    "short-model-flag",  # `sglang serve` also accepts the target after --model
    "model-type-flag",  # `sglang serve` has --model-type
    "dry-run-flag",  # `sglang serve` has --dry-run
    "model-flag",  # `vllm serve` accepts --model
    "model-after-served-name",  # `vllm serve` accepts the model in any position, even with --served-model-name
    "dashed-keys",  # vLLM accepts dashes in the keys of --speculative-config
    "speculators-settings",  # vLLM applies --speculative-config in `vllm serve DRAFT`, with a speculators draft
    "remote-verifier",  # for `vllm serve DRAFT`, the draft's config must name its target by a Hub id
    "backend-variable",  # vLLM reads VLLM_ATTENTION_BACKEND
    "v1-runner",  # vLLM has the V1 model runner
    "runner-choice",  # vLLM may choose the V2 model runner automatically
    "v1-separate-backend",  # with the V1 runner, the draft does not inherit the target's attention backend
    "v2-backend-key",  # the V2 runner uses attention_backend in --speculative-config
]


@dataclass(frozen=True)
class Flag:
    """One command-line flag. The field names are also the keys in the JSON files."""

    names: Sequence[str]
    setting: str
    """The name of what the flag sets, like argparse's `dest`. Several flags can share a setting."""
    nargs: int | Literal["?", "*", "+"] = 0
    """The number of values, as in argparse."""
    kind: Literal["integer", "leading-integer", "number", "size", "json"] | None = None
    """The type of each value. A size may end in a unit, as in 32k. After a leading integer, any text is ignored."""
    units: Mapping[str, int] = field(default_factory=dict)
    """The factor for each unit of a size."""
    choices: Sequence[str] = ()
    keys: Sequence[str] = ()
    """The valid keys of a JSON value, with dots for nesting. An object that has no keys here accepts every key."""
    any_case: bool = False
    """Whether the choices are case-insensitive."""
    special_values: Sequence[str] = ()
    """The values that are accepted regardless of `kind` and `choices`, such as None."""
    off: Sequence[str] = ()
    """The names that turn a switch off, such as --no-trust-remote-code."""
    required: bool = False
    removed: bool = False
    """True if the parser only keeps the flag in order to reject it."""
    variable: str | None = None
    """The environment variable that can be used instead of the flag."""


@dataclass(frozen=True)
class Backend:
    """One of vLLM's attention backends."""

    name: str
    attention: Literal["plain", "mla", "sparse"] | None = None
    """The only kind of attention that the backend supports, or None if that is unknown."""
    cache_types: Sequence[str] = ()
    """The KV cache dtypes that the backend lists as supported."""
    has_other_cache_types: bool = True
    """True if the backend may support more KV cache dtypes than it lists."""


@dataclass(frozen=True)
class ParserFacts:
    """Everything that is known about the command line of one release."""

    flags: Mapping[str, Flag]
    """The flags, with one entry for each name of a flag."""
    behaviours: Set[Behaviour]
    backends: Mapping[str, Backend]
    lists: Mapping[str, list[Any]]
    """All of the release's lists from the JSON file, by name."""


def parsed_releases(engine: str) -> list[str]:
    """Return the releases whose flags are known, from the oldest to the newest."""
    return list(read_facts(f"parsers/{engine}")["releases"])


def stored_lists(engine: str, version: str) -> dict[str, list[Any]]:
    """Return the non-empty lists of one release, by name. A release that is not in the file has no lists."""
    content = dict(read_facts(f"parsers/{engine}"))
    order = {release: index for index, release in enumerate(content.pop("releases"))}

    def includes_version(ranges: str) -> bool:
        bounds = (text.split("..") for text in ranges.split())  # in an open range, `last` is empty
        return any(order[first] <= order.get(version, -1) <= order.get(last, len(order)) for first, last in bounds)

    lists = {
        name: [entry for ranges, entries in groups.items() if includes_version(ranges) for entry in entries]
        for name, groups in content.items()
    }
    return {name: entries for name, entries in lists.items() if entries}


def flags_by_name(flags: Iterable[Flag]) -> dict[str, Flag]:
    return {name: flag for flag in flags for name in flag.names}


@cache
def load_parser(engine: str, version: str) -> ParserFacts:
    lists = stored_lists(engine, version)
    flags = []
    for fields in lists.get("flags", ()):
        name = fields["names"][0]  # a flag's choices and JSON keys are separate lists, which are named after the flag
        flags.append(Flag(**fields, choices=lists.get(name, ()), keys=lists.get(f"{name} keys", ())))
    return ParserFacts(
        flags=flags_by_name(flags),
        behaviours={*lists.get("behaviours", ()), *lists.get("source-behaviours", ())},
        backends={fields["name"]: Backend(**fields) for fields in lists.get("backends", ())},
        lists=lists,
    )


def releases_with_flag(engine: str, name: str) -> list[str]:
    flags = {version: load_parser(engine, version).flags.get(name) for version in parsed_releases(engine)}
    return [version for version, flag in flags.items() if flag and not flag.removed]
