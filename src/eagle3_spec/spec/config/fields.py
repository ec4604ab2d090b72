"""The types of config fields. Each type accepts the same values in pydantic as in the exported JSON Schema."""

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
    """Accept 4096.0 as an integer, as JSON Schema does. transformers rejects it, so `number-type` reports it."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _exactly(expected: bool) -> AfterValidator:
    """Return a validator that accepts only one boolean. Literal[False] would also accept 0, unlike JSON Schema."""

    def check(value: bool) -> bool:
        if value is not expected:
            raise ValueError(str(expected).lower())
        return value

    return AfterValidator(check)


WHOLE_FLOATS = BeforeValidator(_whole_float_as_int)

Integer = Annotated[int, Field(ge=-MAX_SIZE, le=MAX_SIZE), WHOLE_FLOATS]
Count = Annotated[int, Field(ge=0, le=MAX_SIZE), WHOLE_FLOATS]
Size = Annotated[int, Field(ge=1, le=MAX_SIZE), WHOLE_FLOATS]
LayerCount = Annotated[int, Field(ge=1, le=MAX_LAYERS), WHOLE_FLOATS]
AuxCount = Annotated[int, Field(ge=1, le=MAX_AUX_STATES), WHOLE_FLOATS]
One = Annotated[int, Field(ge=1, le=1), WHOLE_FLOATS]
AtMostOne = Annotated[int, Field(ge=0, le=1), WHOLE_FLOATS]
Three = Annotated[int, Field(ge=3, le=3), WHOLE_FLOATS]

Positive = Annotated[float, Field(gt=0, le=1e15)]
NonNegative = Annotated[float, Field(ge=0, le=1e15)]
RopeBase = Annotated[float, Field(gt=1, le=1e15)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]

AlwaysFalse = Annotated[bool, Field(json_schema_extra={"const": False}), _exactly(False)]
AlwaysTrue = Annotated[bool, Field(json_schema_extra={"const": True}), _exactly(True)]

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


def description_of(model: type[ConfigModel], name: str) -> str:
    return str(model.model_fields[name].description)
