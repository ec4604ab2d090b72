"""A Hub repository as a Source, pinned to one commit."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from eagle3_spec.errors import CannotCheckError, SourceError
from eagle3_spec.io.sources.base import Range, Source
from eagle3_spec.io.sources.hubcache import CachedFiles, cache_folder
from eagle3_spec.io.sources.hubcalls import ATTEMPTS, BadAnswer, T, call, check_token, deadline_for, timeout
from eagle3_spec.io.sources.hublisting import list_files
from eagle3_spec.io.sources.hubname import HubName
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.io.threads import thread_pool

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
# The first read of a file fetches this much, which holds most headers and configs whole.
_HEAD_BYTES = 32 * 1024
_MAX_UNRANGED_BYTES = 64_000_000
_MAX_REMEMBERED_BYTES = 2**20
_MAX_GAP_BYTES, _MAX_GROUP_BYTES, _REQUESTS_AT_ONCE = 2**17, 2**22, 8
_DOWNLOAD_ATTEMPTS = 2  # the Hub's client has retries of its own


class _RangeIgnored(Exception):
    """The server began to send a whole weights file."""


def open_hub(name: HubName, may_download: bool) -> Source:
    return _offline(name) if constants.HF_HUB_OFFLINE else HubSource(name, may_download)


def _offline(name: HubName) -> Source:
    commit = name.revision
    with suppress(OSError):
        commit = (cache_folder(name) / "refs" / name.revision).read_text().strip()
    source = LocalSource(cache_folder(name) / "snapshots" / commit)
    if not any(source.folder.glob("*")):
        path = " It is no local path either." if name.bare else ""
        raise CannotCheckError(f"{name.repo} is not in the Hub's cache, and offline mode (HF_HUB_OFFLINE) is on.{path}")
    source.revision, source.partial = commit, True
    return source


class HubSource(Source):
    revision: str

    def __init__(self, name: HubName, may_download: bool) -> None:
        self._name, self._may_download = name, may_download
        check_token()
        self.revision, self._sizes, checksums = call(name, partial(list_files, name), deadline_for(0))
        self._cache = CachedFiles(name, self.revision, checksums)
        self._heads: dict[str, bytes] = {}
        self._failure: CannotCheckError | None = None
        # A trial of `fix` reads the maps and the sampled rows again.
        self._fetch_small = lru_cache(maxsize=64)(self._fetch)

    @property
    def names(self) -> list[str]:
        return sorted(name for name in self._sizes if "/" not in name)

    def tree(self) -> tuple[list[str], list[str]]:
        return sorted(self._sizes), []

    def changed_files(self) -> list[str]:
        return self._cache.changed_files()

    def _is_cached(self, name: str) -> bool:
        if not self._cache.has(name):
            return False
        if self._may_download:  # a check of the headers reads a few bytes, so it does not hash the whole file
            self._cache.verify(name)
        return True

    def size(self, name: str) -> int:
        if self._sizes[name] is None and not self._is_cached(name):  # mirrors may list no sizes
            self._head(name)
        return self._cache.size(name) if self._is_cached(name) else self._sizes[name] or 0

    def read(self, name: str, start: int, length: int) -> bytes:
        if not length:
            return b""
        if not self._is_cached(name):
            head = self._head(name)
            if start + length <= len(head):
                return head[start : start + length]
            fetch = self._fetch_small if length <= _MAX_REMEMBERED_BYTES else self._fetch
            if (data := fetch(name, start, length)) is not None:
                return data
        return self._cache.read(name, start, length)

    def read_ranges(self, name: str, ranges: list[Range]) -> Iterator[bytes]:
        """Ranges that lie close together share a request, and several requests run at once."""
        self.read(name, 0, 1)  # if the server ignores ranges, that shows here, once
        if self._is_cached(name):
            return self._cache.read_ranges(name, ranges)

        def fetch(group: list[Range]) -> dict[Range, bytes]:
            first = group[0][0]
            data = self.read(name, first, max(stop for _, stop in group) - first)
            return {(start, stop): data[start - first : stop - first] for start, stop in group}

        with thread_pool(_REQUESTS_AT_ONCE) as pool:
            found = {place: data for part in pool.map(fetch, _grouped(ranges)) for place, data in part.items()}
        return map(found.__getitem__, ranges)

    def _head(self, name: str) -> bytes:
        if name not in self._heads:
            self._heads[name] = self._fetch(name, 0, _HEAD_BYTES) or b""
        return self._heads[name]

    def _fetch(self, name: str, start: int, length: int) -> bytes | None:
        """None if the file had to be downloaded instead."""
        if self._is_cached(name):
            return None
        try:
            return self._call(partial(self._request, name, start, length), deadline_for(length))
        except _RangeIgnored:
            if not self._may_download:
                cause = f"The server ignores Range requests, so {name} cannot be read without downloading all of it."
                hint = "Pass --depth values to download it, or use another HF_ENDPOINT."
                raise CannotCheckError(f"{cause} {hint}") from None
        self.path(name)
        return None

    def _request(self, name: str, start: int, length: int) -> bytes:
        url = hf_hub_url(self._name.repo, name, revision=self.revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, timeout=timeout(), follow_redirects=True) as response:
            if response.status_code == 416 and start == 0:  # an empty file has no first byte
                self._sizes[name] = 0
                return b""
            hf_raise_for_status(response)
            if response.status_code == 206:
                return self._partial(name, response, start, length)
            sent, kind = response.headers.get("Content-Length"), response.headers.get("Content-Type", "")
            listed = self._sizes[name] if "Content-Encoding" not in response.headers else None
            if "html" in kind or (sent and listed is not None and sent != str(listed)):
                raise BadAnswer(f"it sent something other than {name}, such as an HTML page. Check any proxy")
            if not name.endswith(".json"):
                raise _RangeIgnored
            whole = _body(response, _MAX_UNRANGED_BYTES + 1)
            self._sizes[name] = len(whole)
            return whole[start : start + length]

    def _partial(self, name: str, response: Any, start: int, length: int) -> bytes:
        match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if match is None or int(match[1]) != start or self._sizes[name] not in (None, int(match[3])):
            raise BadAnswer(f"it sent another range of {name} than was asked for. Check any proxy")
        self._sizes[name] = int(match[3])
        expected = min(length, int(match[3]) - start)
        if len(data := _body(response, expected)) < expected:
            raise BadAnswer(f"the connection was cut within {name}. Try again")
        return data

    def chunks(self, name: str, start: int, stop: int) -> Iterator[memoryview]:
        self.path(name)  # one download is much quicker than thousands of range requests
        return self._cache.chunks(name, start, stop)

    def path(self, name: str) -> Path:
        if not self._is_cached(name):
            # With the config and any index beside it, the cached copy can be checked offline.
            folder = re.escape(name[: name.rfind("/") + 1])
            companions = [
                other for other in self._sizes if re.fullmatch(rf"{folder}(config|[^/]*\.index)\.json", other)
            ]
            for file in (*companions, name):
                self._call(
                    partial(self._cache.download, file, self._heads.get(file, b"")), math.inf, _DOWNLOAD_ATTEMPTS
                )
        self._cache.verify(name)
        return self._cache.path(name)

    def _call(self, action: Callable[[], T], deadline: float, attempts: int = ATTEMPTS) -> T:
        """Remember a failure, so that later rules get it without another round of retries."""
        if self._failure is None:
            try:
                return call(self._name, action, deadline, attempts)
            except CannotCheckError as error:
                self._failure = error
            except SourceError:  # the repository has been listed, so it is there
                self._failure = CannotCheckError(f"The Hub lists a file of {self._name.repo} that it does not serve.")
        raise self._failure


def _grouped(ranges: list[Range]) -> list[list[Range]]:
    groups: list[list[Range]] = []
    for start, stop in sorted(set(ranges)):
        if not groups or start - groups[-1][-1][1] > _MAX_GAP_BYTES or stop - groups[-1][0][0] > _MAX_GROUP_BYTES:
            groups.append([])
        groups[-1].append((start, stop))
    return groups


def _body(response: Any, limit: int) -> bytes:
    data = bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) > limit:
            break
    return bytes(data[:limit])
