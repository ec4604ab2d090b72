"""The settings with which an engine builds a draft. A setting is off unless the release is known to read its key."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import Issue
from eagle3_spec.facts.releases import Release
from eagle3_spec.spec.config.models import ConfigV2
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.normalise import read_settings, stated_windows
from eagle3_spec.spec.pointers import ABSENT, Place, dotted, lookup
from eagle3_spec.spec.rope import Rope
from eagle3_spec.spec.settings import PLAIN_SETTINGS
from eagle3_spec.spec.tensors.table import Row, tensor_table

# For each bias setting, a module whose bias shows that the engine applies that setting.
_BIAS_MARKERS = {"attention_bias": "q_proj", "mlp_bias": "down_proj", "bias": "fc"}
_FIRST_PARTS = {"qkv_proj": "q_proj", "gate_up_proj": "gate_proj"}
# The readers account for these keys, although no config model has them.
_MODELLED_KEYS = ("intermediate_size_mlp", "num_aux_layers", "target_layer_count")


def spec_in_engine(release: Release, draft: Checkpoint, kind: str, rope: Rope) -> DraftSpec:
    """The draft with the config's sizes, and with only those settings that this kind of draft class reads."""
    config, biased = draft.parsed.flat, _biased_modules(release, draft, kind)
    settings = read_settings(draft.parsed, partial(_is_read, release, draft, kind))
    settings |= {name: module in biased for name, module in _BIAS_MARKERS.items()}
    settings |= {"mla": kind == "mla", "qk_norm": kind == "qwen3"}
    windows = stated_windows(config) if release.reads(kind, "sliding_window") else {}
    return replace(draft.declared, **settings, rope=rope, windows=windows, num_hidden_layers=config.num_hidden_layers)


def _is_read(release: Release, draft: Checkpoint, kind: str, key: Place) -> bool:
    """Whether the draft class sees this key. For a speculators config, vLLM forwards only some top-level keys."""
    must_be_copied = draft.spec.dialect.nested and draft.parsed.place(*key) == key
    is_lost = must_be_copied and "speculators" in release.draft_keys and not release.reads("speculators", dotted(key))
    return bool(release.reads(kind, dotted(key))) and not is_lost


def _biased_modules(release: Release, draft: Checkpoint, kind: str) -> set[str]:
    by_key = release.biases.get(kind, {})
    return {module for key, modules in by_key.items() if getattr(draft.declared, key) for module in modules}


def parameter_table(release: Release, draft: Checkpoint, built: DraftSpec, stored: set[str]) -> dict[str, Row]:
    """The parameters of the model that the engine builds. It has only the biases that its constructor makes."""
    biased = _biased_modules(release, draft, built.layer_kind)
    table = tensor_table(replace(built, attention_bias=True, mlp_bias=True, bias=True), stored)
    modules = {name: name.split(".")[-2] for name, row in table.items() if row.kind == "bias"}
    absent = {name for name, module in modules.items() if _FIRST_PARTS.get(module, module) not in biased}
    return {name: row for name, row in table.items() if name not in {*absent, "t2d"}}


def undetermined_settings(release: Release, draft: Checkpoint, kind: str) -> Iterator[Issue]:
    """Yield an issue for each setting that is on, if the facts cannot tell whether the class reads it."""
    if kind not in release.partly_traced:
        return
    surely = read_settings(draft.parsed, lambda key: release.reads(kind, dotted(key)) is True)
    possibly = read_settings(draft.parsed, lambda key: release.reads(kind, dotted(key)) is not False)
    names = [name for name in surely if surely[name] != possibly[name]]
    names += ["sliding_window"] if draft.declared.windows and not release.reads(kind, "sliding_window") else []
    for name in names:
        yield Issue("unknown", f"is not known to read {name}", place=draft.spec.place(name))


def unsupported_keys(release: Release, draft: Checkpoint, kind: str) -> Iterator[Issue]:
    """Yield an issue for each key that changes the engine's draft class, and that eagle3-spec does not support."""
    for key in release.draft_keys.get(kind, ()):
        if key in ConfigV2.model_fields or key in _MODELLED_KEYS or "." in key:
            continue
        value = lookup(draft.parsed.data, place := draft.parsed.place(key))
        if value not in (ABSENT, None) and bool(value) != (key in release.keys_on_by_default):
            yield Issue("unknown", f"reads the config's {key}, whose effect eagle3-spec does not know", place=place)


def required_setting_edits(release: Release, draft: Checkpoint) -> Iterator[tuple[Place, object]]:
    """Yield (key, value) for each setting that the config has only under keys that this release ignores."""
    spec = draft.spec

    def is_read(key: Place) -> bool:
        return bool(release.reads(spec.layer_kind, dotted(key)))

    in_engine = read_settings(draft.parsed, is_read)
    for row in (row for row in PLAIN_SETTINGS if in_engine[row.name] != getattr(spec, row.name)):
        keys = sorted(filter(is_read, row.keys), key=lambda key: key != spec.place(row.name))
        yield from ((key, getattr(spec, row.name)) for key in keys[:1])
