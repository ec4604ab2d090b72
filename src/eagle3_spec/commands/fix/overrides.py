"""What the user states about a draft because its files cannot show it, often on the probe's advice."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from eagle3_spec.algorithms import ALGORITHMS
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.arguments import check_positive
from eagle3_spec.errors import UsageError
from eagle3_spec.io.locate import Location
from eagle3_spec.io.sources.memory import WithFile
from eagle3_spec.spec.draft import Taps
from eagle3_spec.spec.paths import ABSENT, ConfigPath, dotted, lookup, replaced
from eagle3_spec.wording import clip, listing, show, suggestion

_SETTINGS = {name: row for algorithm in ALGORITHMS for name, row in algorithm.settings.items()}
SETTABLE = sorted(name for name, row in _SETTINGS.items() if row.can_be_set)
SettingValues = Mapping[str, float | bool]


@dataclass(frozen=True)
class Overrides:
    taps: Taps | None = None
    """The trained taps, in the order in which fc reads them."""
    reorder_fc: bool = False
    drop_embedding: bool = False


def check_settings(settings: SettingValues) -> None:
    if not isinstance(settings, Mapping):
        raise UsageError(f"settings must be a mapping, such as {{'rope_theta': 10000}}, not {clip(repr(settings))}.")
    for key, value in settings.items():
        if key not in SETTABLE:
            close = suggestion(str(key), SETTABLE)
            raise UsageError(f"{clip(repr(key))} cannot be set.{close} fix sets only {listing(SETTABLE, 10)}.")
        kind = type(_SETTINGS[key].default)
        if kind is int:
            check_positive(key, value)
        elif kind is bool and type(value) is not bool:
            raise UsageError(f"{key} must be true or false, not {clip(repr(value))}.")
        elif kind is float and not (type(value) in (int, float) and 1 < value <= 1e15):
            raise UsageError(f"{key} must be a number above 1, such as 10000, not {clip(repr(value))}.")


def with_settings(location: Location, settings: SettingValues) -> tuple[Location, list[str]]:
    """The draft as if its config stated these values, and the changes that this makes."""
    draft, changes = Checkpoint(location, False, None), []
    if not settings or location.config_container or not draft.has_config:
        return location, []
    config = draft.parsed.data
    for key, given in settings.items():
        value = type(_SETTINGS[key].default)(given)
        for path in _places(draft, key):
            if (old := lookup(config, path)) != value:
                config = replaced(config, path, value)
                changes.append(f"{dotted(path)}: {'absent' if old is ABSENT else show(old)} → {show(value)} (as asked)")
    if not changes:
        return location, []
    source = WithFile(location.source, location.config_name, (json.dumps(config, indent=2) + "\n").encode())
    return replace(location, source=source), changes


def _places(draft: Checkpoint, key: str) -> list[ConfigPath]:
    """A setting may stand in several places, and the engines differ on which they read."""
    parsed = draft.parsed
    paths = (parsed.path_of(*key_path) for key_path in _SETTINGS[key].keys)
    stated = [path for path in paths if lookup(parsed.data, path) is not ABSENT]
    return list(dict.fromkeys([*stated, draft.from_config.path_of(key)]))
