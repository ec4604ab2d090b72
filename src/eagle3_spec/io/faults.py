"""Problems with a file itself, such as a truncated download, as opposed to problems with the draft in it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from eagle3_spec.report.validation import Severity
from eagle3_spec.wording import count, size

# Each kind is the name of the rule that reports it.
_AnyFileKind = Literal["file-unreadable", "file-placeholder", "limit-exceeded", "config-syntax", "duplicate-key"]
_WeightsKind = Literal["file-truncated", "file-corrupt", "unsafe-pickle", "shard-index", "stray-weights"]
FaultKind = Literal["config-missing", "weights-missing", "gguf-tokenizer"] | _AnyFileKind | _WeightsKind

FETCH_AGAIN = "Download or export the file again."
EXPORT_HINT = (
    "Export the draft with its trainer's export command, and validate the folder that it writes. Only SpecForge's "
    "training_state.pt can be checked as it is, and `eagle3-spec fix` exports it."
)
SNIFF_BYTES = 256  # enough of a file's start to recognise its type


@dataclass(eq=False)
class FileFault(Exception):
    """A problem with a file. A reader raises it if it cannot continue, and otherwise adds it to a list."""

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
    """False if the engines load the file despite this problem."""

    def __str__(self) -> str:
        return self.message


class UnsupportedFile(Exception):
    """A weights file that may be valid, but that uses a format or a feature that this package cannot read."""


def corrupt(file: str, reason: str) -> FileFault:
    return FileFault("file-corrupt", file, f"{file} is damaged: {reason}.", FETCH_AGAIN)


def truncated(file: str, actual: int, needed: int, exact: bool = True) -> FileFault:
    """Describe a file of `actual` bytes that should have `needed`. Unless `exact`, `needed` is a lower bound."""
    missing = f"{'' if exact else 'at least '}{count(needed - actual, 'byte')}"
    message = f"{file} is truncated: it has {count(actual, 'byte')}, with {missing} missing."
    return FileFault("file-truncated", file, message, f"{FETCH_AGAIN} The download or copy was interrupted.")


def unreadable(file: str, reason: str | None) -> FileFault:
    hint = "Check the file's permissions. When you copy from the Hub's cache, use `cp -L` to follow the links."
    return FileFault("file-unreadable", file, f"{file} cannot be read: {reason}.", hint)


def over_limit(file: str, problem: str, limit: str) -> FileFault:
    hint = "Check that this is the right file. No real draft comes near this limit."
    return FileFault("limit-exceeded", file, f"{file} {problem}, which exceeds the limit of {limit}.", hint)


def check_size(file: str, problem: str, nbytes: int, limit: int) -> None:
    if nbytes > limit:
        raise over_limit(file, f"{problem} {size(nbytes)}", f"{limit // 10**6} MB")


def check_placeholder(file: str, first_bytes: bytes) -> None:
    """Check that the file is not an empty file, an LFS pointer or a web page left by a failed clone or download."""
    text = first_bytes.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not first_bytes:
        problem = "is empty"
        hint = FETCH_AGAIN
    elif text.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not the file itself"
        hint = "Run `git lfs pull`, or use `hf download`."
    elif text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml")):
        problem = "is an HTML or XML page, probably a server's error or login page"
        hint = "Log in and download the file again. Use its /resolve/ URL, not its /blob/ URL."
    else:
        return
    raise FileFault("file-placeholder", file, f"{file} {problem}.", hint)
