"""The package's exceptions. Each stands for one exit status."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eagle3_spec.report.validation import Report


class Eagle3SpecError(Exception):
    """The base of everything that this package raises on purpose."""

    report: Report | None
    """What was found before the exception, where a validation had begun."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class UsageError(Eagle3SpecError):
    """The call is wrong: a missing path, an unknown name or a bad argument. Exit status 2."""


class SourceError(UsageError):
    """One source does not exist, so that a run over several can go on with the others."""


class CannotCheckError(Eagle3SpecError):
    """A check could not be carried out, so the draft is neither passed nor failed. Exit status 3."""


class MissingPackageError(CannotCheckError, ImportError):
    """An optional package cannot be imported. Code that guards an import catches it as an ImportError."""


class InvalidCheckpointError(Eagle3SpecError):
    """The checkpoint is broken, and the caller needed a sound one. Exit status 1."""
