"""Bounded retries and waits around calls to the Hub, and a clear message for each way in which they fail."""

import logging
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

from huggingface_hub import constants, errors, get_token, utils

from eagle3_spec.errors import CannotCheckError, Eagle3SpecError, SourceError
from eagle3_spec.io.sources.hubname import HubName
from eagle3_spec.wording import clip

# huggingface_hub 2 names its HTTP library, and version 1 uses httpx itself.
httpx: Any = getattr(utils, "httpx", None) or import_module("httpx")

T = TypeVar("T")

ATTEMPTS = 4
_FIRST_WAIT = 0.5
_MAX_WAIT = 10
_MAX_TIMEOUT = 20
_DEADLINE_TIMEOUTS, _SLOWEST_BYTES_A_SECOND = 3, 10_000
_FIRST_NOTICE, _LATER_NOTICES = 10.0, 30.0
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN."


class BadAnswer(Exception):
    """The server answered, but not with what was asked for. Asking again may help."""


class _TooSlow(Exception):
    """An answer keeps trickling in, so that no time-out ends it."""


def timeout() -> float:
    """For the small requests. A long time-out that is set for downloads would only delay the message."""
    return float(min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT))


def check_token() -> None:
    """Otherwise the HTTP library would quote a faulty token in its error."""
    with suppress(UnicodeError):  # a token file in UTF-16
        if re.fullmatch("[ -~]*", get_token() or ""):
            return
    raise CannotCheckError(f"The Hub token holds a control or non-ASCII character. Copy it again. {_LOG_IN}")


def deadline_for(nbytes: int) -> float:
    """The seconds that a request of about this size may take in all."""
    return _DEADLINE_TIMEOUTS * timeout() + nbytes / _SLOWEST_BYTES_A_SECOND


def _watched(name: HubName, action: Callable[[], T], deadline: float) -> T:
    """Run it in a thread, which is left behind if it overruns. The Hub's client can wait for minutes without a word."""

    def work() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    outcome: Future[T] = Future()
    threading.Thread(target=work, daemon=True).start()
    waited, until = 0.0, min(_FIRST_NOTICE, deadline)
    while not wait([outcome], until - waited).done:
        if until == deadline:
            raise _TooSlow(f"an answer was still not complete after {until:.0f} s. Check the network and any proxy")
        logging.getLogger("eagle3_spec").warning("Still waiting for %s from the Hub, after %d s.", name.repo, until)
        waited, until = until, min(until + _LATER_NOTICES, deadline)
    return outcome.result()


def call(name: HubName, action: Callable[[], T], deadline: float, attempts: int = ATTEMPTS) -> T:
    attempt = 1
    while True:
        try:
            return _watched(name, action, deadline)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, BadAnswer, _TooSlow, errors.EntryNotFoundError) as raised:
            # A download wraps the reason in an error about its cache.
            wrapped = isinstance(raised, errors.LocalEntryNotFoundError) and raised.__cause__
            error = wrapped or raised
            if attempt == attempts or not _is_transient(error):
                raise _our_error(name, error, attempt) from None
            time.sleep(_wait(error, attempt))
            attempt += 1


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_transient(error: BaseException) -> bool:
    status = _status(error) or 0
    return status in (408, 429) or status >= 500 or isinstance(error, httpx.TransportError | BadAnswer)


def _wait(error: BaseException, attempt: int) -> float:
    asked = error.response.headers.get("Retry-After", "") if isinstance(error, errors.HfHubHTTPError) else ""
    return float(min(int(asked) if asked.isdecimal() else _FIRST_WAIT * 2 ** (attempt - 1), _MAX_WAIT))


def _our_error(name: HubName, error: BaseException, attempts: int) -> Eagle3SpecError:
    status = _status(error)
    if isinstance(error, errors.GatedRepoError):
        return CannotCheckError(f"{name.repo} is gated. Ask for access on its Hub page. {_LOG_IN}")
    if isinstance(error, errors.RevisionNotFoundError):
        return SourceError(f"{name.repo} has no revision {name.revision}. Give a branch, a tag or a commit.")
    absent = isinstance(error, errors.RepositoryNotFoundError) or status == 404 or (name.bare and status in (401, 403))
    if absent and not isinstance(error, errors.EntryNotFoundError):
        where = "does not exist as a path, and was not found on the Hub" if name.bare else "was not found on the Hub"
        return SourceError(f"{name.repo} {where}. Check the name. If the repository is private: {_LOG_IN}")
    if status in (401, 403):
        return CannotCheckError(f"The Hub refused access to {name.repo} (HTTP {status}). {_LOG_IN}")
    tried = f", {attempts} times" if attempts > 1 else ""
    path = " There is no local path of that name either." if name.bare else ""
    return CannotCheckError(f"Could not read {name.repo} from the Hub{tried}: {_cause(error)}.{path}")


def redacted_first_line(error: BaseException) -> str:
    """Without the token, and without the password or the signature that an address may hold."""
    text = str(error).replace(token, "…") if (token := get_token()) else str(error)
    return clip(re.sub(r"(?<=://)[^/\s]*@|(?<=\?)\S+=[^\s)]*", "…", next(iter(text.splitlines()), "")))


def _cause(error: BaseException) -> str:
    detail = redacted_first_line(error)
    if (status := _status(error)) == 429:
        return "it limits the rate of requests (HTTP 429). Try again later, or log in for a higher limit"
    if status:
        return f"it answered HTTP {status}. Try again later"
    if isinstance(error, httpx.TimeoutException):
        return "the request timed out. Check the network, and try again"
    if isinstance(error, httpx.ConnectError):
        return f"no connection ({detail}). Check the network and HF_ENDPOINT, or set HF_HUB_OFFLINE=1 to use the cache"
    if isinstance(error, httpx.TransportError):
        return f"the connection was cut ({detail}). Try again"
    if isinstance(error, BadAnswer | _TooSlow):
        return str(error)
    return f"{detail.rstrip('.')}. Try again, and check the disk and any proxy"
