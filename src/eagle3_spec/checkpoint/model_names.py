"""Work out which Hub repository a target comes from, and compare that with a name in a model card."""

import re
from pathlib import Path
from typing import NamedTuple

from eagle3_spec.checkpoint.target import Target

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_CACHE_FOLDER = re.compile(r"/models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})$")
# A folder is taken to be named after its model if the name has a size such as 8B, or a version such as Kimi-K2.
_MODEL_NAME = re.compile(r".*[-_]\d+(\.\d+)?[BbMm]([-_].*)?|[A-Z][A-Za-z]*[-_]?[A-Z]?\d.*-.*|[A-Z][A-Za-z]*-[A-Z]?\d.*")
_WORD = re.compile(r"[a-z]+|[0-9]+")


class HubOrigin(NamedTuple):
    repo: str
    commit: str | None


def is_hub_id(name: object) -> bool:
    return isinstance(name, str) and _HUB_ID.fullmatch(name) is not None


def hub_origin(target: Target) -> HubOrigin | None:
    """Return the target's repository, if it was read from the Hub or from a folder in the Hub's cache."""
    location = target.location
    if location.hub:
        return HubOrigin(location.hub.repo, location.source.revision)
    cached = _CACHE_FOLDER.search(location.folder.as_posix()) if location.folder else None
    return HubOrigin(f"{cached['owner']}/{cached['name']}", cached["commit"]) if cached else None


def target_names(target: Target) -> list[str]:
    """Return the names that the target probably has on the Hub. For a local folder, they are only hints."""
    if origin := hub_origin(target):
        return [origin.repo]
    folder = (target.location.folder or Path()).name.replace("--", "/")
    names = [folder] if _MODEL_NAME.fullmatch(folder.rpartition("/")[2]) else []
    saved_from = target.config.get("_name_or_path")
    return [*names, str(saved_from)] if is_hub_id(saved_from) else names


def matches_target(name: str, target: Target) -> bool | None:
    """Return whether the name means this target, or None if the target's files do not show that."""
    if origin := hub_origin(target):
        return origin.repo.lower() in (name.lower(), f"{origin.repo.partition('/')[0]}/{name}".lower())
    words = _words(name)
    if words == _words((target.location.folder or Path()).name.replace("--", "/")):
        return True
    hints = [_words(hint) for hint in target_names(target)]
    if words in hints:
        return True
    return None if not hints or any(are_related(name, hint) for hint in target_names(target)) else False


def are_related(first: str, second: str) -> bool:
    """Return whether one name is the other with words added, such as Qwen3-8B and Qwen3-8B-FP8."""
    words = set(_words(first)), set(_words(second))
    return words[0] <= words[1] or words[1] <= words[0]


def _words(name: str) -> list[str]:
    """Split the last part of a name, so that letter case and punctuation do not matter."""
    return _WORD.findall(name.rstrip("/").rpartition("/")[2].lower())
