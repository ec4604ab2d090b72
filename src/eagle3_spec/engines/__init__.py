"""How each engine reads a checkpoint, and how it is launched."""

from collections.abc import Iterable

from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.llamacpp.eagle3 import LlamaCpp
from eagle3_spec.engines.sglang.eagle3 import SGLang
from eagle3_spec.engines.tensorrt.eagle3 import TensorRTLLM
from eagle3_spec.engines.vllm.eagle3 import VLLM
from eagle3_spec.errors import UsageError
from eagle3_spec.io.containers import Container
from eagle3_spec.wording import listing, suggestion

ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (SGLang, VLLM, TensorRTLLM, LlamaCpp)}
DEFAULT_ENGINES = ("sglang", "vllm")
"""Every report on a checkpoint shows their verdicts."""


def default_engines(container: Container | None) -> tuple[str, ...]:
    """Return the engines that are judged without being named, for a model in this container."""
    native = tuple(name for name, engine in ENGINES.items() if container and engine.native_container is container)
    return native or DEFAULT_ENGINES


def engine_for(key: str) -> Engine:
    """A key is the bare name for an engine's newest release, and name@version for any other."""
    name, _, version = key.partition("@")
    engine, known = ENGINES[name], ENGINES[name].known_versions()
    if not version or version in known:
        return engine(engine.load(version or known[-1]))
    from eagle3_spec.engines.versions import neighbours  # packaging is slow to import

    earlier, later = (engine.load(found) if found else None for found in neighbours(version, known))
    return engine(earlier or engine.load(known[0]), version, later)


def engine_key(given: object) -> str:
    """The key that reports use for NAME, NAME@VERSION or NAME@installed."""
    name, at, version = str(given).strip().lower().replace("_", "-").partition("@")
    engine = next((engine for engine in ENGINES.values() if name in (engine.name, *engine.aliases)), None)
    if engine is None:
        raise UsageError(f"The engine {given!r} is not known.{suggestion(name, ENGINES)} Known: {listing(ENGINES)}.")
    known = engine.known_versions()
    if at and version not in known:
        from eagle3_spec.engines.versions import plain_version

        version = plain_version(engine.name, version, known)
    return f"{engine.name}@{version}" if at and version != known[-1] else engine.name


def engine_keys(given: str | Iterable[str]) -> tuple[str, ...]:
    """From strings that may each hold several engines, with commas between."""
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    return tuple(dict.fromkeys(engine_key(name) for item in items for name in str(item).strip(",").split(",")))


def engine_title(key: str) -> str:
    """A stored report may name an engine that is not known here."""
    engine = ENGINES.get(key.partition("@")[0])
    return engine.title if engine else key
