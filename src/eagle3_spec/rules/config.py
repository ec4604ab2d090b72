"""Config fields that must agree with each other."""

from collections.abc import Iterator, Mapping

from eagle3_spec.rules.registry import Problem, rule
from eagle3_spec.rules.run import Run
from eagle3_spec.spec.dialects import DTYPE_ALIASES, IDS_KEY, aux_counts, id_lists
from eagle3_spec.spec.pointers import Place, dotted
from eagle3_spec.spec.table import HEAD
from eagle3_spec.wording import clip, show

_ARCHITECTURES = (
    *("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "LlamaForCausalLM", "Eagle3MiniMaxM2ForCausalLM"),
    *("Eagle3Qwen3ForCausalLM", "Qwen3ForCausalLM", "Eagle3Qwen2_5vlForCausalLM", "Eagle3Qwen3vlForCausalLM"),
    *(
        "Eagle3DeepseekV2ForCausalLM",
        "Eagle3DeepseekV3ForCausalLM",
        "DeepseekV2ForCausalLM",
        "DeepseekV3ForCausalLM",
    ),
)
_MODEL_TYPES = (
    *("llama", "llama4_text", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe"),
    *("deepseek_v2", "deepseek_v3", "kimi_k2"),
)


@rule("architecture", "error", "config")
def architecture(run: Run) -> Iterator[Problem]:
    """An engine has a draft class of this name. An unregistered name with Eagle3 in it is only a warning.

    Why: Under the target's class name, an engine builds a full model and fails on the draft's tensors.
    Mend: Write `["LlamaForCausalLMEagle3"]`, which every engine accepts.
    """
    spec = run.trusted("architectures")
    if spec.dialect == "speculators" or spec.architecture in _ARCHITECTURES:  # vLLM ignores it in that layout
        return
    best = "Eagle3DeepseekV2ForCausalLM" if spec.mla else _ARCHITECTURES[0]
    yield Problem(
        f"architectures names {clip(spec.architecture)}, which is no draft class of SGLang or vLLM.",
        f'Write ["{best}"], unless your engine registers this name.',
        ("architectures",),
        expected=best,
        actual=clip(spec.architecture),
        severity="warning" if "eagle3" in spec.architecture.lower() or run.checkpoint.uncovered else None,
    )


@rule("model-type", "warning", "config")
def model_type(run: Run) -> Iterator[Problem]:
    """model_type is one that drafts are known to load under.

    Why: transformers refuses a type that it does not know, and another model's class brings other defaults.
    Mend: Write `llama`, and put the target's type in target_model_type.
    """
    spec = run.trusted("model_type")
    if spec.model_type not in _MODEL_TYPES:
        message = f"model_type is {show(spec.model_type)}, under which no draft is known to load."
        yield Problem(
            message,
            'Write "llama".',
            spec.place("model_type"),
            expected="llama",
            actual=clip(spec.model_type),
        )


@rule("head-counts", "error", "config")
def head_counts(run: Run) -> Iterator[Problem]:
    """The key/value heads divide the query heads.

    Why: Each key/value head serves a whole group of query heads. transformers does not check this.
    Mend: Give both counts the values that they had in training.
    """
    spec = run.trusted("num_attention_heads", "num_key_value_heads")
    heads, groups = spec.num_attention_heads, spec.num_key_value_heads
    if heads % groups and not spec.mla:
        yield Problem(
            f"num_key_value_heads {groups} does not divide num_attention_heads {heads}.",
            "Set both as they were in training.",
            spec.place("num_key_value_heads"),
            expected=f"a divisor of {heads}",
            actual=groups,
        )


@rule("head-size", "error", "config")
def head_size(run: Run) -> Iterator[Problem]:
    """The heads divide hidden_size. With an explicit head_dim, the failure is only a warning.

    Why: Otherwise the default head_dim is rounded down, and transformers 5 refuses such a llama config.
    Mend: State head_dim. For transformers 5, train with a head count that divides hidden_size.
    """
    spec = run.trusted("hidden_size", "num_attention_heads", "head_dim")
    if spec.mla or spec.hidden_size % spec.num_attention_heads == 0:
        return
    fact = f"hidden_size {spec.hidden_size} is not a multiple of num_attention_heads {spec.num_attention_heads}"
    stated = "head_dim" not in spec.defaulted
    message, hint = f"{fact}, and there is no head_dim.", "Check both values, or state head_dim."
    if stated:
        message = f"{fact}. The shapes follow head_dim, but transformers 5 refuses such a llama config."
        hint = "Serve it on transformers 4, or train with a head count that divides hidden_size."
    yield Problem(
        message,
        hint,
        spec.place("num_attention_heads"),
        expected=f"a divisor of {spec.hidden_size}",
        actual=spec.num_attention_heads,
        severity="warning" if stated else None,
    )


@rule("draft-vocab-size", "error", "config")
def draft_vocab_size(run: Run) -> Iterator[Problem]:
    """draft_vocab_size is at most vocab_size.

    Why: Each draft token stands for a different target token.
    Mend: vocab_size is the target's vocabulary, and draft_vocab_size the rows of the head.
    """
    spec = run.trusted("vocab_size", "draft_vocab_size")
    if spec.draft_vocab_size > spec.vocab_size:
        yield Problem(
            f"draft_vocab_size {spec.draft_vocab_size} is larger than vocab_size {spec.vocab_size}.",
            "Set vocab_size to the target's vocabulary, and draft_vocab_size to the rows of lm_head.",
            spec.place("draft_vocab_size"),
            expected=f"at most {spec.vocab_size}",
            actual=spec.draft_vocab_size,
        )


@rule("aux-ids", "error", "config")
def aux_ids(run: Run) -> Iterator[Problem]:
    """The aux layer ids in each list are distinct, and the list is not empty where aux states are used.

    Why: The engines capture a repeated layer once, and fc then gets too few states.
    Mend: List the layers that the draft was trained on.
    """
    eagle = run.parsed.flat.eagle_config
    if eagle and eagle.use_aux_hidden_state and eagle.eagle_aux_hidden_state_layer_ids == []:
        hint = "List the layers that the draft was trained on, or remove the key to get the default ones."
        yield Problem("The list of aux layers is empty, so SGLang captures none.", hint, ("eagle_config", IDS_KEY))
    for place, ids in id_lists(run.parsed).items():
        if len(set(ids)) < len(ids):
            message = f"{dotted(place)} is {show(ids)}, with a duplicate: the aux layers must be distinct."
            hint = "List the layers that the draft was trained on, each once."
            yield Problem(message, hint, place, expected="distinct ids", actual=show(ids))


@rule("config-conflict", "error", "config")
def config_conflict(run: Run) -> Iterator[Problem]:
    """A setting that is given in two places has one value: the dtype, the aux count, a flag or a width.

    Why: Engines and their versions read different places, and so build different drafts.
    Mend: Keep the value that held in training, in both places.
    """
    parsed = run.parsed
    config, eagle = parsed.flat, parsed.flat.eagle_config
    dtypes = {parsed.place(key): getattr(config, key) for key in ("dtype", "torch_dtype")}
    settings: dict[str, Mapping[Place, object]] = {
        "dtype": {place: DTYPE_ALIASES.get(name, name) for place, name in dtypes.items()},
        "number of aux states": aux_counts(parsed),
        "value": {
            ("eagle_config", "norm_before_fc"): eagle and eagle.norm_before_fc,
            ("norm_before_fc",): config.norm_before_fc if parsed.states("norm_before_fc") else None,
        },
        "width": {
            ("target_hidden_size",): run.declared.target_hidden_size,
            ("eagle_config", "target_hidden_size"): eagle and eagle.target_hidden_size,
        },
    }
    for what, statements in settings.items():
        stated = [(place, value) for place, value in statements.items() if value is not None]
        for place, value in [item for item in stated if item[1] != stated[0][1]][:1]:
            first, wins = stated[0]
            message = f"{dotted(place)} gives the {what} {show(value)}, but {dotted(first)} gives {show(wins)}."
            yield Problem(message, "Put the trained value in both.", place, expected=show(wins), actual=show(value))


@rule("layer-settings", "error", "config")
def layer_settings(run: Run) -> Iterator[Problem]:
    """layer_types has one entry for each layer, and a sliding layer has a window.

    Why: transformers refuses a list of another length, which is usually the target's.
    Mend: List the draft's own layers, and state sliding_window.
    """
    kinds, layers = run.parsed.flat.layer_types, run.parsed.flat.num_hidden_layers
    spec = run.trusted("num_hidden_layers", "sliding_window")
    if kinds is not None and len(kinds) != layers:
        message = f"layer_types has {len(kinds)} entries, but num_hidden_layers is {layers}."
        yield Problem(message, "List the draft's own layers.", spec.place("layer_types"), (), layers, len(kinds))
    elif kinds and "sliding_attention" in kinds and not spec.windows:
        message = "layer_types has a sliding_attention layer, but there is no sliding_window."
        yield Problem(message, "State the window that it was trained with.", spec.place("layer_types"))


@rule("ignored-layer-count", "warning", "config")
def ignored_layer_count(run: Run) -> Iterator[Problem]:
    """In the original EAGLE layout, num_hidden_layers is the number of layers stored.

    Why: The original code builds one layer whatever the config says. The engines build as many as it says.
    Mend: Write 1.
    """
    stated = run.parsed.flat.num_hidden_layers
    if stated != run.declared.num_hidden_layers:
        message = f"num_hidden_layers is {stated}. The original EAGLE code ignores that, but the engines do not."
        yield Problem(message, "Set num_hidden_layers to 1.", ("num_hidden_layers",), expected=1, actual=stated)


@rule("tied-head", "warning", "config")
def tied_head(run: Run) -> Iterator[Problem]:
    """tie_word_embeddings is false if the draft has a head of its own, as every reduced vocabulary has.

    Why: With the flag set, SGLang silently uses the embedding table as the head.
    Mend: Set it to false. It was probably copied from the target.
    """
    spec, layout = run.declared, run.checkpoint.layout
    if spec.tie_word_embeddings and (spec.reduced or (layout and HEAD in layout.tensors)):
        reason = "the vocabulary is reduced" if spec.reduced else "lm_head is stored"
        yield Problem(
            f"tie_word_embeddings is true, but {reason}. SGLang would use the embedding table as the head.",
            "Set tie_word_embeddings to false.",
            spec.place("tie_word_embeddings"),
            expected="false",
            actual="true",
        )


@rule("token-ids", "warning", "config")
def token_ids(run: Run) -> Iterator[Problem]:
    """The special token ids lie within the vocabulary.

    Why: They change no shape, but show that the config was copied from another model's.
    Mend: Copy them from the target, and check the other fields too.
    """
    spec = run.trusted("vocab_size")
    outside = {}
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        value = getattr(run.parsed.flat, key)
        if any(token >= spec.vocab_size for token in (value if isinstance(value, list) else [value or 0])):
            outside[key] = value
    if outside:
        given = " and ".join(f"{key} {show(value)}" for key, value in outside.items())
        message = f"The vocabulary of {spec.vocab_size} tokens does not hold {given}."
        place = spec.place(next(iter(outside)))
        yield Problem(message, "Copy the ids from the target's config.", place, (), f"below {spec.vocab_size}", given)


@rule("norm-output", "warning", "config")
def norm_output(run: Run) -> Iterator[Problem]:
    """A config that SpecForge may have written does not state norm_output.

    Why: In SpecForge 0.2.0 the key switches the norm before the head. In the engines it chooses the state for
    the next step. They agree only when it is absent.
    Mend: If SpecForge trained the draft with true, remove the key. With false, train again without it.
    """
    spec = run.declared
    converted = "speculators_version" in run.parsed.data
    if spec.dialect != "specforge" or converted or run.parsed.data.get("norm_output") is None:
        return
    if spec.norm_output:
        effect = "the engines feed the normed state to the next step, which SpecForge 0.2.0 never trains on"
        hint = "If SpecForge 0.2.0 trained this draft, remove the key. Otherwise ignore this rule."
    else:
        effect = "SpecForge 0.2.0 trains without the final norm, which the engines always apply"
        hint = "If SpecForge 0.2.0 trained this draft, train it again without the key. Otherwise remove the key."
    yield Problem(f"With norm_output {show(spec.norm_output)}, {effect}.", hint, ("norm_output",))
