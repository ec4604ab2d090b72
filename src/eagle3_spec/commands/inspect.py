"""The `inspect` command: describe a draft's architecture, parameters and memory use."""

from collections import Counter
from contextlib import suppress

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.checkpoint.target import open_target
from eagle3_spec.commands.arguments import check_positive
from eagle3_spec.commands.launch import plan_launch
from eagle3_spec.engines import DEFAULT_ENGINES, ENGINES, engine_for
from eagle3_spec.engines.checks import uneven_sizes
from eagle3_spec.errors import CannotCheckError
from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.locate import Location, SourceLike, locate
from eagle3_spec.report.inspection import COMPONENTS, Inspection, Memory, Origin, RopeSettings
from eagle3_spec.report.launch import Launch
from eagle3_spec.report.vocab import Script
from eagle3_spec.rules.context import Options
from eagle3_spec.rules.families.vocab import FAMILY as VOCAB_FAMILY
from eagle3_spec.rules.runner import CheckResult, check
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.paths import ConfigPath, dotted, pointer
from eagle3_spec.spec.tensors.sizes import (
    cache_bytes,
    count_parameters,
    counted_rows,
    target_cache_bytes,
    weights_bytes,
)
from eagle3_spec.spec.tensors.table import Row, usual_tensors

_SIZES = ("num_hidden_layers", "hidden_size", "target_hidden_size", "intermediate_size", "num_attention_heads")
_ORIGIN_LABELS = {"own": "its own", "tied": "tied", "target": "the target's"}


def inspect_checkpoint(
    source: SourceLike,
    target: SourceLike | None = None,
    tp: int | None = None,
    *,
    cached_tokens: int | None = None,
    draft_config: SourceLike | None = None,
) -> Inspection:
    """Describe a draft: its architecture, taps, vocabulary, parameter counts and memory use.

    This is fast even for a draft on the Hub, because it reads only the config, the headers of the weights files and the
    vocabulary maps. A draft with errors is described too, as long as its parameters can be counted.

    Args:
        source: The draft: a checkpoint folder, a weights file in one, a GGUF file, a config file or a Hub repository.
        target: The model that the draft was trained for. If it is given, the result includes a launch command for
            each engine, and the scripts that the draft can write if the target's tokenizer is on this machine.
            `launch_command` also checks the values of local weights, so it may reject a draft that gets
            a command here.
        tp: The tensor-parallel size, which is used for the launch commands and for the memory on each GPU.
        cached_tokens: The number of tokens in the server's KV cache, which is used for the memory on each GPU.
        draft_config: For a SpecForge training state, the config file that the run was started with. The default is
            the config.json in the checkpoint's folder, or else in the run's folder.

    Returns:
        The description. `memory` is None unless `tp` or `cached_tokens` is given.

    Raises:
        UsageError: An argument is invalid, or the draft or the target does not exist.
        InvalidCheckpointError: The files are too broken to describe.
        CannotCheckError: The draft could not be read, or is an unsupported variant.
    """
    result = check_headers(locate(source, draft_config=draft_config), target, tp)
    return describe_draft(result, cached_tokens, hide_local_paths=False)


def check_headers(location: Location, target: SourceLike | None, tp: int | None) -> CheckResult:
    """Check the draft without its weights' values, against every engine that can load its file format."""
    check_positive("tp", tp)
    opened_target = None if target is None else open_target(target)
    algorithm = Checkpoint(location, with_weights=False, target=None).algorithm
    usable = (key for key, engine in ENGINES.items() if opened_target and engine.can_serve(location.config_container))
    engines = tuple(key for key in usable if engine_for(key, algorithm).can_check(algorithm))
    result = check(location, Options(location.header_depth, opened_target, engines, tp, report_verdicts=False))
    # Errors are allowed, unless they prevent counting the parameters, or the config may not be a training state's own.
    if result.draft.parameters is None or (location.is_training_state and result.errors_from("files", "training")):
        result.report.raise_for_errors()
    if opened_target:
        result.raise_if_undecided()
    return result


def describe_draft(result: CheckResult, cached_tokens: int | None, hide_local_paths: bool) -> Inspection:
    """Return the spec sheet of a checked draft. Text that gets published needs `hide_local_paths` for its commands."""
    check_positive("cached_tokens", cached_tokens)
    tp = result.options.tp
    memory = _memory_per_gpu(result.draft, tp or 1, cached_tokens or 0) if tp or cached_tokens else None
    launches = {key: plan_launch(result, key, hide_local_paths) for key in result.options.engines}
    return _describe(result, launches, memory)


def _describe(result: CheckResult, launches: dict[str, Launch], memory: Memory | None) -> Inspection:
    draft = result.draft
    spec = draft.from_weights
    rope = spec.rope
    by_role = _parameters_by_role(spec, counted_rows(spec, draft.complete_layout))
    by_component = {label: sum(by_role.get(role, 0) for role in roles) for label, roles in COMPONENTS.items()}
    embedding: Origin = "own" if "embedding" in by_role else "target"
    head: Origin = "own"
    if "head" not in by_role:
        head = "tied" if spec.tie_word_embeddings else "target"
    id_lists = {path: list(ids) for path, ids in spec.ids.items() if ids}
    id_labels = _id_list_labels(spec)
    options = [flag for flag in (*spec.layer_flags(), "quantised") if flag != "mla" and getattr(spec, flag)]
    tensors = draft.tensors.values() if draft.complete_layout else usual_tensors(spec)
    quantised_types = sorted({tensor.type_name for tensor in tensors if tensor.is_quantised})
    return Inspection(
        source=result.report.source,
        revision=result.report.revision,
        dialect=spec.trainer_format.name,
        contract=result.report.contract,
        errors=len(result.draft_errors),
        files=_file_sizes(draft),
        architecture=_architecture(spec, options, quantised_types),
        aux_states=spec.tap_count if spec.uses_taps else 0,
        aux_ids={id_labels[path]: ids for path, ids in id_lists.items()},
        taps=list(spec.taps) if spec.taps else None,
        vocab_size=spec.vocab_size,
        draft_vocab_size=spec.draft_vocab_size,
        embedding="a copy of the target's" if draft.has_copied_embedding else _ORIGIN_LABELS[embedding],
        head=_ORIGIN_LABELS[head],
        parameters=count_parameters(spec, draft.complete_layout),
        components={label: size for label, size in by_component.items() if size},
        kv_cache_bytes_per_token=cache_bytes(spec),
        launch=launches,
        algorithm=spec.algorithm.name,
        embedding_origin=embedding,
        head_origin=head,
        rope=RopeSettings(
            type=rope.kind,
            theta=rope.theta,
            factor=None if rope.kind == "default" else rope.factor,
            partial_rotary_factor=rope.rotary_fraction,
        ),
        options=options,
        aux_ids_by_pointer={pointer(path): ids for path, ids in id_lists.items()},
        parameters_by_role=by_role,
        weights_bytes=sum(tensor.nbytes for tensor in tensors),
        scripts=_scripts(result),
        memory=memory,
        target_kv_cache_bytes_per_token=target_cache_bytes(spec, draft.target) if draft.target else None,
        embedding_is_copy=draft.has_copied_embedding,
    )


def _scripts(result: CheckResult) -> dict[str, Script] | None:
    """Count the draft's tokens by script, if its map is valid and the target's tokenizer needs no download."""
    draft = result.draft
    has_map_error = any(error.family is VOCAB_FAMILY for error in result.errors)
    if not (draft.target_files and draft.complete_layout) or has_map_error:
        return None
    from eagle3_spec.texts.scripts import count_scripts  # tokenizers is slow to import
    from eagle3_spec.texts.tokenizer import TargetTokenizer, tokenizer_file

    location = draft.target_files.location
    name = tokenizer_file(location)
    if name and not location.is_one_file and location.source.is_on_disk(name):
        with suppress(CannotCheckError):  # `vocab` says why a tokenizer cannot be read
            return count_scripts(TargetTokenizer(location), draft.vocabulary)
    return None


def _id_list_labels(spec: DraftSpec) -> dict[ConfigPath, str]:
    """Label each list of aux layer ids by its place in the config, or by its trainer if no engine reads the list."""
    if not spec.algorithm.has_default_taps:  # several trainers and engines then share each key
        return {path: dotted(path) for path in spec.ids}
    labels = {trainer_format.ids_path: trainer_format.title for trainer_format in spec.algorithm.formats}
    for key in DEFAULT_ENGINES:
        if path := engine_for(key).ids_path:
            labels[path] = "top level" if len(path) == 1 else str(path[0])
    return labels


def _file_sizes(draft: Checkpoint) -> dict[str, int]:
    if draft.location.is_one_file:
        names = [draft.location.config_name]
    else:
        names = [name for name in draft.source.names if not name.startswith(".")]
    sizes = {}
    for name in names:
        with suppress(FileFault):
            sizes[name] = draft.source.size(name)
    return sizes


def _architecture(
    spec: DraftSpec, options: list[str], quantised_types: list[str]
) -> dict[str, int | float | str | None]:
    rope = spec.rope
    return {
        "architecture": spec.architecture,
        "dtype": spec.dtype,
        **{field: getattr(spec, field) for field in (*_SIZES, *spec.attention_sizes)},
        "max_position_embeddings": rope.max_length,
        "rope_theta": rope.theta,
        "rope_type": rope.kind if rope.kind == "default" else f"{rope.kind} × {rope.factor:g}",
        "partial_rotary_factor": rope.rotary_fraction if rope.rotary_fraction < 1 else None,
        "sliding_window": next(iter(spec.windows.values()), None),
        "rms_norm_eps": spec.rms_norm_eps,
        **spec.displayed_settings(),
        "options": ", ".join(options) or None,
        "quantised as": ", ".join(quantised_types) or None,
    }


def _parameters_by_role(spec: DraftSpec, rows: list[Row]) -> dict[str, int]:
    """Count the parameters by tensor role. A fused qkv_proj is split into its query and key/value parts."""
    sizes: Counter[str] = Counter()
    for row in rows:
        if row.role == "fused_qkv":
            queries = row.elements * spec.num_attention_heads * spec.head_dim // row.shape[0]
            sizes.update(query=queries, key_value=row.elements - queries)
        else:
            sizes[row.role] += row.elements
    return dict(sizes)


def _memory_per_gpu(draft: Checkpoint, tp: int, tokens: int) -> Memory:
    weights = weights_bytes(draft.layout_or_assumed, tp)
    cache = tokens * cache_bytes(draft.from_weights, tp)
    splits_evenly = not any(uneven_sizes(engine_for(key), draft.from_weights, None, tp) for key in DEFAULT_ENGINES)
    return Memory(
        tp=tp,
        cached_tokens=tokens,
        weights_bytes=weights,
        cache_bytes=cache,
        total_bytes=weights + cache,
        splits=splits_evenly,
    )
