"""How each inference engine loads a draft, and how to launch it. This module looks up engines by name and version.

An engine key is the engine's name for its newest known release, and name@version for any other version.
"""

from collections.abc import Iterable

from eagle3_spec.algorithms.base import Algorithm
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.llamacpp.eagle3 import LlamaCpp
from eagle3_spec.engines.sglang.eagle3 import SGLang
from eagle3_spec.engines.tensorrt.eagle3 import TensorRTLLM
from eagle3_spec.engines.vllm.eagle3 import VLLM
from eagle3_spec.errors import UsageError
from eagle3_spec.io.containers import Container
from eagle3_spec.wording import clip, listing, suggestion

ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (SGLang, VLLM, TensorRTLLM, LlamaCpp)}
DEFAULT_ENGINES = ("sglang", "vllm")
"""The engines whose verdicts appear in every report on a checkpoint."""


def default_engines(container: Container | None) -> tuple[str, ...]:
    """Return the engines to check when the user names none, for a model in this container."""
    native = tuple(name for name, engine in ENGINES.items() if container and engine.native_container is container)
    return native or DEFAULT_ENGINES


def _loader_class(name: str, algorithm: Algorithm | None) -> type[Engine]:
    """Return the class that describes how an engine loads this algorithm's drafts, or else its class for EAGLE-3."""
    if algorithm is None or algorithm.name in ENGINES[name].algorithms:
        return ENGINES[name]
    from eagle3_spec.engines.sglang.dflash import SGLangBlockDrafts  # an EAGLE-3 draft does not need these imports
    from eagle3_spec.engines.vllm.dflash import VLLMBlockDrafts

    others = (engine for engine in (SGLangBlockDrafts, VLLMBlockDrafts) if algorithm.name in engine.algorithms)
    return next((engine for engine in others if engine.name == name), ENGINES[name])


def engines_that_load(algorithm: Algorithm) -> list[str]:
    """Return the names of the engines for which eagle3-spec knows how they load this algorithm's drafts."""
    return [name for name in ENGINES if algorithm.name in _loader_class(name, algorithm).algorithms]


def engine_for(key: str, algorithm: Algorithm | None = None) -> Engine:
    """Return the engine for a key. An unknown version uses the facts of the known releases before and after it.

    Pass `algorithm` to check a draft with the engine. The engine's name and its server's defaults do not depend on it.
    """
    name, _, version = key.partition("@")
    engine = _loader_class(name, algorithm)
    known = engine.known_versions()
    if not version or version in known:
        return engine(engine.load(version or known[-1]))
    from packaging.version import Version  # slow to import

    earlier = [release for release in known if Version(release) < Version(version)]
    later = known[len(earlier) :]
    release = engine.load(earlier[-1] if earlier else known[0])
    return engine(release, unknown_version=version, next_release=engine.load(later[0]) if later else None)


def engine_key(given: object) -> str:
    """Return the key for a user's NAME, NAME@VERSION or NAME@installed."""
    name, has_version, version = str(given).strip().lower().replace("_", "-").partition("@")
    engine = next((engine for engine in ENGINES.values() if name in (engine.name, *engine.aliases)), None)
    if engine is None:
        raise UsageError(f"The engine {given!r} is not known.{suggestion(name, ENGINES)} Known: {listing(ENGINES)}.")
    known = engine.known_versions()
    if has_version and version not in known:
        version = _normalise_version(engine.name, version, known)
    return f"{engine.name}@{version}" if has_version and version != known[-1] else engine.name


def _normalise_version(engine: str, text: str, known: list[str]) -> str:
    """Resolve `installed`, drop a build suffix such as +cu129, and write a known release the way the facts do."""
    from importlib import metadata  # both are slow to import

    from packaging.version import InvalidVersion, Version

    newest = known[-1]
    try:
        known_names = {Version(name): name for name in known}
    except InvalidVersion:
        message = f"eagle3-spec knows only the commit {newest} of {engine}. Write {engine} without a version."
        raise UsageError(message) from None
    try:
        version = Version(Version(metadata.version(engine) if text == "installed" else text).public)
    except metadata.PackageNotFoundError:
        problem = f"{engine} is not installed in the same environment as eagle3-spec."
        raise UsageError(f"{problem} Give its version, as in {engine}@{newest}.") from None
    except ValueError:
        examples = f"{engine}@{newest} or {engine}@installed"
        raise UsageError(f"{clip(repr(text))} is not a version of {engine}. Write, for example, {examples}.") from None
    return known_names.get(version, str(version))


def engine_keys(given: str | Iterable[str]) -> tuple[str, ...]:
    """Return the distinct keys for one or more strings, each of which may be a comma-separated list of engines."""
    # A value of the wrong type is treated as one name, so that `engine_key` rejects it with a clear message.
    texts = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    return tuple(dict.fromkeys(engine_key(name) for text in texts for name in str(text).strip(",").split(",")))


def without_version(key: str) -> str:
    """Return the engine's name from a key such as vllm@0.36.0."""
    return key.partition("@")[0]


def engine_title(key: str) -> str:
    """Return the engine's display name, or the key itself if a stored report names an engine that we do not know."""
    engine = ENGINES.get(without_version(key))
    return engine.title if engine else key
