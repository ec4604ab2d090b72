"""The result of the `diff` command. A is the earlier draft, and B is the later one."""

from typing import Literal

from pydantic import Field, JsonValue

from eagle3_spec.report.base import Record, Result, Text
from eagle3_spec.report.validation import FailOn, Finding

Status = Literal["same", "changed", "shape", "only_a", "only_b"]


class SettingChange(Record):
    """A setting that has different values in the two drafts, whichever keys their configs use for it."""

    setting: str = Field(description="The setting's key in a standard config, or taps.")
    pointer: Text = Field(
        description="The setting's JSON Pointer. If the two configs use different paths, its path in a standard config."
    )
    a: JsonValue = Field(
        description="The value in A. For taps, null means the engines' default, and an object holds the config's "
        "lists of ids if they can mean more than one set of taps."
    )
    b: JsonValue = Field(description="The value in B, in the same form.")


class TensorChange(Record):
    """The change in one tensor. The values are compared, whichever dtype or file format stores them."""

    status: Status = Field(
        description="same, changed: whether the values are equal. shape: the shapes differ. only_a, only_b: only that "
        "draft has the tensor."
    )
    relative_change: float | None = Field(
        default=None,
        description="‖B − A‖ / ‖A‖, or 1 if A is all zeros and B is not. Null for a changed vocabulary map, if the "
        "change is not finite, and if the values could not be compared.",
    )
    dtype_a: str | None = Field(default=None, description="The tensor's dtype in A.")
    dtype_b: str | None = Field(default=None, description="The tensor's dtype in B.")
    shape_a: list[int] | None = Field(default=None, description="The tensor's shape in A.")
    shape_b: list[int] | None = Field(default=None, description="The tensor's shape in B.")


class VocabularyChange(Record):
    """The change in the tokens that the draft can propose."""

    kept: int = Field(description="The number of tokens that both drafts can propose.")
    moved: int = Field(description="The number of kept tokens that have a different row of lm_head in B.")
    added: int = Field(description="The number of tokens that only B can propose.")
    removed: int = Field(description="The number of tokens that only A can propose.")
    head_change: float | None = Field(
        description="The relative change of the kept tokens' rows of lm_head, measured on a sample. Each token's row "
        "in A is compared with the same token's row in B. Null if it could not be measured."
    )

    @property
    def has_changed(self) -> bool:
        """Whether any token was moved, added or removed."""
        return bool(self.moved or self.added or self.removed)


class Comparison(Result):
    """The differences between two drafts."""

    diff_version: Literal[1] = Field(default=1, description="The version of this format.")
    a: Text = Field(description="The path or name of the earlier draft, as it was given.")
    b: Text = Field(description="The path or name of the later draft, as it was given.")
    same: bool = Field(description="True if all the settings and tensors that were compared have the same values.")
    ok: bool | None = Field(
        default=None,
        description="True if no finding is at or above fail_on. Null in a result that was stored without this key.",
    )
    fail_on: FailOn = Field(default="error", description="The lowest severity that fails the comparison.")
    config: list[SettingChange] = Field(description="The settings whose values differ.")
    tensors: dict[Text, TensorChange] = Field(
        description="Every tensor of either draft, by its standard name. A fused tensor is split into its parts."
    )
    vocabulary: VocabularyChange | None = Field(
        description="The change in the draft vocabulary. Null unless both drafts have a usable vocabulary."
    )
    findings: list[Finding] = Field(description="What probably went wrong between A and B. Errors come first.")
    not_compared: list[Text] = Field(description="What could not be compared, and why.")
