"""The settings with which an engine builds a draft. A setting is off unless the release is known to read its key."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import EngineFailure, Issue
from eagle3_spec.facts.releases import Release
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.normalise import read_settings, stated_windows
from eagle3_spec.spec.paths import ABSENT, ConfigPath, dotted, lookup
from eagle3_spec.spec.rope import Rope
from eagle3_spec.spec.tensors.table import Row, tensor_table

_FIRST_PARTS = {"qkv_proj": "q_proj", "gate_up_proj": "gate_proj"}


def spec_in_engine(release: Release, draft: Checkpoint, kind: str, rope: Rope) -> DraftSpec:
    """The draft with the config's sizes, and with only those settings that this kind of draft class reads."""
    config, biased = draft.parsed.flat, _biased_modules(release, draft, kind)
    settings = read_settings(draft.parsed, draft.algorithm.spec_class, partial(_is_read, release, draft, kind))
    settings |= {row.name: row.bias_of in biased for row in draft.from_config.plain_settings() if row.bias_of}
    settings |= {"mla": kind == "mla", "qk_norm": kind == "qwen3"}
    windows = stated_windows(config) if release.reads(kind, "sliding_window") else {}
    return replace(
        draft.from_config, **settings, rope=rope, windows=windows, num_hidden_layers=config.num_hidden_layers
    )


def _is_read(release: Release, draft: Checkpoint, kind: str, key: ConfigPath) -> bool:
    """Whether the draft class sees this key. For a speculators config, vLLM forwards only some top-level keys."""
    must_be_copied = draft.from_weights.trainer_format.nested and draft.parsed.path_of(*key) == key
    is_lost = must_be_copied and "speculators" in release.draft_keys and not release.reads("speculators", dotted(key))
    return bool(release.reads(kind, dotted(key))) and not is_lost


def _biased_modules(release: Release, draft: Checkpoint, kind: str) -> set[str]:
    by_key = release.biases.get(kind, {})
    return {module for key, modules in by_key.items() if getattr(draft.from_config, key) for module in modules}


def parameter_table(release: Release, draft: Checkpoint, in_engine: DraftSpec, stored: set[str]) -> dict[str, Row]:
    """The parameters of the model that the engine builds. It has only the biases that its constructor makes."""
    biased = _biased_modules(release, draft, in_engine.layer_kind)
    all_biases: dict[str, Any] = {row.name: True for row in in_engine.plain_settings() if row.bias_of}
    table = tensor_table(replace(in_engine, **all_biases), stored)
    modules = {name: name.split(".")[-2] for name, row in table.items() if row.kind == "bias"}
    absent = {name for name, module in modules.items() if _FIRST_PARTS.get(module, module) not in biased}
    return {name: row for name, row in table.items() if name not in {*absent, "t2d"}}


def undetermined_settings(release: Release, draft: Checkpoint, kind: str) -> Iterator[Issue]:
    """Yield an issue for each setting that is on, if the facts cannot tell whether the class reads it."""
    if kind not in release.partly_traced:
        return
    surely = read_settings(
        draft.parsed, draft.algorithm.spec_class, lambda key: release.reads(kind, dotted(key)) is True
    )
    possibly = read_settings(
        draft.parsed, draft.algorithm.spec_class, lambda key: release.reads(kind, dotted(key)) is not False
    )
    names = [name for name in surely if surely[name] != possibly[name]]
    names += ["sliding_window"] if draft.from_config.windows and not release.reads(kind, "sliding_window") else []
    for name in names:
        yield Issue("unknown", f"is not known to read {name}", path=draft.from_weights.path_of(name))


def unsupported_keys(release: Release, draft: Checkpoint, kind: str, handled: Collection[str]) -> Iterator[Issue]:
    """Yield an issue for each key that changes the engine's draft class, and that eagle3-spec does not support."""
    for key in release.draft_keys.get(kind, ()):
        if key in type(draft.parsed.flat).model_fields or key in handled or "." in key:
            continue
        value = lookup(draft.parsed.data, path := draft.parsed.path_of(key))
        if value not in (ABSENT, None) and bool(value) != (key in release.keys_on_by_default):
            yield Issue("unknown", f"reads the config's {key}, whose effect eagle3-spec does not know", path=path)


def required_setting_edits(release: Release, draft: Checkpoint) -> Iterator[tuple[ConfigPath, object]]:
    """Yield (key, value) for each setting that the config has only under keys that this release ignores."""
    spec = draft.from_weights

    def is_read(key: ConfigPath) -> bool:
        return bool(release.reads(spec.layer_kind, dotted(key)))

    values_read = read_settings(draft.parsed, draft.algorithm.spec_class, is_read)
    for row in (row for row in spec.plain_settings() if values_read[row.name] != getattr(spec, row.name)):
        keys = sorted(filter(is_read, row.keys), key=lambda key: key != spec.path_of(row.name))
        yield from ((key, getattr(spec, row.name)) for key in keys[:1])


def parsed_spec(release: Release, draft: Checkpoint, kind: str, rope: Rope) -> DraftSpec:
    """The draft as an engine builds it that reads the config through transformers."""
    spec = spec_in_engine(release, draft, kind, rope)
    if spec.hidden_act != "silu":
        raise EngineFailure(f"refuses the activation {spec.hidden_act}", "activation", spec.path_of("hidden_act"))
    if release.transformers > 4 and spec.model_type == "llama" and spec.hidden_size % spec.num_attention_heads:
        reason = "runs on transformers 5, which refuses a llama config whose heads do not divide hidden_size"
        raise EngineFailure(reason, "heads", spec.path_of("num_attention_heads"))
    if spec.model_type == "llama4_text" and release.reads(kind, "intermediate_size_mlp"):
        width = draft.parsed.data.get("intermediate_size_mlp", 16384)  # transformers' default
        return replace(spec, intermediate_size=width if type(width) is int and width > 0 else spec.intermediate_size)
    return spec


def refuse_nested(draft: Checkpoint) -> None:
    if draft.from_weights.trainer_format.nested:
        reason = "does not read the speculators layout, which has no top-level model_type"
        raise EngineFailure(reason, path=("speculators_config",))


def nulls(draft: Checkpoint, *keys: str) -> list[str]:
    """The keys for which a flat config states null. Most engines tell that from an absent key."""
    return [
        key
        for key in keys
        if not draft.from_weights.trainer_format.nested and lookup(draft.parsed.data, (key,)) is None
    ]


def refuse_null(draft: Checkpoint, *keys: str) -> None:
    if found := nulls(draft, *keys):
        raise EngineFailure(f"raises because {found[0]} is null", path=(found[0],))


def needs_remote_code(release: Release, draft: Checkpoint) -> bool:
    """Whether the target's config or tokenizer loads only with its own code. transformers 4 lacks many classes."""
    if (files := draft.target_files) is None:
        return False
    is_built_in = files.spec.built_in and release.transformers > 4
    return (files.spec.remote_code and not is_built_in) or files.has_tokenizer_code
