"""What `launch` returns."""

from typing import Literal

from pydantic import Field

from eagle3_spec.report.base import Result, Text


class Launch(Result):
    """The command that makes one engine serve a draft as it was trained, or the reasons why there is none."""

    launch_version: Literal[1] = Field(default=1, description="The version of this format.")
    engine: str = Field(description="The engine's name.")
    version: str = Field(description="The engine's release, or the commit whose source was read.")
    command: Text | None = Field(description="One shell line. Null if there are obstacles.")
    obstacles: list[Text] = Field(description="The problems that no launch flag can fix.")
    notes: list[Text] = Field(description="What to know before running the command.")
