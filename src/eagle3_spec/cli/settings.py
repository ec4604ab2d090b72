"""Read the table [tool.eagle3-spec] from the user's pyproject.toml."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from eagle3_spec.engines import engine_keys
from eagle3_spec.errors import UsageError
from eagle3_spec.io.jsondoc import MAX_CONFIG_BYTES
from eagle3_spec.report.base import DEFER_BUILD
from eagle3_spec.report.validation import Depth, FailOn
from eagle3_spec.rules.selection import rule_names
from eagle3_spec.spec.paths import ABSENT, dotted, lookup, walk
from eagle3_spec.spec.schemas import PROFILES
from eagle3_spec.wording import listing, shell_join, show, suggestion

TABLE = "eagle3-spec"


def _reasons_by_rule(value: Any) -> dict[str, Any]:
    """Accept a list of rule names, or a table that gives a reason for each name."""
    reasons = value if isinstance(value, dict) else {}
    return {name: reasons.get(name, "") for name in rule_names(value, "ignore")}


class Settings(BaseModel):
    """The defaults for the flags of `validate`. Each field has the name of a parameter of `validate_checkpoint`."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=DEFER_BUILD)

    select: Annotated[tuple[str, ...], BeforeValidator(lambda value: rule_names(value, "select"))] = ()
    ignore: Annotated[dict[str, str], BeforeValidator(_reasons_by_rule)] = {}
    fail_on: FailOn = Field(default="error", alias="fail-on")
    target: str | None = Field(default=None, min_length=1)
    engines: Annotated[tuple[str, ...], BeforeValidator(engine_keys)] = Field(default=(), alias="engine")
    profile: str | None = Field(default=None, min_length=1)
    depth: Depth | None = None
    tp: int | None = Field(default=None, ge=1)


def find_settings_file(start: Path, checkpoints: list[Path]) -> Path | None:
    """Return the nearest pyproject.toml that has our table. Refuse one that is inside a checkpoint."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        if not os.path.lexists(path) or _read_table(path) is ABSENT:
            continue
        if any(folder.is_relative_to(checkpoint) for checkpoint in checkpoints):
            option = shell_join(["--settings", os.path.relpath(path)])
            raise UsageError(
                f"{path} has settings for eagle3-spec, but it is inside the checkpoint, and a checkpoint must not "
                f"choose its own checks. If the settings are yours, add `{option}`. To check the draft without them, "
                "run the command from another folder."
            )
        return path
    return None


def unread_settings_files(checkpoints: list[Path], in_use: Path | None) -> list[Path]:
    """Return each unused pyproject.toml in a checkpoint that has our heading. These files are searched, not parsed."""
    unread = []
    for path in (checkpoint / "pyproject.toml" for checkpoint in dict.fromkeys(checkpoints)):
        with suppress(OSError):
            if path.is_file() and not (in_use and path.samefile(in_use)):
                with path.open("rb") as file:
                    if f"[tool.{TABLE}".encode() in file.read(MAX_CONFIG_BYTES):
                        unread.append(path)
    return unread


def read_settings(path: Path) -> Settings:
    if (table := _read_table(path)) is ABSENT:
        raise UsageError(f"{path} has no settings. Put them under the heading [tool.{TABLE}].")
    try:
        settings = Settings.model_validate(table)
    except ValidationError as error:
        raise UsageError(f"In {path}, [tool.{TABLE}]: {_describe(error)}") from None
    except UsageError as error:
        raise UsageError(f"In {path}, [tool.{TABLE}]: {error}") from None
    sources = {key: value for key in ("target", "profile") if (value := getattr(settings, key))}
    folder = path.absolute().parent
    return settings.model_copy(update={key: _resolve_source(folder, value) for key, value in sources.items()})


def _read_table(path: Path) -> Any:
    """Return our table, or ABSENT if the file does not have it."""
    import tomllib  # most runs have no settings file

    problem = f"Cannot read the settings in {path}"
    try:
        if path.exists() and not path.is_file():  # opening a pipe would block forever
            raise UsageError(f"{problem}: it is not a regular file.")
        document = tomllib.loads(path.read_text("utf-8-sig"))
        keys = [key for key, _ in walk(document)]
    except OSError as error:
        raise UsageError(f"{problem}: {error.strerror}. Check the path.") from None
    except RecursionError:
        raise UsageError(f"{problem}: its values are nested too deeply.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{problem}: the file is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise UsageError(f"{problem}: {error}. Correct the TOML, and save the file as UTF-8.") from None
    for key in keys:  # a misspelt heading would otherwise be ignored silently
        if key != ("tool", TABLE) and re.fullmatch(r"(tools?\.)?eagle.?3.?spec", dotted(key).lower()):
            raise UsageError(f"In {path}, write [tool.{TABLE}], not [{dotted(key)}].")
    return lookup(document, ("tool", TABLE))


def _describe(error: ValidationError) -> str:
    first = error.errors()[0]
    key = dotted(first["loc"])
    if not key:
        return "this must be a table."
    if first["type"] == "extra_forbidden":
        known = [field.alias or name for name, field in Settings.model_fields.items()]
        return f"there is no setting {key!r}.{suggestion(key, known)} The settings are {listing(known, len(known))}."
    requirement = re.sub(r"^\w+ should", "must", first["msg"])
    return f"{key} {requirement}, but it is {show(first['input'])}."


def _resolve_source(folder: Path, source: str) -> str:
    """Make a path that is relative to the settings file's folder relative to the working directory instead.

    An absolute path, a profile's name or a Hub repository is returned unchanged.
    """
    is_path = source not in PROFILES and (os.path.lexists(folder / source) or source.startswith("."))
    return os.path.relpath(folder / source) if is_path and not Path(source).is_absolute() else source
