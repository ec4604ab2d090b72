"""The RoPE that an engine computes. It starts from the options that the engine is known to read, and no others."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.facts.releases import Release
from eagle3_spec.spec.config.models import RopeConfig
from eagle3_spec.spec.paths import ABSENT, ConfigPath, lookup, replaced
from eagle3_spec.spec.rope import Rope, active_key, resolve_rope, yarn_mscale
from eagle3_spec.spec.settings import DEFAULT_THETA

_OPTIONS = {
    "default": {"mrope_section"},
    "linear": {"factor"},
    "dynamic": {"factor", "alpha"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "mrope_section"},
    "longrope": {"short_factor", "long_factor"},
}
# The engines read these keys of the RoPE object, and with these values they change nothing on text.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attn_factor": (1,),
    "extrapolation_factor": (1,),
    "apply_yarn_scaling": (True,),
    "mrope_interleaved": (True, False),
}


def parsed_rope(release: Release, draft: Checkpoint, kind: str) -> Rope:
    """The config's RoPE, as this release's transformers hands it to the draft class."""
    config = draft.parsed.flat
    rope = resolve_rope(config) if release.transformers > 4 else _transformers_4_rope(release, draft, kind)
    if release.reads(kind, "partial_rotary_factor"):  # such a class reads it at the top level only
        return replace(rope, share=config.partial_rotary_factor or 1.0)
    return rope


def _transformers_4_rope(release: Release, draft: Checkpoint, kind: str) -> Rope:
    """transformers 4 fills in nothing in a RoPE object, and its Llama config always has a top-level base."""
    config = draft.parsed.flat
    given = config.rope_scaling
    path = draft.from_weights.path_of("rope_scaling")
    if given and given.factor and not given.model_fields_set & {"rope_type", "type"}:
        raise EngineFailure("needs a rope_type in rope_scaling", path=path)
    if not release.reads(kind, "rope_parameters"):
        config = config.model_copy(update={"rope_parameters": None})
    rope = resolve_rope(config)
    if rope.kind in ("llama3", "yarn", "longrope") and not _sets_original_length(draft):
        raise EngineFailure(f"needs original_max_position_embeddings for {rope.kind}", path=path)
    has_default = not draft.from_weights.trainer_format.nested
    return replace(rope, theta=config.rope_theta or (DEFAULT_THETA if has_default else rope.theta))


def _sets_original_length(draft: Checkpoint) -> bool:
    config = draft.parsed.flat
    return bool(
        config.original_max_position_embeddings or resolve_rope(config).options.original_max_position_embeddings
    )


def with_options(rope: Rope, names: set[str], **values: Any) -> Rope:
    """The RoPE with only the named options, and with these values in addition."""
    kept = {name: getattr(rope.options, name) for name in names}
    return replace(rope, options=RopeConfig().model_copy(update=kept | values))


def llama_rope(release: Release, rope: Rope, width: int) -> Rope:
    """What the Llama and Qwen3 classes of SGLang and vLLM compute."""
    names = _OPTIONS[rope.kind]
    if rope.kind == "yarn":
        names = names | {name for name in ("truncate", "attention_factor") if name in release.rope_keys}
        names |= {"mscale", "mscale_all_dim"} if "yarn-mscale" in release.features else set()
    if rope.kind == "dynamic" and not rope.options.alpha and "dynamic-rope" not in release.features:
        # The engine computes the base for the longest context, and uses it at every length.
        stretch = (rope.factor * (rope.factor - 1) + 1) ** (width / max(width - 2, 2))
        rope = replace(rope, theta=rope.theta * stretch)
    return with_options(rope, names)


def mla_rope(rope: Rope, scales_attention: bool = True) -> Rope:
    """The MLA classes of SGLang and vLLM treat every RoPE scaling type as DeepSeek's form of YaRN."""
    if rope.kind == "default":
        return with_options(rope, set())
    options, rope = rope.options, replace(rope, kind="yarn")
    amplitude = yarn_mscale(rope, 1.0 if options.mscale is None else options.mscale)
    amplitude /= yarn_mscale(rope, options.mscale_all_dim or 0.0)
    names = {"factor", "beta_fast", "beta_slow", *(["mscale_all_dim"] if scales_attention else [])}
    return with_options(rope, names, attention_factor=amplitude)


def unsupported_rope_keys(release: Release, draft: Checkpoint) -> Iterator[Issue]:
    given = lookup(draft.parsed.data, path := draft.parsed.path_of(active_key(draft.parsed.flat)))
    for key, value in given.items() if isinstance(given, dict) else ():
        if key in release.rope_keys and key not in RopeConfig.model_fields and value not in _NEUTRAL.get(key, ()):
            reason = f"reads {key} in {path[-1]}, whose effect eagle3-spec does not know"
            yield Issue("unknown", reason, path=(*path, key))


def transformers_4_edits(draft: Checkpoint) -> Iterator[tuple[ConfigPath, Any, str]]:
    """Yield the config edits that transformers 4 needs in order to compute the same RoPE."""
    config, rope, why = draft.parsed.flat, draft.from_weights.rope, "transformers 4 reads it here"
    if (config.rope_theta or DEFAULT_THETA) != rope.theta:
        yield ("rope_theta",), rope.theta, why
    if (config.partial_rotary_factor or 1) != rope.share:
        yield ("partial_rotary_factor",), rope.share, why
    if rope.kind != "default" and active_key(config) != "rope_scaling":
        given = lookup(draft.parsed.data, draft.parsed.path_of("rope_parameters"))
        yield ("rope_scaling",), {"rope_type": rope.kind} | replaced(given, ("rope_theta",), ABSENT), why
    if rope.kind in ("llama3", "yarn", "longrope") and not _sets_original_length(draft):
        path = draft.parsed.path_of("rope_scaling", "original_max_position_embeddings")
        yield path, int(rope.original_length), "transformers 4 does not fill it in"
