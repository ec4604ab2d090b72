"""Parse a DFlash or DSpark config in any trainer format, and build the `BlockSpec` that it describes."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from eagle3_spec.algorithms.dflash.config import BlockConfig, SpeculatorsBlockConfig, block_options, standard_config
from eagle3_spec.algorithms.dflash.formats import SPECULATORS, STANDARD, TRANSFORMERS, format_of
from eagle3_spec.algorithms.dflash.identity import DEEPSPEC_CLASS, DFLASH_CLASS
from eagle3_spec.algorithms.dflash.spec import ID_OFFSETS, OPTIONS_KEY, BlockSpec, WindowKind
from eagle3_spec.spec.config.parse import ParsedConfig, parse_config
from eagle3_spec.spec.draft import Taps, ascending, shifted
from eagle3_spec.spec.normalise import configured_windows, decoder_fields
from eagle3_spec.spec.paths import ABSENT, ConfigPath, lookup
from eagle3_spec.spec.target import TargetSpec

if TYPE_CHECKING:
    from eagle3_spec.algorithms.base import Algorithm

CAUSAL_KEYS: tuple[ConfigPath, ...] = (("is_causal",), (OPTIONS_KEY, "causal"), (OPTIONS_KEY, "causal_head"))
_PLACEHOLDERS = {"architectures": [DFLASH_CLASS], "model_type": "qwen3", "speculators_model_type": "dflash"}
# The defaults of speculators' DSpark config.
_SPECULATORS_HEADS = {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True}
_SPECULATORS_BLOCK_SIZE = 8
_BLOCK_SETTINGS = [row for row in BlockSpec.field_settings() if row.keys and row.keys[0][0] == OPTIONS_KEY]


def read_config(config: dict[str, Any]) -> ParsedConfig:
    return parse_config(config, format_of(config), _PLACEHOLDERS)


def values_at(config: BlockConfig, *paths: ConfigPath) -> dict[ConfigPath, Any]:
    """Return the value of each of these keys that the config sets, in the order of `paths`. Null counts as not set."""
    data = config.model_dump(include={str(path[0]) for path in paths}, exclude_unset=True, exclude_none=True)
    return {path: value for path in paths if (value := lookup(data, path)) is not ABSENT}


def first_value(config: BlockConfig, *paths: ConfigPath, default: Any = None) -> Any:
    return next(iter(values_at(config, *paths).values()), default)


def id_lists(parsed: ParsedConfig) -> dict[ConfigPath, list[int]]:
    """Return the config's lists of target layer ids by their paths. The trainer's own list is first."""
    return values_at(standard_config(parsed), *dict.fromkeys((parsed.trainer_format.ids_path, *ID_OFFSETS)))


def guessed_taps(target_layers: int, draft_layers: int) -> Taps:
    """Return the taps that SGLang uses if the config lists none: one for each draft layer, spread over the target."""
    if draft_layers == 1:
        return (target_layers // 2 + 1,)
    span = target_layers - 4
    return shifted(tuple(round(1 + index * span / (draft_layers - 1)) for index in range(draft_layers)))


def build_spec(algorithm: "Algorithm", parsed: ParsedConfig, target: TargetSpec | None) -> BlockSpec:
    config = standard_config(parsed)
    fields = decoder_fields(parsed, BlockSpec, qk_norm=True, mla=False)
    unset = {row.name for row in _BLOCK_SETTINGS if not values_at(config, *row.keys)}
    fields |= {name: value for name, value in _trainer_defaults(algorithm, parsed).items() if name in unset}
    fields |= {
        "defaulted": fields["defaulted"] - {row.name for row in _BLOCK_SETTINGS} | unset,
        "optional_flags": frozenset(unset & {"enable_confidence_head"}),
        "windows": _trained_windows(parsed),
        # Trainers copy these two keys from the target, but neither they nor the engines apply them.
        "tie_word_embeddings": False,
        "mlp_bias": False,
    }
    fields["causal_layers"] = _causal_layers(parsed, fields["windows"])

    ids = {path: tuple(layer_ids) for path, layer_ids in id_lists(parsed).items() if layer_ids}
    ids_path = next(iter(ids), parsed.trainer_format.ids_path)
    fields["paths"] |= _own_paths(parsed, unset) | {"num_aux_hidden_states": ids_path}
    is_from_speculators = parsed.trainer_format is SPECULATORS or "speculators_version" in parsed.data
    window_kind: WindowKind = "row" if parsed.trainer_format is TRANSFORMERS else "context"
    spec = BlockSpec(
        **fields,
        algorithm=algorithm,
        ids=ids,
        num_aux_hidden_states=len(ids[ids_path]) if ids else config.num_hidden_layers,
        is_from_speculators=is_from_speculators,
        window_kind="anchor" if is_from_speculators else window_kind,
    )
    if target and "vocab_size" in spec.defaulted:  # transformers' draft has no vocabulary of its own
        spec = replace(spec.with_value("vocab_size", target.vocab_size), defaulted=spec.defaulted)
    if not ids:
        return replace(spec, taps=guessed_taps(target.layers, spec.num_hidden_layers) if target else None)
    taps = shifted(ids[ids_path], ID_OFFSETS[ids_path])
    if len({ascending(shifted(layer_ids, ID_OFFSETS[path])) for path, layer_ids in ids.items()}) > 1:
        spec = replace(spec, taps_ambiguity="The config's lists of layer ids name different layers.")
    # speculators gets the hidden states from vLLM, in layer order. The other trainers keep the order of the list.
    return replace(spec, taps=ascending(taps) if spec.is_from_speculators else taps)


def _trainer_defaults(algorithm: "Algorithm", parsed: ParsedConfig) -> dict[str, Any]:
    """Return the values that the trainer uses for the settings that the config leaves out."""
    config = standard_config(parsed)
    if isinstance(parsed.model, SpeculatorsBlockConfig):
        is_dspark = parsed.model.speculators_model_type == "dspark"
        block_size = config.block_size or _SPECULATORS_BLOCK_SIZE
        # Releases without the key sample_from_anchor had no such layout. Their number of draft tokens shows that.
        tokens = [method.speculative_tokens for method in parsed.model.speculators_config.proposal_methods]
        defaults = {"block_size": block_size, "sample_from_anchor": is_dspark and tokens[:1] != [block_size - 1]}
        return defaults | (_SPECULATORS_HEADS if is_dspark else {})
    is_anchor_first = algorithm.name == "dspark" or config.architectures[0] == DEEPSPEC_CLASS
    bonus_anchor = config.dspark_bonus_anchor
    return {
        "sample_from_anchor": is_anchor_first if bonus_anchor is None else not bonus_anchor,
        "enable_confidence_head": bool(block_options(config).confidence_head_alpha),
    }


def windows_with_options(config: BlockConfig) -> dict[int, int]:
    """Return the window size of each sliding-window layer, with use_swa and swa_window_size applied."""
    options = block_options(config)
    windows = configured_windows(config)
    marked = [index for index, name in enumerate(config.layer_types or ()) if name == "sliding_attention"]
    sliding = marked or list(range(config.num_hidden_layers) if options.use_swa else windows)
    size = options.swa_window_size or (config.sliding_window if options.use_swa or windows else None)
    return dict.fromkeys(sliding, size) if size else {}


def _trained_windows(parsed: ParsedConfig) -> dict[int, int]:
    """Return each layer's window as the engines count it, which is with the row's own position."""
    windows = windows_with_options(standard_config(parsed))
    # transformers does not count the row's own position.
    return {layer: size + 1 for layer, size in windows.items()} if parsed.trainer_format is TRANSFORMERS else windows


def _causal_layers(parsed: ParsedConfig, windows: dict[int, int]) -> tuple[int, ...]:
    config = standard_config(parsed)
    stated = None if parsed.trainer_format is SPECULATORS else first_value(config, *CAUSAL_KEYS)
    if stated is not None:
        return tuple(range(config.num_hidden_layers)) if stated else ()
    return () if config.sliding_window_non_causal or parsed.trainer_format is TRANSFORMERS else tuple(windows)


def _own_paths(parsed: ParsedConfig, unset: set[str]) -> dict[str, ConfigPath]:
    """Return the keys that findings point to, where the table of settings does not give the right one."""
    config = standard_config(parsed)
    paths = {"causal_layers": next(iter(values_at(config, *CAUSAL_KEYS)), ("is_causal",))}
    if parsed.trainer_format is SPECULATORS:
        paths["causal_layers"] = ("sliding_window_non_causal",)
    elif parsed.trainer_format is STANDARD and "mask_token_id" in unset:
        paths["mask_token_id"] = (OPTIONS_KEY, "mask_token_id")
    return paths
