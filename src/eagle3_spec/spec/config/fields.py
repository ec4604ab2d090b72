"""Field types that mean the same to pydantic and to JSON Schema."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from eagle3_spec.report.base import DEFER_BUILD

MAX_SIZE = 2**31 - 1
MAX_LAYERS = 256
MAX_AUX_STATES = 1024
DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}


class ConfigModel(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, defer_build=DEFER_BUILD, protected_namespaces=())


def _whole_float_as_int(value: Any) -> Any:
    # To JSON Schema 4096.0 is an integer. transformers disagrees, which a rule reports.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _only(wanted: bool) -> AfterValidator:
    # Literal[False] would let 0 through, which JSON Schema does not.
    def check(value: bool) -> bool:
        if value is not wanted:
            raise ValueError(str(wanted).lower())
        return value

    return AfterValidator(check)


WHOLE = BeforeValidator(_whole_float_as_int)

Integer = Annotated[int, Field(ge=-MAX_SIZE, le=MAX_SIZE), WHOLE]
Count = Annotated[int, Field(ge=0, le=MAX_SIZE), WHOLE]
Size = Annotated[int, Field(ge=1, le=MAX_SIZE), WHOLE]
LayerCount = Annotated[int, Field(ge=1, le=MAX_LAYERS), WHOLE]
AuxCount = Annotated[int, Field(ge=1, le=MAX_AUX_STATES), WHOLE]
One = Annotated[int, Field(ge=1, le=1), WHOLE]
AtMostOne = Annotated[int, Field(ge=0, le=1), WHOLE]
Three = Annotated[int, Field(ge=3, le=3), WHOLE]

Positive = Annotated[float, Field(gt=0, le=1e15)]
NonNegative = Annotated[float, Field(ge=0, le=1e15)]
Base = Annotated[float, Field(gt=1, le=1e15)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]

Off = Annotated[bool, Field(json_schema_extra={"const": False}), _only(False)]
On = Annotated[bool, Field(json_schema_extra={"const": True}), _only(True)]

Names = Annotated[list[str], Field(min_length=1, max_length=16)]
TokenIds = Annotated[list[Integer], Field(max_length=1024)]
LayerIds = Annotated[list[Count], Field(max_length=MAX_AUX_STATES)]
ThreeLayerIds = Annotated[list[Count], Field(min_length=3, max_length=3)]
Sections = Annotated[list[Count], Field(max_length=16)]
Factors = Annotated[list[Positive], Field(max_length=4096)]
LayerTypes = Annotated[list[Literal["full_attention", "sliding_attention"]], Field(max_length=MAX_LAYERS)]
FullLayerTypes = Annotated[list[Literal["full_attention"]], Field(max_length=MAX_LAYERS)]

Activation = Literal["silu", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu"]
Dtype = Literal["bfloat16", "float16", "float32", "float64", "half", "float", "double"]
RopeType = Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "mrope"]


def optional(description: str, default: Any = None) -> Any:
    return Field(default=default, description=description)


def required(description: str) -> Any:
    return Field(description=description)
