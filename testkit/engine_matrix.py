"""A matrix of drafts: every draft class with every setting, and with the pairs of settings that interact.

`make matrix` loads these drafts in the real engines, and stores the results in tests/data/loaders/. The drafts' names
are keys in those files, so do not rename them.
"""

from functools import reduce

from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.algorithms.eagle3.config import TOP_LEVEL_KEYS
from eagle3_spec.facts.releases import known_versions
from eagle3_spec.spec.paths import replaced
from testkit.drafts import IDS, Draft
from testkit.engine_cases import Case, targets_embedding, unchanged

ENGINES = ("sglang", "vllm", "llama.cpp")
TAPS = (2, 6, 9)
# The keys that stay at the top level of a speculators config.
_TOP_LEVEL = [row.name for row in EAGLE3.spec_class.field_settings() if row.name in TOP_LEVEL_KEYS]
_TOP_LEVEL += [IDS, "quantization_config"]


def _chain(*changes):
    return lambda draft: reduce(lambda result, change: change(result), changes, draft)


def _set(**values):
    return lambda draft: draft.set(**values)


def _biases(*modules):
    """Return a change that gives these modules biases which are large enough to affect the logits."""

    def add(draft):
        for name in [name for name in draft.tensors if name.split(".")[-2:] in ([m, "weight"] for m in modules)]:
            rows = len(draft.tensors[name])
            draft.biases(name).change(name.replace("weight", "bias"), lambda bias, rows=rows: bias * rows**0.5 / 2)
        return draft

    return add


def _two_layers(draft):
    for name, tensor in list(draft.tensors.items()):
        if name.startswith("midlayer") and "hidden_norm" not in name:
            shape = (len(tensor), 64) if tensor.shape[1:] == (128,) else tensor.shape
            draft.put(name.replace("midlayer", "layers.1"), *shape)
    draft.put("layers.1.hidden_norm.weight", draft.tensors["layers.1.input_layernorm.weight"].clone())
    return draft.replace("midlayer", "layers.0").set(num_hidden_layers=2)


def _with_taps(*taps):
    return lambda draft: draft.ids([tap - 1 for tap in taps], list(taps)).put("fc.weight", 64, 64 * len(taps))


def _window(*layer_types):
    keys = {"layer_types": [f"{name}_attention" for name in layer_types]} if layer_types else {}
    return _set(use_sliding_window=True, max_window_layers=0, sliding_window=16, **keys)


def _longrope(draft):
    pairs = 4 if "kv_lora_rank" in draft.config else 8
    factors = {"short_factor": [1 + n / 2 for n in range(pairs)], "long_factor": [8.0 + n for n in range(pairs)]}
    return factors | {"rope_type": "longrope", "original_max_position_embeddings": 2048, "factor": 4.0}


def _rope(key, options):
    """Return a change that sets RoPE under `key`. A small base makes every frequency matter in 128 positions."""

    def change(draft):
        values = options(draft) if callable(options) else options
        if key == "rope_scaling":
            return draft.set(rope_theta=100.0, rope_scaling=values)
        return draft.unset("rope_theta").set(rope_parameters={"rope_theta": 100.0, "rope_type": "default"} | values)

    return change


_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ROPE_TYPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 8.0},
    "dynamic with alpha": {"rope_type": "dynamic", "factor": 1.0, "alpha": 50.0},
    "llama3": _LLAMA3 | {"original_max_position_embeddings": 64},
    "longrope": _longrope,
    "yarn": _YARN,
    "yarn with equal mscales": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "yarn with different mscales": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    "yarn with mscale alone": _YARN | {"mscale": 0.4},
    "yarn with mscale_all_dim alone": _YARN | {"mscale_all_dim": 1.0},
    "yarn with attention_factor": _YARN | {"attention_factor": 0.8},
    "yarn with attention_factor 1": _YARN | {"attention_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    "yarn with betas": _YARN | {"beta_fast": 8.0, "beta_slow": 4.0},
    "yarn without truncation": _YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
    "yarn without the original length": {"rope_type": "yarn", "factor": 4.0},
    "yarn for a shorter context": _YARN | {"factor": 16.0},
    "llama3 without the original length": _LLAMA3,
    "mrope": {"rope_type": "default", "mrope_section": [2, 3, 3]},
    "yarn under the key type": {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 128},
}
# An example value for each setting that is not a boolean.
_VALUES = {"rms_norm_eps": 0.3, "logit_scale": 0.5, "hidden_act": "relu"}
# The change to the tensors that each setting needs.
_TENSORS = {
    "fc_norm": Draft.fc_norms,
    "norm_before_fc": lambda draft: draft.put("input_norm.weight", 192),
    "attention_bias": _biases("q_proj", "k_proj", "v_proj", "o_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    "mlp_bias": _biases("gate_proj", "up_proj", "down_proj"),
    "bias": _biases("fc"),
    "tie_word_embeddings": lambda draft: targets_embedding(draft.full_vocab().drop("lm_head.weight")),
    "use_aux_hidden_state": lambda draft: draft.drop("fc.weight"),
}


def _turned_on(row, key):
    """Return a change that gives a setting a non-default value under `key`, with the tensors that it needs."""

    def change(draft):
        value = not row.default if isinstance(row.default, bool) else _VALUES[row.name]
        draft.config = replaced(draft.config, key, value)
        return (unchanged if row.affects == "computation" else _TENSORS[row.name])(draft)

    return change


# The name of each variant starts with the name of its setting.
VARIANTS = {
    f"{row.name}{'' if key == (row.name,) else ' as ' + '.'.join(key)}": _turned_on(row, key)
    for row in EAGLE3.spec_class.field_settings()
    for key in row.keys
}
VARIANTS |= {f"rope_scaling {name}": _rope("rope_scaling", options) for name, options in _ROPE_TYPES.items()}
VARIANTS |= {
    "rope_scaling llama3 in rope_parameters": _rope("rope_parameters", _ROPE_TYPES["llama3"]),
    "rope_scaling yarn in rope_parameters": _rope("rope_parameters", _ROPE_TYPES["yarn with equal mscales"]),
    "rope_theta": _set(rope_theta=100.0),
    "rope_theta in rope_parameters": _rope("rope_parameters", {}),
    "partial_rotary_factor": _set(partial_rotary_factor=0.5),
    "partial_rotary_factor in rope_parameters": _rope("rope_parameters", {"partial_rotary_factor": 0.5}),
    "max_position_embeddings": _set(max_position_embeddings=2048),
    "sliding_window": _window("sliding"),
    "sliding_window without layer_types": _window(),
    "original length at the top level": _set(original_max_position_embeddings=2048),
    "no setting": unchanged,
    "two layers": _two_layers,
    "four states": _with_taps(1, 4, 7, 9),
    "own embedding table": Draft.embedding,
    "full vocabulary": Draft.full_vocab,
    "full vocabulary with maps": lambda draft: draft.full_vocab(maps=True),
    "the target's head": lambda draft: draft.full_vocab().drop("lm_head.weight").set(draft_vocab_size=None),
    "numbered layer names": lambda draft: draft.replace("midlayer", "layers.0"),
}
_PAIRS = [
    ("fc_norm", "norm_before_fc"),
    ("fc_norm", "norm_output"),
    ("norm_before_residual", "two layers"),
    ("attention_bias", "bias"),
    ("rope_scaling yarn with equal mscales", "partial_rotary_factor"),
    ("rope_scaling yarn with equal mscales", "max_position_embeddings"),
    ("rope_scaling longrope", "original length at the top level"),
    ("rope_scaling dynamic", "max_position_embeddings"),
    ("rope_scaling linear", "max_position_embeddings"),
    ("rope_scaling llama3", "max_position_embeddings"),
]
VARIANTS |= {f"{first} and {second}": _chain(VARIANTS[first], VARIANTS[second]) for first, second in _PAIRS}
VARIANTS |= {
    "sliding_window in the second of two layers": _chain(_two_layers, _window("full", "sliding")),
    "sliding_window in the first of two layers": _chain(_two_layers, _window("sliding", "full")),
    "fc_norm and two states": _chain(
        _with_taps(1, 4), _set(fc_norm=True), lambda draft: draft.fc_norms(("fc_norm.0", "fc_norm.1"))
    ),
    "quantised to FP8": Draft.fp8_layer,
    "quantised to INT8": lambda draft: draft.integers(bits=8, group=None),
    "bias on o_proj too": _chain(VARIANTS["bias"], _biases("o_proj")),
}


def _qwen3(draft):
    return draft.set(architectures=["Eagle3Qwen3ForCausalLM"], model_type="qwen3").qk_norms()


def _speculators(draft):
    top_level = {key: draft.config.pop(key) for key in _TOP_LEVEL if key in draft.config}
    activation = draft.config.get("hidden_act", "silu")
    draft.speculators(**{"norm_before_residual": False} | top_level)
    draft.config["transformer_layer_config"]["hidden_act"] = activation
    return draft


# For each draft class: (the change before the variant is applied, the change after it).
CLASSES = {
    "llama": (unchanged, unchanged),
    "qwen3": (_qwen3, unchanged),
    "mla": (Draft.mla, unchanged),
    # Some releases crash on an MLA draft without YaRN, which would hide what they do with the other settings.
    "mla with yarn": (_chain(Draft.mla, VARIANTS["rope_scaling yarn with equal mscales"]), unchanged),
    "speculators llama": (unchanged, _speculators),
    "speculators qwen3": (_qwen3, _speculators),
}


def _sharper_attention(draft):
    """Scale up an MLA draft's queries, so that a wrong RoPE shows in the logits."""
    if "q_lora_rank" in draft.config:
        return draft.change("midlayer.self_attn.q_b_proj.weight", lambda t: t * 4)
    return draft


def _is_valid_combination(class_name, variant):
    if class_name.startswith("speculators"):  # that format has no eagle_config, no use_aux_norm and no bias
        return " as " not in variant and "bias" not in variant.split()
    if class_name == "mla with yarn":
        return "rope_" not in variant and "original length" not in variant
    return class_name != "mla" or "mrope" not in variant


def _case(class_name, variant):
    before, after = CLASSES[class_name]
    taps = {"four states": (1, 4, 7, 9), "fc_norm and two states": (1, 4)}.get(variant, TAPS)
    return Case(unchanged, _chain(before, _sharper_attention, VARIANTS[variant], after), taps)


MATRIX = {
    f"{class_name}: {variant}": _case(class_name, variant)
    for class_name in CLASSES
    for variant in VARIANTS
    if _is_valid_combination(class_name, variant)
}


def drafts_for(engine, release):
    """Return the names of the drafts to run: all for a class that the release has, and one for any other class."""
    layer_kinds = {*release.draft_classes.values(), *(["speculators"] if engine != "sglang" else [])}
    classes = [name for name in CLASSES if layer_kinds >= {*name.removesuffix(" with yarn").split()}]
    names = [name for name in MATRIX if name.partition(":")[0] in classes or name.endswith("no setting")]
    # We have CPU replacements for the quantised kernels only in the newest releases.
    is_newest = release.version == known_versions(engine)[-1]
    return [name for name in names if is_newest or "quantised" not in name]
