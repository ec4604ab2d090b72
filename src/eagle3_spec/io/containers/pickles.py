"""Read the pickle of a torch.save file by interpreting its opcodes, without importing or calling anything."""

import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, BinaryIO

from eagle3_spec.spec.tensors.stored import BITS, INTEGERS, MAX_TENSORS, TORCH_NAMES

MAX_PICKLE_BYTES = 16_000_000
_MAX_OPCODES = 40 * MAX_TENSORS
_MAX_STACK = 4 * MAX_TENSORS
_MAX_RANK = 16

_STORAGES = {"BFloat16": "BF16", "Half": "F16", "Float": "F32", "Double": "F64", "ComplexFloat": "C64"}
_STORAGES |= {"Long": "I64", "Int": "I32", "Short": "I16", "Char": "I8", "Byte": "U8", "Bool": "BOOL"}
_DTYPES = {
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
    **{f"torch.{name}": dtype for dtype, name in TORCH_NAMES.items()},
    "torch.storage.UntypedStorage": "U8",
}
_ORDERED_DICT = "collections.OrderedDict"
_TENSOR_V1, _TENSOR_V2, _TENSOR_V3 = (f"torch._utils._rebuild_tensor{suffix}" for suffix in ("", "_v2", "_v3"))
# Each of these functions returns the tensor that is its first argument.
_WRAPPERS = tuple(
    f"torch._utils._rebuild_{name}" for name in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
)
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
_META = "torch._utils._rebuild_meta_tensor_no_storage"
# Training checkpoints store these harmless objects next to the weights.
_BUILT_IN = (f"{module}.{name}" for module in ("builtins", "__builtin__") for name in ("set", "bytearray", "complex"))
_HARMLESS = ("torch.Size", "torch.device", "_codecs.encode", "collections.Counter", *_BUILT_IN)
_ALLOWED = {
    *_DTYPES,
    _ORDERED_DICT,
    _TENSOR_V1,
    _TENSOR_V2,
    _TENSOR_V3,
    *_WRAPPERS,
    _WITH_ATTRIBUTES,
    _META,
    *_HARMLESS,
}
# Everything else that torch.load(weights_only=True) allows. These names are safe, but their tensors are unsupported.
_SAFE_BUT_UNSUPPORTED = re.compile(
    rf"torch\.((cuda\.)?(sparse\.)?({'|'.join(_STORAGES)}|ComplexDouble|QU?Int(8|32|[24]x[24]))(Tensor|Storage)|Tensor"
    r"|nn\.parameter\.Parameter|storage\.TypedStorage|serialization\._get_layout|u?int[1-7]|float4_e2m1fn_x2"
    r"|(qu?int|bits|complex)[0-9x]+|per_(tensor|channel)_(symmetric|affine(_float_qparams)?)"
    r"|_utils\._rebuild_(qtensor|(sparse|nested)_tensor|wrapper_subclass|device_tensor_from_numpy))"
)

_CONSTANTS: dict[str, Any] = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = re.compile(r"(SHORT_)?(BIN)?(INT[12]?|LONG[14]?|FLOAT|UNICODE8?|STRING|BYTES8?)")
_LITERAL_OPCODES = frozenset(op.name for op in pickletools.opcodes if _LITERALS.fullmatch(op.name))
# How torch.save refers to a storage: TUPLE, a memo opcode, BINPERSID.
_STORAGE_REFERENCE = re.compile(rb"t(?:q.|r....|\x94)Q", re.S)


class BadPickle(Exception):
    """A file that is not a well-formed pickle of tensors."""


class UnsafePickle(Exception):
    """A pickle that would import or call something unsafe. The message is the name of that object."""


class HugePickle(Exception):
    """A pickle with more objects than a draft of MAX_TENSORS tensors needs."""


@dataclass(frozen=True, slots=True)
class _Global:
    name: str


@dataclass(frozen=True, slots=True)
class _Storage:
    key: str
    dtype: str
    nbytes: int


class OtherTensor(Enum):
    """A tensor whose values cannot be read."""

    META = auto()
    """A tensor that was saved from the meta device, and so has no values."""
    UNSUPPORTED = auto()
    """A tensor that is sparse, nested, quantised by torch itself, or of a rare dtype."""


@dataclass(frozen=True, slots=True)
class TensorView:
    """A tensor as the pickle describes it: a view of a storage. The offset and the strides count elements."""

    storage: str
    storage_bytes: int
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def check_tensor_count(raw: bytes) -> None:
    """Reject a pickle with too many tensors early, because interpreting all of its opcodes would take seconds."""
    # Counting b"Q", the BINPERSID opcode, gives an upper bound much faster than the regular expression does.
    if raw.count(b"Q") > MAX_TENSORS and _STORAGE_REFERENCE.subn(b"", raw)[1] > MAX_TENSORS:
        raise HugePickle


def read_pickle(stream: BinaryIO) -> Any:
    """Read the next pickle as plain dicts, lists and tuples, with a TensorView in place of each tensor."""
    machine = _Machine()
    try:
        for number, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if number > _MAX_OPCODES:
                raise HugePickle
            machine.run(opcode.name, argument)
        return machine.stack.pop()
    except (IndexError, KeyError, ValueError, TypeError, OverflowError, DeprecationWarning) as error:
        raise BadPickle(str(error) if type(error) is ValueError else "its sequence of opcodes is invalid") from None


class _Machine:
    """pickle's stack machine, limited to the opcodes that torch.save writes. Invalid operands raise TypeError."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self, name: str, argument: Any) -> None:
        if name in _LITERAL_OPCODES:
            self.stack.append(argument)
        elif name in _CONSTANTS:
            self.stack.append(_CONSTANTS[name])
        elif name in _ACTIONS:
            _ACTIONS[name](self, argument)
        elif name in ("INST", "EXT1", "EXT2", "EXT4"):  # like GLOBAL, these import an object
            raise UnsafePickle(str(argument).replace(" ", "."))
        else:
            raise BadPickle(f"it uses the opcode {name}, which torch.save does not write for tensors")
        if len(self.stack) + len(self.marks) > _MAX_STACK or len(self.memo) > 3 * _MAX_STACK:
            raise HugePickle

    def pop(self, number: int) -> list[Any]:
        return [self.stack.pop() for _ in range(number)][::-1]

    def pop_to_mark(self) -> list[Any]:
        return self.pop(len(self.stack) - self.marks.pop())

    def push_global(self, module: Any, name: Any) -> None:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError
        full_name = f"{module}.{name}"
        if full_name not in _ALLOWED and not _SAFE_BUT_UNSUPPORTED.fullmatch(full_name):
            raise UnsafePickle(full_name)
        self.stack.append(_Global(full_name))

    def set_items(self, items: list[Any]) -> None:
        # Allow only strings and integers as keys, because hashing a deeply nested tuple can take forever.
        if not isinstance(self.stack[-1], dict) or not all(isinstance(key, str | int) for key in items[::2]):
            raise TypeError
        self.stack[-1].update(zip(items[::2], items[1::2], strict=True))

    def new_dict(self, items: list[Any]) -> None:
        self.stack.append({})
        self.set_items(items)

    def build(self) -> None:
        """Ignore BUILD on a dict, where torch only sets _metadata. Reject it on a tensor, whose values it replaces."""
        if not isinstance(self.pop(1)[0], dict) or not isinstance(self.stack[-1], dict):
            raise TypeError

    def append(self, items: list[Any]) -> None:
        if not isinstance(self.stack[-1], list):
            raise TypeError
        self.stack[-1].extend(items)


def _storage(reference: Any) -> _Storage | OtherTensor:
    match reference:
        case ("storage", _Global(type_name), str(key), str(), int(count), *_):
            if type_name not in _DTYPES:
                return OtherTensor.UNSUPPORTED
            return _Storage(key, _DTYPES[type_name], count * BITS[_DTYPES[type_name]] // 8)
    raise TypeError


def _describe_call(function: Any, arguments: Any) -> Any:
    """Return a description of what the call would return, without making the call."""
    if not isinstance(function, _Global) or not isinstance(arguments, tuple):
        raise TypeError
    if function.name == _ORDERED_DICT and not arguments:
        return {}
    if function.name in _WRAPPERS:
        return arguments[0]
    if function.name == _WITH_ATTRIBUTES and arguments[0] != function:
        return _describe_call(arguments[0], arguments[2])
    if function.name in (_TENSOR_V1, _TENSOR_V2, _TENSOR_V3):
        return _view(arguments, arguments[6] if function.name == _TENSOR_V3 else None)
    if function.name in _HARMLESS:
        return None
    if function.name == _META:
        return OtherTensor.META
    if function.name not in _ALLOWED:  # so push_global found it in _SAFE_BUT_UNSUPPORTED
        return OtherTensor.UNSUPPORTED
    raise TypeError


def _view(arguments: tuple[Any, ...], dtype: Any) -> TensorView | OtherTensor:
    """Describe the result of a _rebuild_tensor call. If `dtype` is None, the tensor has its storage's dtype."""
    storage, offset, shape, strides = arguments[:4]
    if storage is OtherTensor.UNSUPPORTED or (isinstance(dtype, _Global) and dtype.name not in _DTYPES):
        return OtherTensor.UNSUPPORTED
    if not (isinstance(storage, _Storage) and isinstance(shape, tuple) and isinstance(strides, tuple)):
        raise TypeError
    if not len(shape) == len(strides) <= _MAX_RANK or not isinstance(dtype, _Global | None):
        raise TypeError
    if not all(type(number) is int and 0 <= number < 2**63 for number in (offset, *shape, *strides)):
        raise ValueError("a tensor has a negative or oversized shape, stride or offset")
    type_name = _DTYPES[dtype.name] if dtype else storage.dtype
    requires_grad = arguments[4:5] == (True,)
    if requires_grad and type_name in (*INTEGERS, "BOOL"):
        raise ValueError("an integer tensor has requires_grad set")
    return TensorView(storage.key, storage.nbytes, type_name, offset, shape, strides)


_ACTIONS: dict[str, Callable[[_Machine, Any], object]] = {
    **dict.fromkeys(("PROTO", "FRAME", "STOP"), lambda m, _: None),
    **dict.fromkeys(("PUT", "BINPUT", "LONG_BINPUT"), lambda m, index: m.memo.__setitem__(index, m.stack[-1])),
    **dict.fromkeys(("GET", "BINGET", "LONG_BINGET"), lambda m, index: m.stack.append(m.memo[index])),
    "MEMOIZE": lambda m, _: m.memo.__setitem__(len(m.memo), m.stack[-1]),
    "MARK": lambda m, _: m.marks.append(len(m.stack)),
    "EMPTY_DICT": lambda m, _: m.stack.append({}),
    "EMPTY_LIST": lambda m, _: m.stack.append([]),
    "DICT": lambda m, _: m.new_dict(m.pop_to_mark()),
    "LIST": lambda m, _: m.stack.append(m.pop_to_mark()),
    "TUPLE": lambda m, _: m.stack.append(tuple(m.pop_to_mark())),
    "TUPLE1": lambda m, _: m.stack.append(tuple(m.pop(1))),
    "TUPLE2": lambda m, _: m.stack.append(tuple(m.pop(2))),
    "TUPLE3": lambda m, _: m.stack.append(tuple(m.pop(3))),
    "SETITEM": lambda m, _: m.set_items(m.pop(2)),
    "SETITEMS": lambda m, _: m.set_items(m.pop_to_mark()),
    "APPEND": lambda m, _: m.append(m.pop(1)),
    "APPENDS": lambda m, _: m.append(m.pop_to_mark()),
    "GLOBAL": lambda m, name: m.push_global(*name.split(" ", 1)),
    "STACK_GLOBAL": lambda m, _: m.push_global(*m.pop(2)),
    "BINPERSID": lambda m, _: m.stack.append(_storage(m.stack.pop())),
    "REDUCE": lambda m, _: m.stack.append(_describe_call(*m.pop(2))),
    "BUILD": lambda m, _: m.build(),
}
