"""Steps that several engines share when they read a config."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import EngineFailure
from eagle3_spec.facts.releases import Release
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.normalise import stated_windows
from eagle3_spec.spec.pointers import ABSENT, Place, lookup, replaced
from eagle3_spec.spec.rope import DEFAULT_THETA, active_key, resolve_rope, yarn_mscale
from eagle3_spec.spec.tensors.names import split_name
from eagle3_spec.spec.tensors.table import Row, tensor_table

# The value that each setting keeps in a draft class that does not read its key.
_UNREAD: dict[str, Any] = {
    **dict.fromkeys(("fc_norm", "norm_before_fc", "norm_output", "norm_before_residual"), False),
    **dict.fromkeys(("attention_bias", "bias", "tie_word_embeddings"), False),
    "logit_scale": 1.0,
}


def plain_spec(release: Release, draft: Checkpoint, kind: str) -> DraftSpec:
    """The config at its word, with only the settings that this kind of draft class reads."""
    config = draft.parsed.flat
    spec = replace(draft.declared, num_hidden_layers=config.num_hidden_layers, windows=stated_windows(config))
    unread = {key: value for key, value in _UNREAD.items() if not release.reads(kind, key)}
    return replace(spec, qk_norm=False, mla=False, hidden_act="silu", rope=resolve_rope(config), **unread)


def refuse_activation(draft: Checkpoint) -> None:
    if (name := draft.spec.hidden_act) != "silu":
        raise EngineFailure(f"refuses the activation {name}", "activation", draft.spec.place("hidden_act"))


def parsed_spec(release: Release, draft: Checkpoint, kind: str) -> DraftSpec:
    """The plain spec, as this release's transformers parses it."""
    config = draft.parsed.flat
    spec = plain_spec(release, draft, kind)
    if not release.reads(kind, "return_hidden_post_norm"):
        spec = replace(spec, norm_output=spec.norm_output and bool(config.norm_output))
    if "aux-switch" not in release.features:
        spec = replace(spec, use_aux_hidden_state=True)
    if spec.model_type == "llama4_text" and release.reads(kind, "intermediate_size_mlp"):
        width = draft.parsed.data.get("intermediate_size_mlp", 16384)  # transformers' default
        spec = replace(spec, intermediate_size=width if type(width) is int and width > 0 else spec.intermediate_size)
    if release.transformers == 4:  # it has no rope_parameters, and fills in no rope_type
        if (given := config.rope_scaling) and given.factor and not given.model_fields_set & {"rope_type", "type"}:
            raise EngineFailure("needs a rope_type in rope_scaling", place=spec.place("rope_scaling"))
        rope = resolve_rope(config.model_copy(update={"rope_parameters": None}))
        spec = replace(spec, rope=replace(rope, theta=config.rope_theta or DEFAULT_THETA))
    elif spec.model_type == "llama" and spec.hidden_size % spec.num_attention_heads:
        reason = "runs on transformers 5, which refuses a llama config whose heads do not divide hidden_size"
        raise EngineFailure(reason, "heads", spec.place("num_attention_heads"))
    if spec.rope.kind == "yarn" and "yarn-mscale" not in release.features:
        return with_amplitude(spec, yarn_mscale(spec.rope, 1.0))
    return spec


def transformers_4_rope(draft: Checkpoint) -> Iterator[tuple[Place, Any, str]]:
    """The older spelling of whatever the config states only in rope_parameters."""
    config, rope, why = draft.parsed.flat, draft.spec.rope, "transformers 4 reads it here"
    if (config.rope_theta or DEFAULT_THETA) != rope.theta:
        yield ("rope_theta",), rope.theta, why
    if (config.partial_rotary_factor or 1) != rope.share:
        yield ("partial_rotary_factor",), rope.share, why
    if rope.kind != "default" and active_key(config) != "rope_scaling":
        given = lookup(draft.parsed.data, draft.parsed.place("rope_parameters"))
        yield ("rope_scaling",), {"rope_type": rope.kind} | replaced(given, ("rope_theta",), ABSENT), why


def refuse_nested(draft: Checkpoint) -> None:
    if draft.spec.dialect.nested:
        reason = "does not read the speculators layout, which has no top-level model_type"
        raise EngineFailure(reason, place=("speculators_config",))


def nulls(draft: Checkpoint, *keys: str) -> list[str]:
    """The keys for which a flat config states null. Most engines tell that from an absent key."""
    return [key for key in keys if not draft.spec.dialect.nested and lookup(draft.parsed.data, (key,)) is None]


def refuse_null(draft: Checkpoint, *keys: str) -> None:
    if found := nulls(draft, *keys):
        raise EngineFailure(f"raises because {found[0]} is null", place=(found[0],))


def aux_count(release: Release, draft: Checkpoint, kind: str, *places: Place) -> int:
    """The number of aux states that fc is built for, if only the ids at these places are counted."""
    counts = (draft.parsed.flat.num_aux_hidden_states, *(len(draft.spec.ids.get(place, ())) for place in places))
    return next(filter(None, counts), 3) if release.reads(kind, "num_aux_hidden_states") else 3


def needs_remote_code(release: Release, draft: Checkpoint) -> bool:
    """Whether the target's config or tokenizer loads only with its own code. transformers 4 lacks many classes."""
    if (files := draft.target_files) is None:
        return False
    is_built_in = files.spec.built_in and release.transformers > 4
    return (files.spec.remote_code and not is_built_in) or files.has_tokenizer_code


def with_amplitude(spec: DraftSpec, amplitude: float) -> DraftSpec:
    options = spec.rope.options.model_copy(update={"attention_factor": amplitude})
    return replace(spec, rope=replace(spec.rope, options=options))


def with_longest_dynamic_rope(spec: DraftSpec) -> DraftSpec:
    """Dynamic RoPE with the base for the longest context, used at every length."""
    rope, width = spec.rope, max(spec.rotary_width, 4)
    if rope.kind != "dynamic" or rope.options.alpha:
        return spec
    stretch = (rope.factor * (rope.factor - 1) + 1) ** (width / (width - 2))
    return replace(spec, rope=replace(rope, theta=rope.theta * stretch))


def parameter_table(draft: Checkpoint, spec: DraftSpec, later_norm: str) -> dict[str, Row]:
    """An engine's parameters, with fused projections where the files have them."""
    stored = {split_name(tensor.name).canonical for tensor in draft.tensors_to_load}
    fused = {name for name in stored if "qkv_proj" in name or "gate_up_proj" in name}
    table = tensor_table(spec, fused | {f"layers.{n}.{later_norm}.weight" for n in range(1, spec.num_hidden_layers)})
    del table["t2d"]
    return table


def output_biases(draft: Checkpoint, spec: DraftSpec) -> dict[str, Row]:
    """SGLang and vLLM give o_proj a bias if either attention_bias or bias is set, except in their MLA classes."""
    has_bias = (draft.declared.attention_bias or draft.declared.bias) and not spec.mla
    table = tensor_table(replace(spec, attention_bias=has_bias))
    return {name: row for name, row in table.items() if row.role == "output" and row.kind == "bias"}
