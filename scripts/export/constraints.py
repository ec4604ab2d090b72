"""What the rules demand across fields, restated as JSON Schema. tests/spec/test_schemas.py holds the two together."""

from collections.abc import Iterator

from eagle3_spec.algorithms.eagle3.formats import (
    AUTOMODEL_CLASS,
    AUTOMODEL_KEYS,
    DEEPSPEC_CLASS,
    DEEPSPEC_KEYS,
    MODELOPT_KEYS,
)
from eagle3_spec.algorithms.eagle3.identity import BY_KEY, BY_NAME, EAGLE_3_KEYS
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, IDS_KEY
from eagle3_spec.facts.releases import load_release
from eagle3_spec.spec.config.fields import DTYPE_ALIASES
from eagle3_spec.spec.config.formats import LAYER_KEY
from eagle3_spec.spec.config.models import DRAFT_MODEL_TYPES
from eagle3_spec.spec.normalise import QWEN_TYPES
from eagle3_spec.spec.tensors.stored import FLOATS
from scripts.export.logic import (
    FALSE,
    NOT_NULL,
    TRUE,
    TRUTHY,
    all_of,
    any_of,
    containing,
    enum,
    first_class,
    has,
    implies,
    named,
    none_of,
    where,
)
from scripts.export.rope import rope_constraints, whole_head_rotates

# JSON Schema can compare two numbers only by listing the cases.
MAX_LISTED = 8
LIBRARY_ONLY = {
    "number-type": "An integer is not written as 4096.0, nor a float as 0. JSON Schema sees no difference.",
    "head-counts": "The key/value heads divide the query heads.",
    "head-size": "Without head_dim, the heads divide hidden_size.",
    "draft-vocab-size": "draft_vocab_size is at most vocab_size.",
    "config-conflict": f"Both target_hidden_size keys agree. Counts of aux states agree if all exceed {MAX_LISTED}.",
    "layer-settings": f"layer_types has the right length if there are more than {MAX_LISTED} layers.",
    "rope-conflict": "A number or list that stands in two places, such as rope_theta, has one value.",
    "rope-settings": "high_freq_factor is at least low_freq_factor. longrope's lists fit the head. The rotating "
    "channels come in pairs if their number is computed, from a partial_rotary_factor or for want of head_dim.",
    "architecture": "The class is a draft's, if the model_type is not one that drafts are known to load under.",
    "not-eagle3": "A config of one layer has a mark of EAGLE-3, unless its weights show that it is one.",
    "contract-version": "A variant that eagle3-spec does not cover is outside v1, whatever shows it.",
}
"""For each rule, the errors in a config that no schema states."""

NESTED_IDS = ".".join(EAGLE_CONFIG_IDS)
ID_LISTS = (NESTED_IDS, IDS_KEY, "aux_hidden_states_layer_ids")
DEEPSPEC_IDS = "target_layer_ids"
DISTINCT, EVEN = {"uniqueItems": True}, {"multipleOf": 2}


def flat() -> Iterator[dict]:
    yield from _identity(is_flat=True)
    yield _draft_class()
    deepspec_ids = {"type": ["array", "null"], "items": {"type": "integer", "minimum": 0}} | DISTINCT
    yield named(
        "aux-ids",
        "The aux layer ids in each list are distinct. Those in eagle_config are not empty if aux states are used.",
        *(where(path, DISTINCT) for path in ID_LISTS),
        any_of(where(NESTED_IDS, {"minItems": 1}), has("eagle_config.use_aux_hidden_state", FALSE)),
        implies(_is_deepspec(), where(DEEPSPEC_IDS, deepspec_ids)),
    )
    yield named(
        "config-conflict",
        "The lists of ids and num_aux_hidden_states give one number of aux states.",
        implies(_is_deepspec(), _one_count(*ID_LISTS, DEEPSPEC_IDS)) | {"else": _one_count(*ID_LISTS)},
    )
    flags = ("norm_before_fc", "eagle_config.norm_before_fc")
    yield named(
        "config-conflict",
        "norm_before_fc has one value at the top level and in eagle_config.",
        any_of(*(all_of(*(where(path, enum(value, None)) for path in flags)) for value in (True, False))),
    )
    yield _one_dtype(where)
    yield _paired_channels("")
    yield from _layer_constraints()


def classic() -> Iterator[dict]:
    yield from flat()
    yield named(
        "contract-version",
        "Under v1, no engine's or trainer's own key changes the layer, or the number of aux states.",
        where("eagle_config.return_hidden_post_norm", none_of(TRUE)),
        where("eagle_config.eh_proj_before_attn", none_of(TRUTHY)),
        *(where(key, none_of(FALSE)) for key in ("eagle_config.next_layer_regular", "is_causal", "rope_is_neox_style")),
        implies(_is_deepspec(), where(DEEPSPEC_IDS, _of_length(3))),
    )


def nested() -> Iterator[dict]:
    yield from _identity(is_flat=False)
    yield named("aux-ids", "The aux layer ids are distinct.", where(IDS_KEY, DISTINCT))
    # A type at the top level wins over the layer's.
    yield _one_dtype(
        lambda key, names: implies(has(key, NOT_NULL), where(key, names)) | {"else": where(f"{LAYER_KEY}.{key}", names)}
    )
    yield _paired_channels(f"{LAYER_KEY}.")
    for constraint in _layer_constraints():
        rule, description = constraint.pop("title"), constraint.pop("description")
        yield named(rule, description, where(LAYER_KEY, constraint))


def _labelled(pattern: str) -> dict:
    text = containing(pattern)
    return any_of(first_class(text), has("model_type", text), has("speculators_model_type", text))


def _identity(is_flat: bool) -> Iterator[dict]:
    others, claims = [_labelled("|".join(BY_NAME))], _labelled("eagle3|peagle")
    if is_flat:
        others += [has("speculators_model_type", enum("eagle"))]
        others += [all_of(any_of(*(has(key, TRUTHY) for key in BY_KEY)), none_of(claims))]
    description = "The config does not name another kind of drafter, such as Medusa, DFlash or MTP."
    yield named("not-eagle3", description, none_of(*others))
    if is_flat:
        yield named(
            "not-eagle3",
            f"A config with several layers has Eagle3 in its class, or one of {', '.join(EAGLE_3_KEYS)}. "
            "Without that, it is a full model's.",
            any_of(claims, *map(has, EAGLE_3_KEYS), where("num_hidden_layers", enum(1))),
        )


def _draft_class() -> dict:
    # vLLM puts Eagle3 before a name that lacks it. Parallel drafters and experts are not covered, nor refused.
    plain = sorted(
        name.removeprefix("Eagle3") for name in load_release("vllm").draft_classes if name.startswith("Eagle3")
    )
    return named(
        "architecture",
        "The class has Eagle3 in its name, or is one that vLLM has under that prefix.",
        implies(
            where("model_type", enum(*DRAFT_MODEL_TYPES)),
            first_class(any_of(containing("eagle3|peagle|moe"), enum(*plain))),
        ),
    )


def _is_deepspec() -> dict:
    """It has DeepSpec's marks, and none of a dialect that stands before it in the table."""
    earlier = [
        has("_torchspec_version"),
        *(has(f"eagle_config.{key}") for key in MODELOPT_KEYS),
        has("aux_hidden_states_layer_ids"),
        all_of(first_class({"pattern": "Eagle3LlamaForCausalLM$"}), has("target_model_type")),
        first_class(enum(AUTOMODEL_CLASS)),
        {"required": list(AUTOMODEL_KEYS)},
    ]
    marks = any_of(first_class(enum(DEEPSPEC_CLASS)), {"required": list(DEEPSPEC_KEYS)})
    return marks | none_of(*earlier)


def _of_length(length: int, or_more: bool = False) -> dict:
    """An empty list states no length."""
    return any_of({"maxItems": 0}, {"minItems": length} | ({} if or_more else {"maxItems": length}))


def _one_count(*lists: str) -> dict:
    def all_give(count: int) -> dict:
        number = {"minimum": count} | ({} if count > MAX_LISTED else {"maximum": count})
        numbers = (where(path, number) for path in ("num_aux_hidden_states", "eagle_config.num_aux_hidden_states"))
        return all_of(*numbers, *(where(path, _of_length(count, count > MAX_LISTED)) for path in lists))

    return any_of(*map(all_give, range(1, MAX_LISTED + 2)))


def _one_dtype(key_is) -> dict:
    required_config_edits = (
        [name, *(alias for alias, meant in DTYPE_ALIASES.items() if meant == name)] for name in FLOATS.values()
    )
    cases = (
        all_of(*(key_is(key, enum(*names, None)) for key in ("dtype", "torch_dtype")))
        for names in required_config_edits
    )
    return named("config-conflict", "dtype and torch_dtype name one type.", any_of(*cases))


def _paired_channels(layer: str) -> dict:
    """`layer` is the path to the layer's fields, with its dot."""
    may_be_mla = any_of(none_of(first_class(containing("llama"))), first_class(enum(AUTOMODEL_CLASS)))
    is_mla = any_of(first_class(containing("deepseek")), all_of(has(f"{layer}kv_lora_rank", NOT_NULL), may_be_mla))
    plain = implies(whole_head_rotates(), where("head_dim", EVEN))
    return named(
        "rope-settings",
        "RoPE turns channels in pairs: head_dim is even if all of it rotates, and so is MLA's qk_rope_head_dim.",
        implies(is_mla, where(f"{layer}qk_rope_head_dim", EVEN))
        | {"else": where(layer[:-1], plain) if layer else plain},
    )


def _layer_constraints() -> Iterator[dict]:
    def sized(count: int) -> dict:
        return {"properties": {"num_hidden_layers": enum(count), "layer_types": {"minItems": count, "maxItems": count}}}

    many = {
        "properties": {"num_hidden_layers": {"minimum": MAX_LISTED + 1}, "layer_types": {"minItems": MAX_LISTED + 1}}
    }
    yield named(
        "layer-settings",
        "layer_types has one entry for each layer.",
        any_of(*map(sized, range(1, MAX_LISTED + 1)), many),
    )
    yield named(
        "layer-settings",
        "A sliding layer has a sliding_window, and under a Qwen model_type also use_sliding_window.",
        implies(
            has("layer_types", {"type": "array", "contains": enum("sliding_attention")}),
            has("sliding_window", TRUTHY),
            implies(has("model_type", enum(*QWEN_TYPES)), has("use_sliding_window", TRUE)),
        ),
    )
    yield from rope_constraints()
