"""Call the Hub with bounded retries and deadlines, and turn each kind of failure into a clear message.

huggingface_hub's `http_backoff` is not used. It logs URLs and errors that may hold secrets, it waits as long as the
server asks, and it cannot retry when a response's body is cut off or wrong.
"""

import logging
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from huggingface_hub import constants, errors, get_session, get_token, utils
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from eagle3_spec.errors import CannotCheckError, Eagle3SpecError, SourceError
from eagle3_spec.io.sources.hubname import HubName
from eagle3_spec.wording import clip

# huggingface_hub 2 exports the HTTP library that it uses. Version 1 uses httpx itself.
httpx: Any = getattr(utils, "httpx", None) or import_module("httpx")

T = TypeVar("T")

ATTEMPTS = 4
_TIMEOUTS_PER_DEADLINE = 3
_MIN_BYTES_PER_SECOND = 10_000
# These five are in seconds.
_FIRST_RETRY_DELAY = 0.5
_MAX_RETRY_DELAY = 10
_MAX_TIMEOUT = 20
_FIRST_NOTICE = 10.0
_NOTICE_INTERVAL = 30.0

_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN."
_SHA256 = re.compile("[0-9a-f]{64}")
_UNSAFE_PATH = re.compile(r"\\|\x00|^/|(^|/)\.\.(/|$)")


class BadResponse(Exception):
    """A response that does not contain what was requested. A retry may help."""


class _DeadlinePassed(Exception):
    """A response that arrives too slowly, but never pauses long enough to time out."""


class _LfsInfo(BaseModel):
    sha256: str | None = None


class _FileInfo(BaseModel):
    rfilename: str
    size: NonNegativeInt | None = None
    lfs: _LfsInfo | None = None


class _ModelInfo(BaseModel):
    sha: str = Field(pattern="^[0-9a-f]{40}$")
    siblings: list[_FileInfo]


class Listing(NamedTuple):
    """The files of a repository at one commit."""

    commit: str
    sizes: dict[str, int | None]
    """The size of every file. None if the server does not list it, as some mirrors do not."""
    checksums: dict[str, str]
    """The SHA-256 checksums of the files that are stored with Git LFS."""


def list_files(name: HubName) -> Listing:
    """Request the repository's file listing and validate it, because a mirror or a proxy may send a wrong one.

    `HfApi.model_info` makes the same request, but checks no types and takes longer to import than the request takes.
    """
    url = f"{constants.ENDPOINT}/api/models/{name.repo}/revision/{quote(name.revision, safe='')}"
    response = get_session().get(url, params={"blobs": True}, headers=build_hf_headers(), timeout=timeout())
    hf_raise_for_status(response)
    try:
        model = _ModelInfo.model_validate_json(response.content, strict=True)
    except ValidationError:
        raise BadResponse("the response is not a repository listing. Check HF_ENDPOINT and any proxy") from None
    # The Hub's API calls a repository's files "siblings", and a file's relative path "rfilename".
    files = [file for file in model.siblings if not _UNSAFE_PATH.search(file.rfilename)]
    listed = {file.rfilename: file.lfs.sha256 or "" for file in files if file.lfs}
    # Some listings replace the checksums with asterisks.
    checksums = {file: checksum for file, checksum in listed.items() if _SHA256.fullmatch(checksum)}
    return Listing(model.sha, {file.rfilename: file.size for file in files}, checksums)


def timeout() -> float:
    """Return how many seconds a request may stall. The cap keeps a long timeout from delaying the error message."""
    return float(min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT))


def deadline_for(nbytes: int) -> float:
    """Return the total number of seconds that a request for this many bytes may take."""
    return _TIMEOUTS_PER_DEADLINE * timeout() + nbytes / _MIN_BYTES_PER_SECOND


def check_token() -> None:
    """Reject a malformed token before it is used, because the HTTP library would print it in an error."""
    with suppress(UnicodeError):  # the token file is in UTF-16
        if re.fullmatch("[ -~]*", get_token() or ""):
            return
    raise CannotCheckError(f"The Hub token contains a control or non-ASCII character. Copy it again. {_LOG_IN}")


def call_with_retries(name: HubName, request: Callable[[], T], deadline: float, attempts: int = ATTEMPTS) -> T:
    """Run `request`, and retry it after temporary failures. `deadline` limits each attempt, in seconds."""
    failures = (httpx.HTTPError, httpx.InvalidURL, OSError, BadResponse, _DeadlinePassed, errors.EntryNotFoundError)
    attempt = 1
    while True:
        try:
            return _run_with_deadline(name, request, deadline)
        except failures as raised:
            # hf_hub_download wraps the real cause in an error about its cache.
            cause = raised.__cause__ if isinstance(raised, errors.LocalEntryNotFoundError) else None
            error = cause or raised
            if attempt == attempts or not _is_temporary(error):
                raise _error_for_user(name, error, attempt) from None
            time.sleep(_retry_delay(error, attempt))
            attempt += 1


def _run_with_deadline(name: HubName, request: Callable[[], T], deadline: float) -> T:
    """Run `request` in a thread, and abandon the thread at the deadline.

    Meanwhile, log that the run is still waiting, because huggingface_hub can wait silently for minutes.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    waited = 0.0
    until = min(_FIRST_NOTICE, deadline)
    while not wait([outcome], until - waited).done:
        if until == deadline:
            hint = "Check the network and any proxy"
            raise _DeadlinePassed(f"a response was still not complete after {until:.0f} s. {hint}")
        logging.getLogger("eagle3_spec").warning("Still waiting for %s from the Hub, after %d s.", name.repo, until)
        waited = until
        until = min(until + _NOTICE_INTERVAL, deadline)
    return outcome.result()


def _http_status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_temporary(error: BaseException) -> bool:
    status = _http_status(error) or 0
    return status in (408, 429) or status >= 500 or isinstance(error, httpx.TransportError | BadResponse)


def _retry_delay(error: BaseException, attempt: int) -> float:
    retry_after = error.response.headers.get("Retry-After", "") if isinstance(error, errors.HfHubHTTPError) else ""
    delay = int(retry_after) if retry_after.isdecimal() else _FIRST_RETRY_DELAY * 2 ** (attempt - 1)
    return float(min(delay, _MAX_RETRY_DELAY))


def _error_for_user(name: HubName, error: BaseException, attempts: int) -> Eagle3SpecError:
    if isinstance(error, errors.GatedRepoError):
        return CannotCheckError(f"{name.repo} is gated. Ask for access on its Hub page. {_LOG_IN}")
    if isinstance(error, errors.RevisionNotFoundError):
        return SourceError(f"{name.repo} has no revision {name.revision}. Give a branch, a tag or a commit.")
    status = _http_status(error)
    is_rejected = status in (401, 403)
    # A rejected org/name counts as missing, because it may be a mistyped local path.
    is_missing = isinstance(error, errors.RepositoryNotFoundError) or status == 404 or (name.bare and is_rejected)
    if is_missing and not isinstance(error, errors.EntryNotFoundError):
        not_local = "does not exist as a path, and " if name.bare else ""
        hint = "Check the name. If the repository is private, log in with `hf auth login`, or set HF_TOKEN."
        return SourceError(f"{name.repo} {not_local}was not found on the Hub. {hint}")
    if is_rejected:
        return CannotCheckError(f"The Hub refused access to {name.repo} (HTTP {status}). {_LOG_IN}")
    tried = f" after {attempts} attempts" if attempts > 1 else ""
    not_local = " There is no local path of that name either." if name.bare else ""
    return CannotCheckError(f"Could not read {name.repo} from the Hub{tried}: {_cause_and_hint(error)}.{not_local}")


def redacted_first_line(error: BaseException) -> str:
    """Return the first line of an error, without the token and without any password or signature in a URL."""
    text = str(error)
    if token := get_token():
        text = text.replace(token, "…")
    first_line = next(iter(text.splitlines()), "")
    return clip(re.sub(r"(?<=://)[^/\s]*@|(?<=\?)\S+=[^\s)]*", "…", first_line))


def _cause_and_hint(error: BaseException) -> str:
    detail = redacted_first_line(error)
    status = _http_status(error)
    if status == 429:
        return "the rate limit was reached (HTTP 429). Try again later, or log in for a higher limit"
    if status:
        return f"the server answered HTTP {status}. Try again later"
    if isinstance(error, httpx.TimeoutException):
        return "the request timed out. Check the network, and try again"
    if isinstance(error, httpx.ConnectError):
        hint = "Check the network and HF_ENDPOINT, or set HF_HUB_OFFLINE=1 to use the cache"
        return f"there is no connection ({detail}). {hint}"
    if isinstance(error, httpx.TransportError):
        return f"the connection was cut ({detail}). Try again"
    if isinstance(error, BadResponse | _DeadlinePassed):
        return str(error)
    return f"{detail.rstrip('.')}. Try again, and check the disk and any proxy"
