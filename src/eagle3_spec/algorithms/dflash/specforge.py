"""What SpecForge really trained with. This applies to a DFlash or DSpark draft that is a training state."""

from collections.abc import Iterator

from eagle3_spec.algorithms.base import TrainedValue
from eagle3_spec.algorithms.dflash.config import standard_config
from eagle3_spec.algorithms.dflash.parse import CAUSAL_KEYS, values_at
from eagle3_spec.algorithms.dflash.spec import ID_OFFSETS, NESTED_IDS, BlockSpec
from eagle3_spec.spec.config.parse import ParsedConfig
from eagle3_spec.spec.draft import shifted
from eagle3_spec.spec.paths import ABSENT, ConfigPath
from eagle3_spec.spec.training_record import TrainingRecord

RECORDED = "the value that the training state records"


def trained_values(parsed: ParsedConfig, spec: BlockSpec, record: TrainingRecord) -> Iterator[TrainedValue]:
    """Yield each config value that differs from what SpecForge trained with. A run's options override its config."""
    config = standard_config(parsed)
    recorded = {key.removeprefix("dflash_").removeprefix("dspark_"): value for key, value in record.settings.items()}

    def corrections(values: dict[ConfigPath, object], paths: list[ConfigPath]) -> Iterator[TrainedValue]:
        in_config = values_at(config, *paths)
        return (TrainedValue(path, values[path], RECORDED) for path in paths if in_config.get(path) != values[path])

    for name in ("block_size", "mask_token_id"):
        if isinstance(value := recorded.get(name), int):
            paths = list(values_at(config, *spec.all_settings()[name].keys)) or [spec.path_of(name)]
            yield from corrections(dict.fromkeys(paths, value), paths)
    if isinstance(ids := recorded.get("target_layer_ids", record.layer_ids), tuple):
        lists: dict[ConfigPath, object] = {path: list(shifted(ids, 1 - offset)) for path, offset in ID_OFFSETS.items()}
        yield from corrections(lists, list(spec.ids) or [NESTED_IDS])
    layers = recorded.get("draft_num_hidden_layers")
    if isinstance(layers, int) and 0 < layers != spec.num_hidden_layers:
        yield TrainedValue(("num_hidden_layers",), layers, RECORDED)
        if config.layer_types:  # SpecForge changes the number of layers only if they all have one type
            yield TrainedValue(("layer_types",), config.layer_types[:1] * min(layers, 1000), RECORDED)
    if spec.dtype is None and "dtype" not in parsed.invalid_keys:
        yield TrainedValue(("dtype",), record.dtype or "bfloat16", "the dtype that SpecForge trained in")
    yield from _ignored_settings(parsed, spec)


def _ignored_settings(parsed: ParsedConfig, spec: BlockSpec) -> Iterator[TrainedValue]:
    """Yield the keys that SpecForge ignores. They add no tensor, so nothing else shows that they were not trained."""
    settings = spec.all_settings()
    keys_in_use = {
        "is_causal": CAUSAL_KEYS if spec.causal_layers != tuple(spec.windows) else (),
        "is_neox_style": () if spec.is_neox_style else settings["is_neox_style"].keys,
    }
    if spec.sample_from_anchor != (spec.algorithm.name == "dspark"):
        keys_in_use["sample_from_anchor"] = settings["sample_from_anchor"].keys
    for name, keys in keys_in_use.items():
        for path in values_at(standard_config(parsed), *keys):
            yield TrainedValue(path, ABSENT, f"SpecForge ignores {name}", ignored_setting=name)
