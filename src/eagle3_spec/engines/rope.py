"""Work out the RoPE that an engine computes, using only the options that the engine is known to read."""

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

# The options that every release of SGLang and vLLM reads, by RoPE type.
_OPTIONS = {
    "default": {"mrope_section"},
    "linear": {"factor"},
    "dynamic": {"factor", "alpha"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "beta_fast", "beta_slow", "mrope_section"},
    "longrope": {"short_factor", "long_factor"},
}
# Other RoPE options that the engines read, each with the values at which it has no effect on a text model.
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "attn_factor": (1,),
    "extrapolation_factor": (1,),
    "apply_yarn_scaling": (True,),
    "mrope_interleaved": (True, False),
}


def parsed_rope(release: Release, draft: Checkpoint, layer_kind: str) -> Rope:
    """Return the RoPE settings that this release's version of transformers passes to the draft class."""
    config = draft.parsed.flat
    rope = resolve_rope(config) if release.transformers > 4 else _transformers_4_rope(release, draft, layer_kind)
    if release.reads(layer_kind, "partial_rotary_factor"):  # such a class reads only the top-level key
        return replace(rope, rotary_fraction=config.partial_rotary_factor or 1.0)
    return rope


def _transformers_4_rope(release: Release, draft: Checkpoint, layer_kind: str) -> Rope:
    """Return the RoPE settings under transformers 4, which adds no defaults to rope_scaling."""
    config = draft.parsed.flat
    scaling = config.rope_scaling
    path = draft.from_weights.path_of("rope_scaling")
    if scaling and scaling.factor and not scaling.model_fields_set & {"rope_type", "type"}:
        raise EngineFailure("crashes because rope_scaling has no rope_type", path=path)
    if not release.reads(layer_kind, "rope_parameters"):
        config = config.model_copy(update={"rope_parameters": None})
    rope = resolve_rope(config)
    if _lacks_original_length(draft, rope):
        raise EngineFailure(f"needs original_max_position_embeddings for the RoPE type {rope.kind}", path=path)
    # LlamaConfig fills in a top-level rope_theta, which hides a nested one. Speculators configs do not use that class.
    default_theta = rope.theta if draft.from_weights.trainer_format.is_speculators else DEFAULT_THETA
    return replace(rope, theta=config.rope_theta or default_theta)


def _lacks_original_length(draft: Checkpoint, rope: Rope) -> bool:
    """Return whether this RoPE type needs original_max_position_embeddings, and the config does not set it."""
    config = draft.parsed.flat
    return rope.kind in ("llama3", "yarn", "longrope") and not (
        config.original_max_position_embeddings or resolve_rope(config).options.original_max_position_embeddings
    )


def with_options(rope: Rope, names: set[str], **values: Any) -> Rope:
    """Return the RoPE with only the options in `names`, plus `values`."""
    kept = {name: getattr(rope.options, name) for name in names}
    return replace(rope, options=RopeConfig().model_copy(update=kept | values))


def llama_rope(release: Release, rope: Rope, rotary_width: int) -> Rope:
    """Return the RoPE that the Llama and Qwen3 draft classes of SGLang and vLLM compute."""
    names = set(_OPTIONS[rope.kind])
    if rope.kind == "yarn":
        names |= {name for name in ("truncate", "attention_factor") if name in release.rope_keys}
        if "yarn-mscale" in release.features:
            names |= {"mscale", "mscale_all_dim"}
    if rope.kind == "dynamic" and not rope.options.alpha and "dynamic-rope" not in release.features:
        # The engine computes the base for the longest context, and uses that base at every length.
        stretch = (rope.factor * (rope.factor - 1) + 1) ** (rotary_width / max(rotary_width - 2, 2))
        rope = replace(rope, theta=rope.theta * stretch)
    return with_options(rope, names)


def mla_rope(rope: Rope, scales_attention: bool = True) -> Rope:
    """Return the RoPE of the MLA classes in SGLang and vLLM, which treat every scaling type as DeepSeek's YaRN."""
    if rope.kind == "default":
        return with_options(rope, set())
    rope = replace(rope, kind="yarn")
    options = rope.options
    amplitude = yarn_mscale(rope, 1.0 if options.mscale is None else options.mscale)
    amplitude /= yarn_mscale(rope, options.mscale_all_dim or 0.0)
    names = {"factor", "beta_fast", "beta_slow"}
    if scales_attention:
        names.add("mscale_all_dim")
    return with_options(rope, names, attention_factor=amplitude)


def unsupported_rope_keys(release: Release, draft: Checkpoint) -> Iterator[Issue]:
    """Yield an issue for each RoPE option that the engine reads, but that eagle3-spec does not know."""
    path = draft.parsed.path_of(active_key(draft.parsed.flat))
    options = lookup(draft.parsed.data, path)
    if not isinstance(options, dict):
        return
    for key, value in options.items():
        is_harmless = value in _HARMLESS_VALUES.get(key, ())
        if key in release.rope_keys and key not in RopeConfig.model_fields and not is_harmless:
            reason = f"reads {key} in {path[-1]}, whose effect eagle3-spec does not know"
            yield Issue("unknown", reason, path=(*path, key))


def transformers_4_edits(draft: Checkpoint) -> Iterator[tuple[ConfigPath, Any, str]]:
    """Yield the config edits that transformers 4 needs in order to compute the draft's RoPE."""
    config = draft.parsed.flat
    rope = draft.from_weights.rope
    why = "transformers 4 reads the value from this key"
    if (config.rope_theta or DEFAULT_THETA) != rope.theta:
        yield ("rope_theta",), rope.theta, why
    if (config.partial_rotary_factor or 1) != rope.rotary_fraction:
        yield ("partial_rotary_factor",), rope.rotary_fraction, why
    if rope.kind != "default" and active_key(config) != "rope_scaling":
        options = lookup(draft.parsed.data, draft.parsed.path_of("rope_parameters"))
        yield ("rope_scaling",), {"rope_type": rope.kind} | replaced(options, ("rope_theta",), ABSENT), why
    if _lacks_original_length(draft, rope):
        path = draft.parsed.path_of("rope_scaling", "original_max_position_embeddings")
        yield path, int(rope.original_length), "transformers 4 has no default for this key"
