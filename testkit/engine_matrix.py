"""Every draft class crossed with every setting in the table, and with the pairs of settings that interact.

`make matrix` runs these drafts in the real loaders, and stores their answers in data/loaders/.
"""

from functools import reduce

from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.facts.releases import known_versions
from eagle3_spec.spec.paths import replaced
from testkit.drafts import IDS, Draft
from testkit.engine_cases import Case, same, targets_embedding

ENGINES = ("sglang", "vllm", "llama.cpp")
TAPS = (2, 6, 9)
_TOP_LEVEL = ("fc_norm", "norm_before_fc", "norm_output", "norm_before_residual", IDS, "quantization_config")


def _then(*changes):
    return lambda draft: reduce(lambda result, change: change(result), changes, draft)


def _set(**values):
    return lambda draft: draft.set(**values)


def _biases(*modules):
    """Give these modules biases that are large enough to show in the logits."""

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


def _states(*taps):
    return lambda draft: draft.ids([tap - 1 for tap in taps], list(taps)).put("fc.weight", 64, 64 * len(taps))


def _window(*layer_types):
    kinds = {"layer_types": [f"{kind}_attention" for kind in layer_types]} if layer_types else {}
    return _set(use_sliding_window=True, max_window_layers=0, sliding_window=16, **kinds)


def _longrope(draft):
    pairs = 4 if "kv_lora_rank" in draft.config else 8
    factors = {"short_factor": [1 + n / 2 for n in range(pairs)], "long_factor": [8.0 + n for n in range(pairs)]}
    return factors | {"rope_type": "longrope", "original_max_position_embeddings": 2048, "factor": 4.0}


def _rope(key, options):
    """A small base, so that every frequency shows within the 128 positions of a run."""

    def change(draft):
        chosen = options(draft) if callable(options) else options
        if key == "rope_scaling":
            return draft.set(rope_theta=100.0, rope_scaling=chosen)
        return draft.unset("rope_theta").set(rope_parameters={"rope_theta": 100.0, "rope_type": "default"} | chosen)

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
_VALUES = {"rms_norm_eps": 0.3, "logit_scale": 0.5, "hidden_act": "relu"}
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
    def change(draft):
        value = not row.default if isinstance(row.default, bool) else _VALUES[row.name]
        draft.config = replaced(draft.config, key, value)
        return (same if row.changes == "computation" else _TENSORS[row.name])(draft)

    return change


# The name of each variant starts with the name of its setting.
VARIANTS = {
    f"{row.name}{'' if key == (row.name,) else ' as ' + '.'.join(key)}": _turned_on(row, key)
    for row in EAGLE3.spec_class.plain_settings()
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
    "no setting": same,
    "two layers": _two_layers,
    "four states": _states(1, 4, 7, 9),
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
VARIANTS |= {f"{one} and {other}": _then(VARIANTS[one], VARIANTS[other]) for one, other in _PAIRS}
VARIANTS |= {
    "sliding_window in the second of two layers": _then(_two_layers, _window("full", "sliding")),
    "sliding_window in the first of two layers": _then(_two_layers, _window("sliding", "full")),
    "fc_norm and two states": _then(
        _states(1, 4), _set(fc_norm=True), lambda draft: draft.fc_norms(("fc_norm.0", "fc_norm.1"))
    ),
    "quantised to FP8": Draft.fp8_layer,
    "quantised to INT8": lambda draft: draft.integers(bits=8, group=None),
    "bias on o_proj too": _then(VARIANTS["bias"], _biases("o_proj")),
}


def _qwen3(draft):
    return draft.set(architectures=["Eagle3Qwen3ForCausalLM"], model_type="qwen3").qk_norms()


def _speculators(draft):
    top = {key: draft.config.pop(key) for key in _TOP_LEVEL if key in draft.config}
    activation = draft.config.get("hidden_act", "silu")
    draft.speculators(**{"norm_before_residual": False} | top).config["transformer_layer_config"]["hidden_act"] = (
        activation
    )
    return draft


# For each class, what is done to the draft before the variant is applied and after it.
CLASSES = {
    "llama": (same, same),
    "qwen3": (_qwen3, same),
    "mla": (Draft.mla, same),
    # Some releases crash on an MLA draft without YaRN, which would hide what they do with the other settings.
    "mla with yarn": (_then(Draft.mla, VARIANTS["rope_scaling yarn with equal mscales"]), same),
    "speculators llama": (same, _speculators),
    "speculators qwen3": (_qwen3, _speculators),
}


def _sharper_attention(draft):
    return (
        draft.change("midlayer.self_attn.q_b_proj.weight", lambda t: t * 4) if "q_lora_rank" in draft.config else draft
    )


def _exists(class_name, variant):
    if class_name.startswith("speculators"):  # that layout has no eagle_config, no use_aux_norm and no bias
        return " as " not in variant and "bias" not in variant.split()
    if class_name == "mla with yarn":
        return "rope_" not in variant and "original length" not in variant
    return class_name != "mla" or "mrope" not in variant


def _case(class_name, variant):
    before, after = CLASSES[class_name]
    taps = {"four states": (1, 4, 7, 9), "fc_norm and two states": (1, 4)}.get(variant, TAPS)
    return Case(same, _then(before, _sharper_attention, VARIANTS[variant], after), taps)


MATRIX = {
    f"{class_name}: {variant}": _case(class_name, variant)
    for class_name in CLASSES
    for variant in VARIANTS
    if _exists(class_name, variant)
}


def drafts_for(engine, release):
    """The drafts of every class that this release has. Of any other class, one draft is enough."""
    kinds = {*release.draft_classes.values(), *(["speculators"] if engine != "sglang" else [])}
    classes = [name for name in CLASSES if kinds >= {*name.removesuffix(" with yarn").split()}]
    names = [name for name in MATRIX if name.partition(":")[0] in classes or name.endswith("no setting")]
    is_newest = release.version == known_versions(engine)[-1]  # only these have stand-ins for the quantised kernels
    return [name for name in names if is_newest or "quantised" not in name]
