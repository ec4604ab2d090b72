"""How each engine version reads a checkpoint, and how it is launched."""

from collections.abc import Iterable

from eagle3_spec.engines import targets
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.sglang import SGLang
from eagle3_spec.engines.tensorrt import TensorRTLLM
from eagle3_spec.engines.vllm import VLLM
from eagle3_spec.errors import UsageError
from eagle3_spec.wording import suggestion

_LATER = frozenset(targets.SGLANG | targets.VLLM)

# An engine's newest version goes by its bare name.
ENGINES: dict[str, Engine] = {
    "sglang": SGLang("sglang", "SGLang", "1.0.1", "run", frozenset(targets.SGLANG)),
    "vllm": VLLM("vllm", "vLLM", "0.35.0", "run", frozenset(targets.VLLM), frozenset(targets.NOT_IN_VLLM)),
    "sglang@0.5.4": SGLang(
        "sglang", "SGLang", "0.5.4", "source", frozenset(targets.SGLANG_OLD), _LATER - targets.SGLANG_OLD, old=True
    ),
    "vllm@0.11.0": VLLM(
        "vllm", "vLLM", "0.11.0", "source", frozenset(targets.VLLM_OLD), _LATER - targets.VLLM_OLD, old=True
    ),
    "tensorrt-llm": TensorRTLLM("tensorrt-llm", "TensorRT-LLM", "00458fc", "source", frozenset(targets.TENSORRT_LLM)),
}
ALWAYS_SHOWN = ("sglang", "vllm")
_ALIASES = {"trtllm": "tensorrt-llm", "trt-llm": "tensorrt-llm", "tensorrt": "tensorrt-llm"}


def engine_key(given: object) -> str:
    """The key in ENGINES for NAME or NAME@VERSION."""
    name, at, version = str(given).strip().lower().replace("_", "-").partition("@")
    name = _ALIASES.get(name, name)
    for key, engine in ENGINES.items():
        if engine.name == name and (engine.version == version.removeprefix("v") if at else key == name):
            return key
    known = [f"{engine.name}@{engine.version}" for engine in ENGINES.values()]
    close = "" if name in ENGINES else suggestion(name, ENGINES)
    raise UsageError(f"There is no reader for the engine {given!r}.{close} Known: {', '.join(known)}.")


def engine_keys(given: str | Iterable[str]) -> tuple[str, ...]:
    """From strings that may each hold several engines, with commas between."""
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    return tuple(dict.fromkeys(engine_key(name) for item in items for name in str(item).strip(",").split(",")))
