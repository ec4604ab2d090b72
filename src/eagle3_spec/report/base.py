"""What the result models share."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

from eagle3_spec.wording import encodable

Text = Annotated[str, BeforeValidator(lambda value: encodable(value) if isinstance(value, str) else value)]


class Record(BaseModel):
    # Validators are built on first use, which keeps start-up short.
    model_config = ConfigDict(frozen=True, defer_build=True)


class Result(Record):
    """What a command returns. `str()` gives the text that the command prints."""

    def __str__(self) -> str:
        from eagle3_spec.render.plain import plain_text  # it imports every result model, this one's included

        return plain_text(self)
