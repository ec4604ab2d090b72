"""Exit statuses. They are the same in every format."""

from typing import TYPE_CHECKING

from eagle3_spec.errors import Eagle3SpecError, InvalidCheckpointError, UsageError

if TYPE_CHECKING:
    from eagle3_spec.report.validation import Report

PASSED, FAILED, USAGE_ERROR, COULD_NOT_CHECK = 0, 1, 2, 3


def of_error(error: Eagle3SpecError) -> int:
    if isinstance(error, UsageError):
        return USAGE_ERROR
    return FAILED if isinstance(error, InvalidCheckpointError) else COULD_NOT_CHECK


def of_reports(reports: list["Report"]) -> int:
    """A draft that is known to be broken outranks one that could not be checked."""
    if any(report.failures for report in reports):
        return FAILED
    return PASSED if all(report.ok for report in reports) else COULD_NOT_CHECK
