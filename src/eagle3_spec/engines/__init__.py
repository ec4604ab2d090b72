"""How each engine reads a checkpoint, and how it is launched."""

from collections.abc import Iterable, Sequence

from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.releases import SGLANG_RELEASES, TENSORRT_LLM_RELEASES, VLLM_RELEASES, Release
from eagle3_spec.engines.sglang import SGLang
from eagle3_spec.engines.tensorrt import TensorRTLLM
from eagle3_spec.engines.vllm import VLLM
from eagle3_spec.errors import UsageError
from eagle3_spec.wording import suggestion

ENGINES: dict[str, Engine] = {}
"""By the key that reports use: the bare name for an engine's newest release, and name@version for the others."""
DEFAULT_ENGINES = ("sglang", "vllm")
"""Every report shows their verdicts."""


def register(engine: type[Engine], releases: Sequence[Release]) -> None:
    """Make an engine known to every command. Its newest release comes first."""
    for index, release in enumerate(releases):
        ENGINES[f"{engine.name}@{release.version}" if index else engine.name] = engine(release)


register(SGLang, SGLANG_RELEASES)
register(VLLM, VLLM_RELEASES)
register(TensorRTLLM, TENSORRT_LLM_RELEASES)


def engine_key(given: object) -> str:
    """The key in ENGINES for NAME or NAME@VERSION."""
    name, at, version = str(given).strip().lower().replace("_", "-").partition("@")
    matching = [key for key, engine in ENGINES.items() if name in (engine.name, *engine.aliases)]
    for key in matching:
        if not at or ENGINES[key].release.version == version.removeprefix("v"):
            return key
    known = ", ".join(f"{engine.name}@{engine.release.version}" for engine in ENGINES.values())
    close = "" if matching else suggestion(name, ENGINES)
    raise UsageError(f"The engine {given!r} is not known.{close} Known: {known}.")


def engine_keys(given: str | Iterable[str]) -> tuple[str, ...]:
    """From strings that may each hold several engines, with commas between."""
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    return tuple(dict.fromkeys(engine_key(name) for item in items for name in str(item).strip(",").split(",")))
