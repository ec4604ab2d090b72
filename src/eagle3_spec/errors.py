"""The package's exceptions, and the exit status of the command for each."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eagle3_spec.report.validation import Report

EXIT_PASSED = 0
EXIT_FAILED = 1
EXIT_USAGE_ERROR = 2
EXIT_COULD_NOT_CHECK = 3


class Eagle3SpecError(Exception):
    """The base class of every exception that this package raises on purpose."""

    exit_status = EXIT_COULD_NOT_CHECK
    report: Report | None
    """What was found before the exception, if a validation had started."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class UsageError(Eagle3SpecError):
    """The call is wrong: a path does not exist, a name is unknown, or an argument is invalid. Exit status 2."""

    exit_status = EXIT_USAGE_ERROR


class SourceError(UsageError):
    """One source does not exist. A run over several sources continues with the others."""


class CannotCheckError(Eagle3SpecError):
    """A check could not be completed, so the draft has neither passed nor failed. Exit status 3."""


class MissingPackageError(CannotCheckError, ImportError):
    """An optional package cannot be imported. This is also an ImportError, so the usual guard catches it."""


class InvalidCheckpointError(Eagle3SpecError):
    """The checkpoint is broken, and the call needs a valid one. Exit status 1."""

    exit_status = EXIT_FAILED
