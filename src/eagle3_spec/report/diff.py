"""What `diff` returns."""

from typing import Literal

from pydantic import Field, JsonValue

from eagle3_spec.report.base import Record, Result, Text
from eagle3_spec.report.validation import FailOn, Finding

Status = Literal["same", "changed", "shape", "only_a", "only_b"]


class SettingChange(Record):
    """A setting whose meaning differs, however each config spells it."""

    setting: str = Field(description="Its name: a key of the flat layout, or taps.")
    pointer: Text = Field(description="Its JSON Pointer: where both configs have it, or else in the flat layout.")
    a: JsonValue = Field(
        description="What it means in A. For taps, null stands for the engines' default, and an object holds ids that "
        "have more than one reading."
    )
    b: JsonValue = Field(description="What it means in B.")


class TensorChange(Record):
    """One tensor of either draft. Values are compared, whatever type or container holds them."""

    status: Status = Field(description="shape: the shapes differ. only_a, only_b: the other draft lacks it.")
    relative_change: float | None = Field(
        default=None,
        description="‖B − A‖ / ‖A‖, or 1 if A is all zeros. Null for a changed vocabulary map, for values that are not "
        "finite, and where nothing could be compared.",
    )
    dtype_a: str | None = Field(default=None, description="The type that A stores it in.")
    dtype_b: str | None = Field(default=None, description="The type that B stores it in.")
    shape_a: list[int] | None = Field(default=None, description="Its shape in A.")
    shape_b: list[int] | None = Field(default=None, description="Its shape in B.")


class VocabularyChange(Record):
    """How the tokens that the draft can propose have moved."""

    kept: int = Field(description="The tokens that both drafts can propose.")
    moved: int = Field(description="Those of them that B has in another row of the head.")
    added: int = Field(description="The tokens that only B can propose.")
    removed: int = Field(description="The tokens that only A can propose.")
    head_change: float | None = Field(description="The relative change of a sample of the kept tokens' own rows.")


class Comparison(Result):
    """The differences between two drafts."""

    diff_version: Literal[1] = Field(default=1, description="The version of this format.")
    a: Text = Field(description="The earlier draft, as it was given.")
    b: Text = Field(description="The later draft, as it was given.")
    same: bool = Field(description="In what was compared, no setting differs in meaning and no tensor in value.")
    ok: bool | None = Field(
        default=None,
        description="No finding is at or above fail_on. Null in a result that was stored without this key.",
    )
    fail_on: FailOn = Field(default="error", description="The lowest severity that fails the comparison.")
    config: list[SettingChange] = Field(description="The settings that differ in meaning.")
    tensors: dict[Text, TensorChange] = Field(description="By their names in the tensor table. Fused ones are split.")
    vocabulary: VocabularyChange | None = Field(description="Null unless both drafts have a usable vocabulary.")
    findings: list[Finding] = Field(description="What has probably gone wrong between A and B. Errors come first.")
    not_compared: list[Text] = Field(description="What could not be compared, and why.")
