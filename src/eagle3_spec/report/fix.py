"""What `fix` returns."""

from typing import Literal

from pydantic import Field

from eagle3_spec.report.base import Result, Text
from eagle3_spec.report.validation import Report


class FixResult(Result):
    """What `fix` changed in its copy of a draft."""

    fix_version: Literal[1] = Field(default=1, description="The version of this format.")
    written: bool = Field(description="False for a dry run.")
    changes: list[Text] = Field(description="Each change with its reason. Empty if the copy equals the source.")
    left_out: list[Text] = Field(
        default=[], description="The files that were not copied. A folder's name ends in a slash."
    )
    report: Report = Field(description="The validation of the copy. Its source is the new folder.")
