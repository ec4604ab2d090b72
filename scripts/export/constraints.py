"""The rules' cross-field checks on a config, written as JSON Schema.

tests/spec/test_schemas.py checks that the schemas and the rules agree.
"""

from collections.abc import Callable, Iterator

from eagle3_spec.algorithms.eagle3.formats import AUTOMODEL_CLASS, FORMATS, STANDARD, Eagle3Format, id_paths
from eagle3_spec.algorithms.eagle3.identity import EAGLE3_KEYS, OTHER_DRAFTS
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, IDS_KEY
from eagle3_spec.facts.releases import load_release
from eagle3_spec.spec.config.fields import DTYPE_ALIASES
from eagle3_spec.spec.config.formats import LAYER_KEY, AnyMark, Mark
from eagle3_spec.spec.config.models import DRAFT_MODEL_TYPES
from eagle3_spec.spec.normalise import QWEN_TYPES
from eagle3_spec.spec.paths import dotted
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
    if_else,
    implies,
    named,
    none_of,
    where,
)
from scripts.export.rope import rope_constraints, whole_head_rotates

# JSON Schema can compare two numbers only by listing every case, so the schemas compare them only up to this value.
MAX_LISTED = 8
LIBRARY_ONLY = {
    "number-type": "An integer must not be written as 4096.0, and a float must not be written as 0. JSON Schema "
    "cannot tell these apart.",
    "head-counts": "num_attention_heads must be a multiple of num_key_value_heads.",
    "head-size": "If head_dim is not set, hidden_size must be a multiple of num_attention_heads.",
    "draft-vocab-size": "draft_vocab_size must not exceed vocab_size.",
    "config-conflict": "The two target_hidden_size keys must agree. The keys that give the number of aux hidden states "
    f"must agree even if they are all above {MAX_LISTED}.",
    "layer-settings": f"layer_types must have one entry for each layer even if there are over {MAX_LISTED} layers.",
    "rope-conflict": "A number or a list that is set in two keys, such as rope_theta, must be the same in both.",
    "rope-settings": "high_freq_factor must be at least low_freq_factor, and longrope's lists must have one entry for "
    "each frequency. The number of rotated channels must be even, also if it is computed from partial_rotary_factor "
    "or from the default head_dim.",
    "architecture": "The class must be a draft class even if drafts are not known to load with the model_type.",
    "not-eagle3": "A one-layer config must have an EAGLE-3 class or key, unless the weights show that it is EAGLE-3.",
    "contract-version": "No variant that eagle3-spec does not support meets v1, whichever key or tensor reveals it.",
}
"""The checks on a config that the schemas cannot express, by rule."""

FORMATS_WITH_OWN_IDS = [row for row in FORMATS if not row.ids_key_is_unambiguous and isinstance(row.matches, AnyMark)]
"""The formats, such as DeepSpec's, whose key for the layer ids counts only in a config of that format."""

# The library reads DFlash and DSpark drafts too, but they have their own schemas.
_OTHER_DRAFTS = ["medusa", "dspark", "dflash", *list(OTHER_DRAFTS)[1:]]
_OTHER_DRAFT_KEYS = ("medusa_num_heads", "markov_rank", "dflash_config")
_DISTINCT = {"uniqueItems": True}
_EVEN = {"multipleOf": 2}


def config_v2() -> Iterator[dict]:
    yield _no_other_draft(
        has("speculators_model_type", enum("eagle")),
        all_of(any_of(*(has(key, TRUTHY) for key in _OTHER_DRAFT_KEYS)), none_of(_claims_eagle3())),
    )
    yield named(
        "not-eagle3",
        f"A config with several layers must have Eagle3 in its class name, or one of {', '.join(EAGLE3_KEYS)}. "
        "Otherwise it is treated as the config of a full model.",
        any_of(_claims_eagle3(), *map(has, EAGLE3_KEYS), where("num_hidden_layers", enum(1))),
    )
    yield _draft_class()
    # The keys in FORMATS_WITH_OWN_IDS are not fields of the model, so their type is checked here too.
    valid_ids = {"type": ["array", "null"], "items": {"type": "integer", "minimum": 0}} | _DISTINCT
    yield named(
        "aux-ids",
        "No list of aux layer ids may contain a duplicate. The list in eagle_config must not be empty if the draft "
        "uses aux hidden states.",
        *(where(dotted(path), _DISTINCT) for path in id_paths(STANDARD)),
        any_of(where(dotted(EAGLE_CONFIG_IDS), {"minItems": 1}), has("eagle_config.use_aux_hidden_state", FALSE)),
        *_on_own_ids(valid_ids),
    )
    counts_agree = _aux_counts_agree(STANDARD)
    for trainer_format in FORMATS_WITH_OWN_IDS:
        counts_agree = if_else(_is_format(trainer_format), _aux_counts_agree(trainer_format), counts_agree)
    yield named(
        "config-conflict",
        "The lists of layer ids and num_aux_hidden_states must agree on the number of aux hidden states.",
        counts_agree,
    )
    flag_paths = ("norm_before_fc", "eagle_config.norm_before_fc")
    yield named(
        "config-conflict",
        "norm_before_fc must have the same value at the top level and in eagle_config.",
        any_of(*(all_of(*(where(path, enum(value, None)) for path in flag_paths)) for value in (True, False))),
    )
    yield dtypes_agree(where)
    yield _even_rotary_channels(layer_prefix="")
    yield from _layer_constraints()


def config_v1() -> Iterator[dict]:
    yield from config_v2()
    yield named(
        "contract-version",
        "Under v1, no key of an engine or a trainer may change the layer or the number of aux hidden states.",
        where("eagle_config.return_hidden_post_norm", none_of(TRUE)),
        where("eagle_config.eh_proj_before_attn", none_of(TRUTHY)),
        *(where(key, none_of(FALSE)) for key in ("eagle_config.next_layer_regular", "is_causal", "rope_is_neox_style")),
        *_on_own_ids(_empty_or({"minItems": 3, "maxItems": 3})),
    )


def speculators() -> Iterator[dict]:
    def where_in_effect(key: str, schema: dict) -> dict:
        """Apply the schema to the top-level value, or to the layer's value if the top level has none."""
        return if_else(has(key, NOT_NULL), where(key, schema), where(f"{LAYER_KEY}.{key}", schema))

    yield _no_other_draft()
    yield named("aux-ids", "The list of aux layer ids must not contain a duplicate.", where(IDS_KEY, _DISTINCT))
    yield dtypes_agree(where_in_effect)
    yield _even_rotary_channels(layer_prefix=f"{LAYER_KEY}.")
    for constraint in _layer_constraints():
        yield named(constraint.pop("title"), constraint.pop("description"), where(LAYER_KEY, constraint))


def earlier_marks(trainer_format: Eagle3Format) -> list[Mark]:
    """Return the marks of the formats that come before this one in `FORMATS`, and so have priority over it."""
    earlier = FORMATS[: FORMATS.index(trainer_format)]
    return [mark for row in earlier if isinstance(row.matches, AnyMark) for mark in row.matches.marks]


def _is_format(trainer_format: Eagle3Format) -> dict:
    has_own_mark = any_of(*map(_has_mark, trainer_format.matches.marks))
    return has_own_mark | none_of(*map(_has_mark, earlier_marks(trainer_format)))


def _has_mark(mark: Mark) -> dict:
    parts = []
    if mark.class_is:
        parts.append(first_class(enum(mark.class_is)))
    if mark.class_ends_with:
        parts.append(first_class({"pattern": f"{mark.class_ends_with}$"}))
    if top_level_keys := [key for key in mark.keys if "." not in key]:
        parts.append({"required": top_level_keys})
    return all_of(*parts, *(has(key) for key in mark.keys if "." in key))


def _on_own_ids(schema: dict) -> list[dict]:
    """Apply the schema to each format's own list of layer ids, in a config of that format."""
    return [implies(_is_format(row), where(dotted(row.ids_path), schema)) for row in FORMATS_WITH_OWN_IDS]


def _label_contains(pattern: str) -> dict:
    text = containing(pattern)
    return any_of(first_class(text), has("model_type", text), has("speculators_model_type", text))


def _claims_eagle3() -> dict:
    return _label_contains("eagle3|peagle")


def _no_other_draft(*other_signs: dict) -> dict:
    return named(
        "not-eagle3",
        "The config must not describe another kind of draft model, such as Medusa, DFlash or MTP.",
        none_of(_label_contains("|".join(_OTHER_DRAFTS)), *other_signs),
    )


def _draft_class() -> dict:
    vllm_classes = load_release("vllm").draft_classes
    unprefixed = sorted(name.removeprefix("Eagle3") for name in vllm_classes if name.startswith("Eagle3"))
    # Drafts with parallel drafting or experts are unsupported but not invalid, so the schema accepts their classes.
    is_draft_class = any_of(containing("eagle3|peagle|moe"), enum(*unprefixed))
    return named(
        "architecture",
        "The class name must contain Eagle3, or must be a name that vLLM recognises after it adds the prefix Eagle3.",
        implies(where("model_type", enum(*DRAFT_MODEL_TYPES)), first_class(is_draft_class)),
    )


def _empty_or(length_limits: dict) -> dict:
    """Limit the length of a list of layer ids. An empty list is treated as if it were absent."""
    return any_of({"maxItems": 0}, length_limits)


def _aux_counts_agree(trainer_format: Eagle3Format) -> dict:
    cases = []
    for count in range(1, MAX_LISTED + 2):  # the last case covers every larger count
        number = {"minimum": count}
        length = {"minItems": count}
        if count <= MAX_LISTED:
            number["maximum"] = length["maxItems"] = count
        numbers = (where(path, number) for path in ("num_aux_hidden_states", "eagle_config.num_aux_hidden_states"))
        lists = (where(dotted(path), _empty_or(length)) for path in id_paths(trainer_format))
        cases.append(all_of(*numbers, *lists))
    return any_of(*cases)


def dtypes_agree(constrain_key: Callable[[str, dict], dict]) -> dict:
    cases = []
    for dtype in FLOATS.values():
        aliases = [alias for alias, name in DTYPE_ALIASES.items() if name == dtype]
        cases.append(all_of(*(constrain_key(key, enum(dtype, *aliases, None)) for key in ("dtype", "torch_dtype"))))
    return named("config-conflict", "dtype and torch_dtype must name the same type.", any_of(*cases))


def _even_rotary_channels(layer_prefix: str) -> dict:
    """Require an even number of rotated channels. `layer_prefix` is the path to the layer's fields, with its dot."""
    class_allows_mla = any_of(none_of(first_class(containing("llama"))), first_class(enum(AUTOMODEL_CLASS)))
    has_latent = has(f"{layer_prefix}kv_lora_rank", NOT_NULL)
    is_mla = any_of(first_class(containing("deepseek")), all_of(has_latent, class_allows_mla))
    even_head_dim = implies(whole_head_rotates(), where("head_dim", _EVEN))
    if layer_prefix:
        even_head_dim = where(layer_prefix.removesuffix("."), even_head_dim)
    return named(
        "rope-settings",
        "RoPE rotates channels in pairs, so head_dim must be even if the whole head is rotated. With MLA, "
        "qk_rope_head_dim must be even instead.",
        if_else(is_mla, where(f"{layer_prefix}qk_rope_head_dim", _EVEN), even_head_dim),
    )


def _layer_constraints() -> Iterator[dict]:
    """Yield the constraints on the object that holds the layer's fields."""
    cases = [(enum(count), {"minItems": count, "maxItems": count}) for count in range(1, MAX_LISTED + 1)]
    cases.append(({"minimum": MAX_LISTED + 1}, {"minItems": MAX_LISTED + 1}))
    yield named(
        "layer-settings",
        "layer_types must have one entry for each layer.",
        any_of(*({"properties": {"num_hidden_layers": layers, "layer_types": length}} for layers, length in cases)),
    )
    yield named(
        "layer-settings",
        "A config with a sliding_attention layer must set sliding_window. With a Qwen model_type, it must also set "
        "use_sliding_window to true.",
        implies(
            has("layer_types", {"type": "array", "contains": enum("sliding_attention")}),
            has("sliding_window", TRUTHY),
            implies(has("model_type", enum(*QWEN_TYPES)), has("use_sliding_window", TRUE)),
        ),
    )
    yield from rope_constraints()
