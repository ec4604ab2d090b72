"""Parse the name, the hf:// URI or the URL of a Hub repository."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote

from eagle3_spec.errors import SourceError

HUB_SYNTAX = "hf://org/name[/subfolder][@revision]"
# huggingface_hub's parser does not accept the next four forms, so they are rewritten before it is called.
_BARE_NAME = re.compile(r"(?P<repo>[\w.-]+/[\w.-]+)/?(?:@(?P<revision>\S+?))?/?", re.ASCII)
_REVISION_AFTER_PATH = re.compile(r"(?P<uri>hf://(?:models/)?+[^/@]+/[^/@]+/[^@]*)@(?P<revision>\S+?)/?")
_COMMIT_PAGE = re.compile(r"^(https?://[^/]+/[^/]+/[^/]+)/commit/")
_WWW_HOST = "https://www.huggingface.co/"

_URL_WITH_LOGIN = re.compile(r"(?i)https?://[^/]*@")


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str = "main"
    file: str | None = None
    """The path of a file or a subfolder in the repository."""
    bare: bool = False
    """Whether the user wrote only `org/name`, which could also be a mistyped local path."""


def parse_hub_name(text: str) -> HubName | None:
    """Parse a reference to a model on the Hub. Return None if the text can only be a local path."""
    if "://" not in text:
        match = _BARE_NAME.fullmatch(text)
        return _parse_uri(f"hf://models/{match['repo']}", match["revision"], bare=True) if match else None
    if match := _REVISION_AFTER_PATH.fullmatch(text):
        name = _parse_uri(match["uri"], match["revision"])
    else:
        name = _parse_uri(_COMMIT_PAGE.sub(r"\1/tree/", text.replace(_WWW_HOST, "https://huggingface.co/")))
    if name is None or _URL_WITH_LOGIN.match(text):
        hint = f"Write {HUB_SYNTAX}. To use a mirror, set HF_ENDPOINT."
        raise SourceError(f"{without_credentials(text)} is not the address of a model repository on the Hub. {hint}")
    return name


def without_credentials(url: str) -> str:
    """Remove a URL's user name, password and query, because any of them may be an access token."""
    return re.sub(r"(?s)(?<=://)(?:[^/@]*:[^/@]*|hf_[^/@]*)@|\?.*", "", url) if "://" in url else url


def _parse_uri(uri: str, revision: str | None = None, bare: bool = False) -> HubName | None:
    """Parse a URI or URL with huggingface_hub. Return None if it is invalid or does not name a model."""
    from huggingface_hub import parse_hf_uri  # huggingface_hub is slow to import

    try:
        parsed = parse_hf_uri(uri, endpoint=os.environ.get("HF_ENDPOINT"))
    except ValueError:  # the library's message is not shown, because it quotes the URL with any token in it
        return None
    revision = unquote(revision) if revision else parsed.revision or "main"
    # The revision and the path become part of a path in the Hub's cache, so they must not lead out of it.
    if parsed.type != "model" or revision.startswith("/") or ".." in revision or ".." in parsed.path_in_repo:
        return None
    return HubName(parsed.id, revision, parsed.path_in_repo or None, bare)
