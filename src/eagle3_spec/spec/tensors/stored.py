"""A stored tensor, as a file's header describes it."""

import math
from dataclasses import dataclass

# Every container reports its plain types by their safetensors names. A packed type has its format's name.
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

# GGUF's block types, each with the places of its float16 scales among a block's 16-bit words.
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
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    offset: int
    """The first element's position in the file, in bytes."""
    strides: tuple[int, ...] | None = None
    """In elements. None where the elements lie in row order without gaps."""
    block: tuple[int, int] | None = None
    """For a packed matrix: so many values of a row take so many bytes. `shape` then counts values."""
    scales: tuple["StoredTensor", ...] = ()
    """The other tensors that its values depend on, if they are all there and fit: the scale comes first."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        values, size = self.block or (8, BITS[self.dtype])
        return self.elements * size // values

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

    @property
    def is_quantised(self) -> bool:
        return self.block is not None or self.dtype in FP8


def float_code(dtype: str | None) -> str:
    """The safetensors name for a config's dtype. A draft that states none is taken to have 16 bits."""
    return next((code for code, name in FLOATS.items() if name == dtype), "BF16")
