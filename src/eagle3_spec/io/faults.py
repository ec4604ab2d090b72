"""Faults that concern a file itself, such as a truncated download, and not the draft in it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from eagle3_spec.report.validation import Severity
from eagle3_spec.wording import count, size

# Each is the slug of the rule that reports it.
_AnyFile = Literal["file-unreadable", "file-placeholder", "limit-exceeded", "config-syntax", "duplicate-key"]
_Weights = Literal["file-truncated", "file-corrupt", "unsafe-pickle", "shard-index", "stray-weights"]
FaultKind = Literal["config-missing", "weights-missing", "gguf-tokenizer"] | _AnyFile | _Weights

FETCH_AGAIN = "Download or export the file again."
EXPORT_HINT = "Export the draft with its trainer's export command, and validate the folder that it writes."
SNIFF_BYTES = 256


@dataclass(eq=False)
class FileFault(Exception):
    """A fault in a file. It is raised if reading cannot go on, and collected if it can."""

    kind: FaultKind
    file: str | None
    message: str
    hint: str
    _: KW_ONLY
    line: int | None = None
    pointer: str | None = None
    tensors: Sequence[str] = ()
    severity: Severity = "error"
    fatal: bool = True
    """False if the engines' loaders get past it."""

    def __str__(self) -> str:
        return self.message


class UnsupportedFile(Exception):
    """A container that may be sound, but that this package cannot read."""


def corrupt(file: str, reason: str) -> FileFault:
    return FileFault("file-corrupt", file, f"{file} is damaged: {reason}.", FETCH_AGAIN)


def truncated(file: str, actual: int, needed: int, exact: bool = True) -> FileFault:
    missing = f"{'' if exact else 'at least '}{count(needed - actual, 'byte')}"
    message = f"{file} is truncated: it has {count(actual, 'byte')}, with {missing} missing."
    return FileFault("file-truncated", file, message, f"A download or copy was cut short. {FETCH_AGAIN}")


def unreadable(file: str, reason: str | None) -> FileFault:
    hint = "Check its permissions. If it was copied from the Hub's cache, copy with `cp -L` to follow the links."
    return FileFault("file-unreadable", file, f"{file} cannot be read: {reason}.", hint)


def over_limit(file: str, what: str, limit: str) -> FileFault:
    hint = "No real draft comes near this limit. Check that this is the right file."
    return FileFault("limit-exceeded", file, f"{file} {what}, past the limit of {limit}.", hint)


def check_size(file: str, what: str, nbytes: int, limit: int) -> None:
    if nbytes > limit:
        raise over_limit(file, f"{what} {size(nbytes)}", f"{limit // 10**6} MB")


def check_placeholder(file: str, head: bytes) -> None:
    """Raise for what a failed clone or download leaves under the name of the real file."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        what, hint = "is empty", FETCH_AGAIN
    elif text.startswith(b"version https://git-lfs"):
        what, hint = "is a Git LFS pointer, not the file itself", "Run `git lfs pull`, or use `hf download`."
    elif text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml")):
        what = "is an HTML or XML page, probably a server's error or login page"
        hint = "Download the file again: log in first, and use its /resolve/ address, not /blob/."
    else:
        return
    raise FileFault("file-placeholder", file, f"{file} {what}.", hint)
