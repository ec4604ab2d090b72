"""[tool.eagle3-spec] in the caller's pyproject.toml."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from eagle3_spec.commands.arguments import check_choice, check_positive
from eagle3_spec.engines import engine_keys
from eagle3_spec.errors import UsageError
from eagle3_spec.io.jsondoc import MAX_CONFIG_BYTES
from eagle3_spec.report.validation import DEPTHS, FailOn
from eagle3_spec.rules.selection import rule_names
from eagle3_spec.spec.paths import ABSENT, dotted, lookup, walk
from eagle3_spec.spec.schemas import PROFILES
from eagle3_spec.wording import listing, shell_join, suggestion

TABLE = "eagle3-spec"
_KEYS = ("select", "ignore", "fail-on", "target", "engine", "profile", "depth", "tp")


@dataclass(frozen=True)
class Settings:
    select: tuple[str, ...] = ()
    ignore: dict[str, str] = field(default_factory=dict)
    """Each name with its reason."""
    fail_on: FailOn = "error"
    defaults: dict[str, Any] = field(default_factory=dict)
    """For the flags that are not given, by their arguments' names in `validate_checkpoint`."""
    file: Path | None = None


def find_settings(start: Path, checkpoints: list[Path]) -> Settings:
    """From the nearest pyproject.toml that has our table. A checkpoint may not choose its own checks."""
    for folder in (start, *start.parents):
        if not os.path.lexists(path := folder / "pyproject.toml") or (table := _table(path)) is None:
            continue
        if any(folder.is_relative_to(checkpoint) for checkpoint in checkpoints):
            option = shell_join(["--settings", os.path.relpath(path)])
            raise UsageError(
                f"{path} has settings for eagle3-spec, but lies inside the checkpoint, which may not choose its own "
                f"checks. If the settings are yours, add `{option}`. To check without them, run from another folder."
            )
        return _settings(path, table)
    return Settings()


def unread_settings(checkpoints: list[Path], settings: Settings) -> list[Path]:
    """Return each pyproject.toml in a checkpoint that seems to hold our table, but is not in use. It is not parsed."""
    found = []
    for path in (checkpoint / "pyproject.toml" for checkpoint in dict.fromkeys(checkpoints)):
        with suppress(OSError):
            if path.is_file() and not (settings.file and path.samefile(settings.file)):
                with path.open("rb") as file:
                    found += [path] if f"[tool.{TABLE}".encode() in file.read(MAX_CONFIG_BYTES) else []
    return found


def read_settings(path: Path) -> Settings:
    """Read the settings from a file that the user named."""
    if (table := _table(path)) is None:
        raise UsageError(f"{path} has no settings. Put them under the heading [tool.{TABLE}].")
    return _settings(path.absolute(), table)


def _table(path: Path) -> Any:
    import tomllib

    try:
        if path.exists() and not path.is_file():  # opening a pipe would block for ever
            raise UsageError(f"Cannot read the settings in {path}: it is not a regular file.")
        raw = path.read_bytes()
        # Editors on Windows add a byte-order mark, or save as UTF-16.
        text = raw.decode("utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        document = tomllib.loads(text)
        places = [place for place, _ in walk(document)]
    except OSError as error:
        raise UsageError(f"Cannot read the settings in {path}: {error.strerror}. Check the path.") from None
    except RecursionError:
        raise UsageError(f"Cannot read the settings in {path}: its values are nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"Cannot read the settings in {path}: {error}. Mend it, and save it as UTF-8.") from None
    for place in places:
        if place != ("tool", TABLE) and re.fullmatch(r"(tools?\.)?eagle.?3.?spec", dotted(place).lower()):
            raise UsageError(f"In {path}, write [tool.{TABLE}], not [{dotted(place)}].")
    return None if (table := lookup(document, ("tool", TABLE))) is ABSENT else table


def _settings(path: Path, table: Any) -> Settings:
    where = f"{path}, [tool.{TABLE}]"
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table.")
    for key in table:
        if key not in _KEYS:
            raise UsageError(
                f"{where}: there is no setting {key!r}.{suggestion(key, _KEYS)} Known: {listing(_KEYS, len(_KEYS))}."
            )
    if (fail_on := table.get("fail-on", "error")) not in get_args(FailOn):
        raise UsageError(f'{where}: fail-on must be "error" or "warning", not {fail_on!r}.')
    ignore = table.get("ignore", [])
    reasons = ignore if isinstance(ignore, dict) else {}
    if not all(isinstance(reason, str) for reason in reasons.values()):
        raise UsageError(f'{where}: ignore is a list of names, or a table of name = "reason".')
    return Settings(
        select=rule_names(table.get("select", []), f"{where} select"),
        ignore={name: reasons.get(name, "") for name in rule_names(ignore, f"{where} ignore")},
        fail_on=fail_on,
        defaults=_defaults(path.parent, table, where),
        file=path,
    )


def _defaults(folder: Path, table: dict[str, Any], where: str) -> dict[str, Any]:
    try:
        check_choice("depth", table.get("depth"), (None, *DEPTHS))
        check_positive("tp", table.get("tp"))
        engines = engine_keys(table.get("engine", []))
        sources: dict[str, str] = {
            key: _source(folder, key, table[key]) for key in ("target", "profile") if key in table
        }
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    return {"depth": table.get("depth"), "tp": table.get("tp"), "engines": engines, **sources}


def _source(folder: Path, key: str, value: object) -> str:
    """A path is relative to the file that states it, so that it holds in every subfolder."""
    if not isinstance(value, str) or not value:
        raise UsageError(f"{key} must be a name or a path in quotes, not {value!r}.")
    is_path = value not in PROFILES and (os.path.lexists(folder / value) or value.startswith("."))
    return os.path.relpath(folder / value) if is_path and not Path(value).is_absolute() else value
