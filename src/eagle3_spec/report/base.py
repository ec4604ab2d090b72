"""What the result models share."""

from typing import Annotated

from pydantic import VERSION, BaseModel, BeforeValidator, ConfigDict

from eagle3_spec.wording import encodable

# Building a validator on first use keeps start-up short. Before pydantic 2.14, two threads that do so break the model.
DEFER_BUILD = tuple(map(int, VERSION.split(".")[:2])) >= (2, 14)

Text = Annotated[str, BeforeValidator(lambda value: encodable(value) if isinstance(value, str) else value)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=DEFER_BUILD)


class Result(Record):
    """What a command returns. `str()` gives the text that the command prints."""

    def __str__(self) -> str:
        from eagle3_spec.render.plain import plain_text  # it imports every result model, this one's included

        return plain_text(self)
