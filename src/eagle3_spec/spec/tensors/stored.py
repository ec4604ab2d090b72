"""A stored tensor, as a file's header describes it."""

import math
from dataclasses import dataclass

# Every container reports its types by their safetensors names.
BITS = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("I16", "U16", "F16", "BF16"), 16),
    **dict.fromkeys(("I32", "U32", "F32"), 32),
    **dict.fromkeys(("I64", "U64", "F64", "C64"), 64),
    **{"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6},
}
FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
FP8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
FP8 |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
INTEGERS = {f"{sign[0].upper()}{bits}": f"{sign}{bits}" for sign in ("int", "uint") for bits in (8, 16, 32, 64)}
TORCH_NAMES = {**FLOATS, **FP8, **INTEGERS, "BOOL": "bool", "C64": "complex64", "F8_E8M0": "float8_e8m0fnu"}

FLOAT16_MAX = 65504
MAX_TENSORS = 100_000


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    offset: int
    """The first element's position in the file, in bytes."""
    strides: tuple[int, ...] | None = None
    """In elements. None where the elements lie in row order without gaps."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * BITS[self.dtype] // 8

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        if self.strides is None:
            return self.nbytes
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * BITS[self.dtype] // 8

    @property
    def type_name(self) -> str:
        return TORCH_NAMES.get(self.dtype, self.dtype)


def float_code(dtype: str | None) -> str:
    """The safetensors name for a config's dtype. A draft that states none is taken to have 16 bits."""
    return next((code for code, name in FLOATS.items() if name == dtype), "BF16")
