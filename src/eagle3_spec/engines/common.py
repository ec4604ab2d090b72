"""Readings that several engines share."""

from dataclasses import replace

from eagle3_spec.engines.base import Engine, Raises
from eagle3_spec.engines.case import Case
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.frequencies import magnitude
from eagle3_spec.spec.names import split_name
from eagle3_spec.spec.pointers import ABSENT, lookup
from eagle3_spec.spec.rope import DEFAULT_THETA, resolve_rope
from eagle3_spec.spec.table import Row, tensor_table


def stated_spec(engine: Engine, case: Case) -> DraftSpec:
    """The config as transformers hands it over: every layer that it states, and none of a producer's habits."""
    config = case.parsed.flat
    spec = replace(case.declared, num_hidden_layers=config.num_hidden_layers, qk_norm=False, mla=False)
    if engine.old:  # transformers 4 has no rope_parameters, and these engines have no EAGLE-3.1
        rope = resolve_rope(config.model_copy(update={"rope_parameters": None}))
        rope = replace(rope, theta=config.rope_theta or DEFAULT_THETA)
        return replace(
            spec, rope=rope, fc_norm=False, norm_before_fc=False, norm_output=False, use_aux_hidden_state=True
        )
    if spec.model_type == "llama" and spec.hidden_size % spec.num_attention_heads:
        reason = "transformers 5 refuses a llama config whose heads do not divide hidden_size"
        raise Raises(reason, "head-size", spec.place("num_attention_heads"))
    return spec


def refuse_speculators(case: Case) -> None:
    if case.parsed.nested:
        raise Raises(
            "it does not read the speculators layout, which has no top-level model_type", place=("speculators_config",)
        )


def refuse_null(case: Case, key: str) -> None:
    if not case.parsed.nested and lookup(case.parsed.data, (key,)) is None:
        raise Raises(f"it raises on a null {key}", place=(key,))


def refuse_absent(case: Case, key: str) -> None:
    if lookup(case.parsed.data, (key,)) is ABSENT:
        raise Raises(f"it needs the key {key}", place=(key,))


def nested_count(engine: Engine, case: Case) -> int:
    """The aux states that fc is built for, where only eagle_config's ids count."""
    ids = case.declared.nested_ids
    return 3 if engine.old else case.parsed.flat.num_aux_hidden_states or (len(ids) if ids else 3)


def old_amplitude(spec: DraftSpec) -> float:
    return magnitude(spec.rope, 1.0) if spec.rope.kind == "yarn" else 1.0


def always_stretched(spec: DraftSpec) -> DraftSpec:
    """Dynamic RoPE with the base of the longest context, at every length."""
    rope, width = spec.rope, max(spec.rotary_width, 4)
    if rope.kind != "dynamic" or rope.options.alpha:
        return spec
    return replace(
        spec, rope=replace(rope, theta=rope.theta * (rope.factor * (rope.factor - 1) + 1) ** (width / (width - 2)))
    )


def table_of(case: Case, spec: DraftSpec, later_norm: str) -> dict[str, Row]:
    """The engine's parameters, with fused projections where the files have them."""
    fused = [
        name for tensor in case.stored if "qkv_proj" in (name := split_name(tensor.name).canonical) or "gate_up" in name
    ]
    norms = [f"layers.{index}.{later_norm}.weight" for index in range(1, spec.num_hidden_layers)]
    table = tensor_table(spec, {*fused, *norms})
    del table["t2d"]
    return table
