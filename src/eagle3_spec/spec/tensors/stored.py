"""`StoredTensor`, which describes a tensor in a weights file, and the data types that a tensor can have."""

import math
from dataclasses import dataclass

# Plain types have their safetensors names, whatever file they come from. Packed types, such as Q4_0, are not listed.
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

# GGUF's block types. Each has the indices of its float16 scales, if a block is read as a list of 16-bit words.
GGUF_SCALES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"), (0,)),
    **dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 1)),
    **{"Q2_K": (-2, -1), "Q3_K": (-1,), "Q6_K": (-1,)},
}

FLOAT16_MAX = 65504
MAX_TENSORS = 100_000


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor as the header of its file describes it, without its values."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    offset: int
    """The first element's position in the file, in bytes."""
    strides: tuple[int, ...] | None = None
    """The strides, in elements. None if the tensor is contiguous and row-major."""
    block: tuple[int, int] | None = None
    """For a packed matrix, a number of values and the number of bytes that hold them. `shape` counts values."""
    scales: tuple["StoredTensor", ...] = ()
    """For a packed matrix, its scale, and then its second scale or zero point. Empty if one is missing or invalid."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        block_values, block_bytes = self.block or (8, BITS[self.dtype])  # 8 values of N bits take N bytes
        return self.elements * block_bytes // block_values

    @property
    def span(self) -> int:
        """The number of bytes from the start of the first element to the end of the last."""
        if self.strides is None:
            return self.nbytes
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * BITS[self.dtype] // 8

    @property
    def type_name(self) -> str:
        return TORCH_NAMES.get(self.dtype, self.dtype)

    @property
    def is_quantised(self) -> bool:
        return self.block is not None or self.dtype in FP8


def float_code(dtype: str | None) -> str:
    """Return the safetensors name for a config's dtype, or BF16 if the config sets none."""
    return next((code for code, name in FLOATS.items() if name == dtype), "BF16")
