"""The spec sheet of a draft: what `inspect` shows."""

from collections import Counter
from contextlib import suppress

from eagle3_spec.checkpoint import Checkpoint
from eagle3_spec.engines.launch import Launch
from eagle3_spec.engines.taps import trained_taps
from eagle3_spec.io.faults import FileFault
from eagle3_spec.report import Parameters, Record, Report, Text
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.parameters import count_parameters, counted_rows
from eagle3_spec.spec.table import EMBEDDING, HEAD, MAPS, Row
from eagle3_spec.spec.tensors import BITS, FLOATS
from eagle3_spec.target import Target

COMPONENTS = (
    "embedding",
    "fc",
    "attention: query, output",
    "attention: key, value",
    "MLP",
    "norms",
    "head",
    "vocabulary maps",
)
_SIZES = ("num_hidden_layers", "hidden_size", "target_hidden_size", "intermediate_size", "num_attention_heads")
_GROUPED = ("num_key_value_heads", "head_dim")
_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_SWITCHES = (
    "fc_norm",
    "norm_before_fc",
    "norm_before_residual",
    "norm_output",
    "qk_norm",
    "attention_bias",
    "mlp_bias",
    "bias",
    "quantised",
)


class Sheet(Record):
    source: Text
    revision: str | None
    dialect: str
    contract: str | None
    errors: int
    """What `validate` finds at depth structure, or config."""
    files: dict[Text, int]
    architecture: dict[str, int | float | Text | None]
    aux_states: int
    aux_ids: dict[str, list[int]]
    taps: list[int] | None
    """Those that the draft was presumably trained on, where the files given tell."""
    vocab_size: int
    draft_vocab_size: int
    embedding: str
    head: str
    parameters: Parameters
    components: dict[str, int]
    kv_cache_bytes_per_token: int
    launch: dict[str, Launch]


def make_sheet(checkpoint: Checkpoint, report: Report, target: Target | None, launches: dict[str, Launch]) -> Sheet:
    spec, weights = checkpoint.spec, checkpoint.weights
    assert spec is not None
    layout = checkpoint.layout if weights and weights.complete else None
    rows = counted_rows(spec, layout)
    names = {row.name for row in rows}
    ids = {"eagle_config": spec.nested_ids, "top level": spec.top_level_ids, "AngelSlim": spec.angelslim_ids}
    return Sheet(
        source=report.source,
        revision=report.revision,
        dialect=spec.dialect,
        contract=report.contract,
        errors=len(report.failures),
        files=_files(checkpoint),
        architecture=_architecture(spec),
        aux_states=spec.num_aux_hidden_states if spec.use_aux_hidden_state else 0,
        aux_ids={place: list(values) for place, values in ids.items() if values},
        taps=list(taps) if (taps := trained_taps(spec, target.spec if target else None).taps) else None,
        launch=launches,
        vocab_size=spec.vocab_size,
        draft_vocab_size=spec.draft_vocab_size,
        embedding="its own" if EMBEDDING in names else "the target's",
        head="its own" if HEAD in names else "tied" if spec.tie_word_embeddings else "the target's",
        parameters=count_parameters(spec, layout),
        components=_components(spec, rows),
        kv_cache_bytes_per_token=_cache_bytes(spec),
    )


def _files(checkpoint: Checkpoint) -> dict[str, int]:
    location, sizes = checkpoint.location, {}
    for name in [location.config_name] if location.lone_config else checkpoint.source.names:
        with suppress(FileFault):
            if location.lone_config or not name.startswith("."):
                sizes[name] = checkpoint.source.size(name)
    return sizes


def _architecture(spec: DraftSpec) -> dict[str, int | float | str | None]:
    rope = spec.rope
    return {
        "architecture": spec.architecture,
        "dtype": spec.dtype,
        **{field: getattr(spec, field) for field in (*_SIZES, *(_LATENT if spec.mla else _GROUPED))},
        "max_position_embeddings": rope.max_length,
        "rope_theta": rope.theta,
        "rope_type": rope.kind if rope.kind == "default" else f"{rope.kind} × {rope.factor:g}",
        "partial_rotary_factor": rope.share if rope.share < 1 else None,
        "sliding_window": next(iter(spec.windows.values()), None),
        "rms_norm_eps": spec.rms_norm_eps,
        "options": ", ".join(flag for flag in _SWITCHES if getattr(spec, flag)) or None,
    }


def _component(row: Row) -> str:
    if row.kind == "norm":
        return "norms"
    if ".self_attn." in row.name:
        return "attention: key, value" if row.name.split(".")[3][0] in "kv" else "attention: query, output"
    named = {EMBEDDING: "embedding", HEAD: "head", **dict.fromkeys(MAPS, "vocabulary maps")}
    return named.get(row.name, "MLP" if ".mlp." in row.name else "fc")


def _components(spec: DraftSpec, rows: list[Row]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for row in rows:
        fused = (
            2 * spec.num_key_value_heads * spec.head_dim * row.elements // row.shape[0] if ".qkv_" in row.name else 0
        )
        sizes[_component(row)] += row.elements - fused
        sizes["attention: key, value"] += fused
    return {name: sizes[name] for name in COMPONENTS if sizes[name]}


def _cache_bytes(spec: DraftSpec) -> int:
    """MLA caches the latent and one rotary key. Without a stated dtype, the engines run in 16 bits."""
    width = spec.kv_lora_rank + spec.qk_rope_head_dim if spec.mla else 2 * spec.num_key_value_heads * spec.head_dim
    bits = next((BITS[code] for code, name in FLOATS.items() if name == spec.dtype), 16)
    return spec.num_hidden_layers * width * bits // 8
