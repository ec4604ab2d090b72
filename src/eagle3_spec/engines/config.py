"""Work out which config settings an engine applies to a draft.

A setting counts as off unless the release is known to read its key. `layer_kind` is a `DraftSpec.layer_kind`.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.facts.releases import Release
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.normalise import configured_windows, read_settings
from eagle3_spec.spec.paths import ABSENT, ConfigPath, dotted, lookup
from eagle3_spec.spec.rope import Rope
from eagle3_spec.spec.tensors.table import Row, tensor_table

# A fused projection has a bias if its first part does.
_FIRST_PARTS = {"qkv_proj": "q_proj", "gate_up_proj": "gate_proj"}


def spec_in_engine(release: Release, draft: Checkpoint, layer_kind: str, rope: Rope) -> DraftSpec:
    """Return the draft with the config's sizes, but with only the settings that the engine's draft class reads."""
    config = draft.parsed.flat
    biased = _biased_modules(release, draft, layer_kind)
    settings = read_settings(draft.parsed, draft.algorithm.spec_class, partial(_is_read, release, draft, layer_kind))
    settings |= {row.name: row.bias_of in biased for row in draft.from_config.field_settings() if row.bias_of}
    settings |= {"mla": layer_kind == "mla", "qk_norm": layer_kind == "qwen3"}
    windows = configured_windows(config) if release.reads(layer_kind, "sliding_window") else {}
    return replace(
        draft.from_config, **settings, rope=rope, windows=windows, num_hidden_layers=config.num_hidden_layers
    )


def spec_through_transformers(release: Release, draft: Checkpoint, layer_kind: str, rope: Rope) -> DraftSpec:
    """Return `spec_in_engine` for an engine that loads the config with transformers, which adds checks and defaults."""
    spec = spec_in_engine(release, draft, layer_kind, rope)
    if spec.hidden_act != "silu":
        reason = f"rejects the activation {spec.hidden_act}, because it supports only silu"
        raise EngineFailure(reason, "activation", spec.path_of("hidden_act"))
    if release.transformers > 4 and spec.model_type == "llama" and spec.hidden_size % spec.num_attention_heads:
        reason = "uses transformers 5, which rejects a llama config unless num_attention_heads divides hidden_size"
        raise EngineFailure(reason, "heads", spec.path_of("num_attention_heads"))
    if spec.model_type == "llama4_text" and release.reads(layer_kind, "intermediate_size_mlp"):
        mlp_size = draft.parsed.data.get("intermediate_size_mlp", 16384)  # transformers' default
        if type(mlp_size) is int and mlp_size > 0:
            return replace(spec, intermediate_size=mlp_size)
    return spec


def _is_read(release: Release, draft: Checkpoint, layer_kind: str, key: ConfigPath) -> bool:
    """Return whether this config key reaches the draft class, and the class reads it."""
    # From a speculators config, vLLM forwards only some of the top-level keys to the class.
    needs_forwarding = draft.from_weights.trainer_format.is_speculators and draft.parsed.path_of(*key) == key
    if needs_forwarding and "speculators" in release.draft_keys and not release.reads("speculators", dotted(key)):
        return False
    return bool(release.reads(layer_kind, dotted(key)))


def _biased_modules(release: Release, draft: Checkpoint, layer_kind: str) -> set[str]:
    by_key = release.biases.get(layer_kind, {})
    return {module for key, modules in by_key.items() if getattr(draft.from_config, key) for module in modules}


def parameter_table(release: Release, draft: Checkpoint, in_engine: DraftSpec, names: set[str]) -> dict[str, Row]:
    """Return the engine's parameters. `names` selects between equivalent forms, such as fused or separate matrices."""
    biased = _biased_modules(release, draft, in_engine.layer_kind)
    # Start with every possible bias, and then remove those that the engine's class does not create.
    all_biases: dict[str, Any] = {row.name: True for row in in_engine.field_settings() if row.bias_of}
    table = tensor_table(replace(in_engine, **all_biases), names)
    bias_modules = {name: name.split(".")[-2] for name, row in table.items() if row.kind == "bias"}
    absent = {"t2d", *(name for name, module in bias_modules.items() if _FIRST_PARTS.get(module, module) not in biased)}
    return {name: row for name, row in table.items() if name not in absent}


def undetermined_settings(release: Release, draft: Checkpoint, layer_kind: str) -> Iterator[Issue]:
    """Yield an issue for each setting that the draft uses, if the facts do not say whether the class reads it."""
    if layer_kind not in release.partly_traced:
        return
    settings_from = partial(read_settings, draft.parsed, draft.algorithm.spec_class)
    surely_read = settings_from(lambda key: release.reads(layer_kind, dotted(key)) is True)
    possibly_read = settings_from(lambda key: release.reads(layer_kind, dotted(key)) is not False)
    names = [name for name in surely_read if surely_read[name] != possibly_read[name]]
    if draft.from_config.windows and not release.reads(layer_kind, "sliding_window"):
        names.append("sliding_window")
    for name in names:
        yield Issue("unknown", f"is not known to read {name}", path=draft.from_weights.path_of(name))


def unsupported_keys(release: Release, draft: Checkpoint, layer_kind: str, handled: Collection[str]) -> Iterator[Issue]:
    """Yield an issue for each config key that changes the engine's model in a way that eagle3-spec does not know."""
    for key in release.draft_keys.get(layer_kind, ()):
        if key in type(draft.parsed.flat).model_fields or key in handled or "." in key:
            continue
        path = draft.parsed.path_of(key)
        value = lookup(draft.parsed.data, path)
        is_on_by_default = key in release.keys_on_by_default
        if value not in (ABSENT, None) and bool(value) != is_on_by_default:
            yield Issue("unknown", f"reads the config's {key}, whose effect eagle3-spec does not know", path=path)


def required_setting_edits(release: Release, draft: Checkpoint) -> Iterator[tuple[ConfigPath, object]]:
    """Yield (key, value) for each setting that the config has only under keys that this release ignores."""
    spec = draft.from_weights

    def is_read(key: ConfigPath) -> bool:
        return bool(release.reads(spec.layer_kind, dotted(key)))

    values_read = read_settings(draft.parsed, draft.algorithm.spec_class, is_read)
    for row in spec.field_settings():
        value = getattr(spec, row.name)
        if values_read[row.name] != value and (keys := list(filter(is_read, row.keys))):
            current_key = spec.path_of(row.name)
            yield current_key if current_key in keys else keys[0], value


def reject_speculators_config(draft: Checkpoint) -> None:
    if draft.from_weights.trainer_format.is_speculators:
        reason = "cannot load a speculators config, which has no top-level model_type"
        raise EngineFailure(reason, path=("speculators_config",))


def require_speculators_keys(draft: Checkpoint, *keys: str) -> None:
    """Raise `EngineFailure` if a speculators config lacks a key. No config class fills in the Llama defaults for it."""
    if missing := [key for key in keys if not draft.parsed.has_key(key)]:
        path = draft.from_weights.path_of(missing[0])
        raise EngineFailure(f"needs {missing[0]} in transformer_layer_config", path=path)


def null_keys(draft: Checkpoint, *keys: str) -> list[str]:
    """Return the keys that a standard config sets to null. Most engines treat null differently from a missing key."""
    if draft.from_weights.trainer_format.is_speculators:
        return []
    return [key for key in keys if lookup(draft.parsed.data, (key,)) is None]


def reject_null(draft: Checkpoint, *keys: str) -> None:
    if nulls := null_keys(draft, *keys):
        raise EngineFailure(f"crashes because {nulls[0]} is null", path=(nulls[0],))


def needs_remote_code(release: Release, draft: Checkpoint) -> bool:
    """Return whether the target's config or tokenizer loads only with --trust-remote-code."""
    if (files := draft.target_files) is None:
        return False
    is_built_in = files.spec.built_in and release.transformers > 4  # transformers 4 lacks many config classes
    return (files.spec.remote_code and not is_built_in) or files.has_tokenizer_code
