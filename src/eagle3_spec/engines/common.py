"""Steps that several engines share when they read a config."""

from dataclasses import replace

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.engines.issues import EngineFailure
from eagle3_spec.engines.settings import spec_in_engine
from eagle3_spec.facts.releases import Release
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.pointers import Place, lookup
from eagle3_spec.spec.rope import Rope


def parsed_spec(release: Release, draft: Checkpoint, kind: str, rope: Rope) -> DraftSpec:
    """The draft as an engine builds it that reads the config through transformers."""
    spec = spec_in_engine(release, draft, kind, rope)
    if spec.hidden_act != "silu":
        raise EngineFailure(f"refuses the activation {spec.hidden_act}", "activation", spec.place("hidden_act"))
    if release.transformers > 4 and spec.model_type == "llama" and spec.hidden_size % spec.num_attention_heads:
        reason = "runs on transformers 5, which refuses a llama config whose heads do not divide hidden_size"
        raise EngineFailure(reason, "heads", spec.place("num_attention_heads"))
    if spec.model_type == "llama4_text" and release.reads(kind, "intermediate_size_mlp"):
        width = draft.parsed.data.get("intermediate_size_mlp", 16384)  # transformers' default
        return replace(spec, intermediate_size=width if type(width) is int and width > 0 else spec.intermediate_size)
    return spec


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
