"""How SpecForge interprets an EAGLE-3 config while it trains. This applies to a draft that is a training state."""

from collections.abc import Iterator

from eagle3_spec.algorithms.base import TrainedValue
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, Eagle3Spec
from eagle3_spec.algorithms.eagle3.taps import could_be_default, eagle_config_taps
from eagle3_spec.facts.releases import load_release
from eagle3_spec.spec.config.parse import ParsedConfig
from eagle3_spec.spec.draft import Taps, ascending, shifted
from eagle3_spec.spec.paths import ABSENT, ConfigPath, lookup
from eagle3_spec.spec.target import TargetSpec
from eagle3_spec.spec.training_record import TrainingRecord

SGLANG_VERSION = "0.5.14"
"""The SGLang release in which SpecForge 0.2.0 runs the target."""
_WINDOW_KEYS: tuple[ConfigPath, ...] = (("sliding_window",), ("use_sliding_window",), ("layer_types",))


def trained_values(
    parsed: ParsedConfig, spec: Eagle3Spec, record: TrainingRecord, is_trained_config: bool
) -> Iterator[TrainedValue]:
    """Yield each config value that differs from what SpecForge trained with."""
    if spec.tie_word_embeddings:
        yield TrainedValue(("tie_word_embeddings",), False, "SpecForge always trains a separate lm_head")
    if spec.dtype is None and "dtype" not in parsed.invalid_keys:
        yield TrainedValue(("dtype",), record.dtype or "bfloat16", "the dtype that SpecForge trained in")
    if is_trained_config and "rope_theta" in spec.defaulted and not parsed.invalid_keys:
        yield TrainedValue(("rope_theta",), spec.rope.theta, "the default, which SpecForge trained with")

    # These settings add no tensor, so nothing else would show that the draft was trained without them.
    is_in_use = {
        "norm_before_residual": spec.norm_before_residual,
        "logit_scale": spec.logit_scale != 1,
        "partial_rotary_factor": spec.rope.rotary_fraction != 1,
        "sliding_window": bool(spec.windows),
    }
    for name in filter(is_in_use.get, is_in_use):
        paths = _WINDOW_KEYS if name == "sliding_window" else spec.all_settings()[name].keys
        for path in paths:
            if lookup(parsed.data, path) is not ABSENT:
                yield TrainedValue(path, ABSENT, f"SpecForge ignores {name}", ignored_setting=name)


def recorded_taps(layer_ids: Taps, target: TargetSpec | None) -> Taps | None:
    """Return the taps that a run captured with these ids, or None if that depends on a target that was not given."""
    if target is None:
        return eagle_config_taps(layer_ids, None)
    sglang = load_release("sglang", SGLANG_VERSION)
    return eagle_config_taps(layer_ids, target, sglang if target.architecture in sglang.targets else None)


def taps_differ_from_run(spec: Eagle3Spec, layer_ids: Taps, target: TargetSpec | None) -> bool | None:
    """Return whether the config gives other taps than a run captured. Return None if only the target can show that."""
    taps = recorded_taps(layer_ids, target)
    if taps and spec.taps:
        return taps != ascending(spec.taps)
    if config_ids := spec.ids.get(EAGLE_CONFIG_IDS):
        return ascending(config_ids) != ascending(layer_ids)
    possible_taps = [ascending(layer_ids), ascending(shifted(layer_ids))]
    may_agree = ascending(spec.taps) in possible_taps if spec.taps else any(map(could_be_default, possible_taps))
    return None if may_agree else True
