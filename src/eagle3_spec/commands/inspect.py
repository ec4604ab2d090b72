"""`inspect`: the spec sheet of a draft."""

from collections import Counter
from contextlib import suppress

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import check_positive
from eagle3_spec.commands.launch import plan_launch
from eagle3_spec.engines import DEFAULT_ENGINES, ENGINES, engine_for
from eagle3_spec.engines.reading import uneven_sizes
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import SourceLike, locate
from eagle3_spec.report.inspection import COMPONENTS, Inspection, Memory, Origin, RopeSettings
from eagle3_spec.report.launch import Launch
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.paths import pointer
from eagle3_spec.spec.tensors.sizes import cache_bytes, count_parameters, counted_rows, weights_bytes
from eagle3_spec.spec.tensors.table import Row, usual_tensors

_SIZES = ("num_hidden_layers", "hidden_size", "target_hidden_size", "intermediate_size", "num_attention_heads")
_ORIGINS = {"own": "its own", "tied": "tied", "target": "the target's"}


def inspect_checkpoint(
    source: SourceLike, target: SourceLike | None = None, tp: int | None = None, *, cached_tokens: int | None = None
) -> Inspection:
    """Describe a draft, from its config, the headers of its weights files and its vocabulary maps.

    Args:
        source: The draft: a folder, a weights file in one, a lone config, or a Hub repository.
        target: The model that it is for. With it, the result has the launch command for each engine.
            `launch_command` also reads the values of local weights, and so may refuse a command that is shown here.
        tp: The tensor-parallel size, for those commands and for the memory on each GPU.
        cached_tokens: The tokens that the server's key/value cache holds, for the memory on each GPU.

    Raises:
        UsageError: An argument is wrong, or a source does not exist.
        InvalidCheckpointError: The files are too broken to describe. A draft with lesser errors is described.
        CannotCheckError: The draft could not be read, or is a variant that is not covered.
    """
    return spec_sheet(source, target, tp, cached_tokens, is_public=False)


def spec_sheet(
    source: SourceLike, target: SourceLike | None, tp: int | None, cached_tokens: int | None, is_public: bool
) -> Inspection:
    """The launch commands of a public sheet, such as one for a model card, hold no local path."""
    check_positive("tp", tp)
    check_positive("cached_tokens", cached_tokens)
    opened, location = None if target is None else open_target(target), locate(source)
    keys = tuple(key for key in ENGINES if opened and ENGINES[key].loads(location.config_container))
    checked = check(location, Options(location.header_depth, opened, keys, tp, report_verdicts=False))
    if checked.draft.parameters is None:
        checked.report.raise_for_errors()
    if opened:
        checked.raise_if_undecided()
    memory = _memory(checked.draft, tp or 1, cached_tokens or 0) if tp or cached_tokens else None
    return _describe(checked, {key: plan_launch(checked, key, is_public) for key in keys}, memory)


def _describe(checked: CheckResult, launches: dict[str, Launch], memory: Memory | None) -> Inspection:
    draft, spec, report = checked.draft, checked.draft.from_weights, checked.report
    rows, rope = counted_rows(spec, draft.complete_layout), spec.rope
    by_role, ids = _parameters_by_role(spec, rows), {path: list(ids) for path, ids in spec.ids.items() if ids}
    embedding: Origin = "own" if "embedding" in by_role else "target"
    head: Origin = "own" if "head" in by_role else "tied" if spec.tie_word_embeddings else "target"
    options = [flag for flag in (*spec.layer_flags(), "quantised") if flag != "mla" and getattr(spec, flag)]
    labels = {item.ids_path: item.title for item in spec.algorithm.formats}
    for path in filter(None, (engine_for(key).ids_path for key in DEFAULT_ENGINES)):
        labels[path] = "top level" if len(path) == 1 else str(path[0])
    factor = None if rope.kind == "default" else rope.factor
    tensors = draft.tensors.values() if draft.complete_layout else usual_tensors(spec)
    types = sorted({tensor.type_name for tensor in tensors if tensor.is_quantised})
    return Inspection(
        source=report.source,
        revision=report.revision,
        dialect=spec.trainer_format.name,
        contract=report.contract,
        errors=len(checked.draft_errors),
        files=_files(draft),
        architecture=_architecture(spec)
        | {"options": ", ".join(options) or None, "quantised as": ", ".join(types) or None},
        aux_states=spec.tap_count if spec.uses_taps else 0,
        aux_ids={labels[path]: values for path, values in ids.items()},
        taps=list(spec.taps) if spec.taps else None,
        vocab_size=spec.vocab_size,
        draft_vocab_size=spec.draft_vocab_size,
        embedding=_ORIGINS[embedding],
        head=_ORIGINS[head],
        parameters=count_parameters(spec, draft.complete_layout),
        components=_components(by_role),
        kv_cache_bytes_per_token=cache_bytes(spec),
        launch=launches,
        embedding_origin=embedding,
        head_origin=head,
        rope=RopeSettings(type=rope.kind, theta=rope.theta, factor=factor, partial_rotary_factor=rope.share),
        options=options,
        aux_ids_by_pointer={pointer(path): values for path, values in ids.items()},
        parameters_by_role=by_role,
        weights_bytes=sum(tensor.nbytes for tensor in tensors),
        memory=memory,
    )


def _files(draft: Checkpoint) -> dict[str, int]:
    location, sizes = draft.location, {}
    for name in [location.config_name] if location.is_one_file else draft.source.names:
        with suppress(FileFault):
            if location.is_one_file or not name.startswith("."):
                sizes[name] = draft.source.size(name)
    return sizes


def _architecture(spec: DraftSpec) -> dict[str, int | float | str | None]:
    rope = spec.rope
    return {
        "architecture": spec.architecture,
        "dtype": spec.dtype,
        **{field: getattr(spec, field) for field in (*_SIZES, *spec.attention_sizes)},
        "max_position_embeddings": rope.max_length,
        "rope_theta": rope.theta,
        "rope_type": rope.kind if rope.kind == "default" else f"{rope.kind} × {rope.factor:g}",
        "partial_rotary_factor": rope.share if rope.share < 1 else None,
        "sliding_window": next(iter(spec.windows.values()), None),
        "rms_norm_eps": spec.rms_norm_eps,
    }


def _parameters_by_role(spec: DraftSpec, rows: list[Row]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for row in rows:
        if row.role == "fused_qkv":
            queries = row.elements * spec.num_attention_heads * spec.head_dim // row.shape[0]
            sizes.update(query=queries, key_value=row.elements - queries)
        else:
            sizes[row.role] += row.elements
    return dict(sizes)


def _components(by_role: dict[str, int]) -> dict[str, int]:
    sizes = {label: sum(by_role.get(role, 0) for role in roles) for label, roles in COMPONENTS.items()}
    return {label: size for label, size in sizes.items() if size}


def _memory(draft: Checkpoint, tp: int, tokens: int) -> Memory:
    weights, cache = weights_bytes(draft.layout_or_assumed, tp), tokens * cache_bytes(draft.from_weights, tp)
    splits = not any(uneven_sizes(engine_for(key), draft.from_weights, None, tp) for key in DEFAULT_ENGINES)
    return Memory(
        tp=tp,
        cached_tokens=tokens,
        weights_bytes=weights,
        cache_bytes=cache,
        total_bytes=weights + cache,
        splits=splits,
    )
