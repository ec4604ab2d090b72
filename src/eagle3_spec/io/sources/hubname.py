"""The ways of naming a Hub repository."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote

from eagle3_spec.errors import SourceError

HUB_SYNTAX = "hf://org/name[/subfolder][@revision]"
_PART = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = rf"(?P<repo>{_PART}/{_PART})"
_NAME = re.compile(rf"{_REPO}/?(?:@(?P<revision>\S+?))?/?", re.ASCII)
_FILE = r"(?:/(?P<file>[^/@]+(?:/[^/@]+)*))?"
_REVISION = r"refs/\w+/[^/@]+|[^/@\s]+"
# The first form is huggingface_hub's own, in which a slash in a branch's name must be written as %2F.
_URIS = (
    re.compile(rf"(?:models/)?+{_REPO}(?:@(?P<revision>{_REVISION}))?{_FILE}/?", re.ASCII),
    re.compile(rf"(?:models/)?+{_REPO}{_FILE}/?@(?P<revision>\S+?)/?", re.ASCII),
)
_OTHER_TYPES = ("datasets", "spaces", "buckets", "kernels")
_PAGE = rf"(?:tree|blob|raw|resolve|commit)/(?P<revision>refs/\w+/[^/]+|[^/]+){_FILE}"
_URL_PATH = re.compile(rf"/{_REPO}(?:/{_PAGE})?/?", re.ASCII)
_HOSTS = ("https://huggingface.co", "https://www.huggingface.co", "https://hf.co")


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str = "main"
    file: str | None = None
    """The path of a file or a folder in it."""
    bare: bool = False
    """Written without a scheme, so that it may be a mistyped path."""


def parse_hub_name(text: str) -> HubName | None:
    """None for text that can only be a path."""
    if "://" not in text:
        match = _NAME.fullmatch(text)
        return _name(match, bare=True) if match else None
    if text.startswith("hf://"):
        match = next(filter(None, (uri.fullmatch(text.removeprefix("hf://")) for uri in _URIS)), None)
    else:
        hosts = (*_HOSTS, os.environ.get("HF_ENDPOINT", _HOSTS[0]).rstrip("/"))
        path = next((text.removeprefix(host) for host in hosts if text.startswith(f"{host}/")), "")
        match = _URL_PATH.fullmatch(re.split("[?#]", path)[0])
    name = _name(match, bare=False) if match else None
    if name and name.repo.partition("/")[0] not in _OTHER_TYPES:
        return name
    hint = f"Write {HUB_SYNTAX}; a mirror needs HF_ENDPOINT."
    raise SourceError(f"{without_credentials(text)} names no Hub repository of a model. {hint}")


def without_credentials(url: str) -> str:
    """Remove a URL's user, password and query, any of which may be an access token."""
    return re.sub(r"(?s)(?<=://)(?:[^/@]*:[^/@]*|hf_[^/@]*)@|\?.*", "", url) if "://" in url else url


def _name(match: re.Match[str], bare: bool) -> HubName | None:
    parts = {key: unquote(value) for key, value in match.groupdict().items() if value}
    escapes = any(".." in value for value in parts.values()) or parts.get("revision", "").startswith("/")
    if escapes or "--" in parts["repo"]:  # either could lead to another folder of the Hub's cache
        return None
    return HubName(parts["repo"], parts.get("revision", "main"), parts.get("file"), bare)
