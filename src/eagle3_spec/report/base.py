"""The base classes of the result models."""

from typing import Annotated

from pydantic import VERSION, BaseModel, BeforeValidator, ConfigDict

from eagle3_spec.wording import encodable

# Building each validator on first use keeps start-up short. Before pydantic 2.14, that was not thread-safe.
DEFER_BUILD = tuple(map(int, VERSION.split(".")[:2])) >= (2, 14)

# A string that may come from a user's file, and so may contain characters that UTF-8 cannot encode.
Text = Annotated[str, BeforeValidator(lambda value: encodable(value) if isinstance(value, str) else value)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=DEFER_BUILD)


class Result(Record):
    """What a command returns. `str()` gives the text that the command prints."""

    def __str__(self) -> str:
        from eagle3_spec.render.plain import plain_text  # that module imports this one

        return plain_text(self)
