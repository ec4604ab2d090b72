"""Changes to config.json. Each one restates what the files already say, in a spelling that the engines read."""

from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.fix.rewrite import Refusal, Rewrite
from eagle3_spec.commands.fix.taps import restate_ids
from eagle3_spec.engines.base import Engine
from eagle3_spec.engines.issues import Raises
from eagle3_spec.engines.judge import setting_issues
from eagle3_spec.spec.config.dialects import TOP_LEVEL_IDS
from eagle3_spec.spec.config.models import PORTABLE_CLASSES, ConfigV2, LayerConfig
from eagle3_spec.spec.config.parse import parse_config
from eagle3_spec.spec.config.speculators import LAYER_KEY, TOP_LEVEL_KEYS
from eagle3_spec.spec.draft import Taps
from eagle3_spec.spec.normalise import draft_spec

_SPECULATORS_ONLY = (LAYER_KEY, "speculators_config", "speculators_model_type", "auto_map", "embed_requires_grad")


def mend_config(rewrite: Rewrite, taps: Taps | None) -> None:
    draft, spec = rewrite.draft, rewrite.draft.spec
    if draft.rope_theta_is_unknown and draft.target:
        raise Refusal(
            f"There is no rope_theta, and the files cannot tell 10000 from the target's {draft.target.rope_theta:g}. "
            "Add the base that the draft was trained with to its config."
        )
    _repair(rewrite)
    if spec.dialect.nested and not all(_reads_config(engine, draft, taps) for engine in rewrite.engines):
        _flatten(rewrite)
    if taps and (taps != spec.taps or spec.taps_doubt):
        restate_ids(rewrite, taps)
    for engine in rewrite.engines:
        try:
            for place, value, why in engine.spellings(draft, taps):
                rewrite.set(place, value, why)
        except Raises as raised:
            raise Refusal(f"{engine.label} {raised.issue.reason}.") from None
    _keep_meaning(rewrite, taps)


def _repair(rewrite: Rewrite) -> None:
    """Mend what is wrong for every engine."""
    draft, spec = rewrite.draft, rewrite.draft.spec
    if draft.document and draft.document.faults:
        rewrite.changes.append("config.json is written as plain JSON in UTF-8, with the last of any repeated key")
    for place, _, value in draft.parsed.mistyped_values():
        rewrite.set(place, value, "the same value, in the type that transformers needs")
    for item in draft.layout.implied:
        if item.field != "num_aux_hidden_states":  # that follows from the taps
            rewrite.set(spec.place(item.field), item.value, "the weights imply it")
    rewrite.set(spec.place("num_hidden_layers"), spec.num_hidden_layers, "the number of layers that are stored")
    if "class" in rewrite.error_topics:
        rewrite.set(("architectures",), [PORTABLE_CLASSES[spec.layer_kind]], "the draft class for these tensors")


def _reads_config(engine: Engine, draft: Checkpoint, taps: Taps | None) -> bool:
    """Whether the engine builds the right model from the config in its present layout."""
    try:
        built = engine.build(draft, True)
    except Raises:
        return False
    states = len(taps) if taps else draft.spec.num_aux_hidden_states
    return built.num_aux_hidden_states == states and not any(setting_issues(draft, built))


def _flatten(rewrite: Rewrite) -> None:
    """A key that stands on the wrong level has no effect, and must not gain one."""
    config, spec = rewrite.config, rewrite.draft.spec
    flat_only = {*ConfigV2.model_fields} - {*LayerConfig.model_fields}
    layer = {key: value for key, value in config[LAYER_KEY].items() if key not in flat_only}
    ignored_on_top = {*ConfigV2.model_fields, *_SPECULATORS_ONLY} - {*TOP_LEVEL_KEYS}
    top = {key: value for key, value in config.items() if key not in ignored_on_top and value is not None}
    stated = {"model_type": spec.model_type, "draft_vocab_size": spec.draft_vocab_size}
    # speculators_version records that norm_output has the engines' meaning, and not SpecForge's.
    rewrite.config = {"speculators_version": "unknown"} | layer | top | stated
    rewrite.changes.append(f"the speculators layout becomes the flat one: {LAYER_KEY} moves to the top level")
    rewrite.set(("architectures",), [PORTABLE_CLASSES[spec.layer_kind]], "the draft class for these tensors")
    rewrite.set(("norm_before_residual",), spec.norm_before_residual, "the default of speculators; vLLM's was true")


def _keep_meaning(rewrite: Rewrite, taps: Taps | None) -> None:
    """State what the source's dialect implied, if the changed config no longer implies it."""
    old, new = rewrite.draft.spec, draft_spec(parse_config(rewrite.config), rewrite.draft.target)
    if old.dialect.ignores_rope_theta and not new.dialect.ignores_rope_theta and "rope_theta" in new.defaulted:
        rewrite.set(("rope_theta",), old.rope.theta, f"{old.dialect.title} always trains with it")
    if taps and new.taps != taps:
        rewrite.set(TOP_LEVEL_IDS, list(taps), "otherwise the config would stand for other taps")
