"""Rules about config fields that must agree with each other, or with what the engines support."""

from collections.abc import Iterator, Mapping

from eagle3_spec.engines import ENGINES, engine_for, engines_that_load
from eagle3_spec.report.validation import Severity
from eagle3_spec.rules.context import Fixable, Run, Skipped
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.config.fields import DTYPE_ALIASES
from eagle3_spec.spec.normalise import configured_windows
from eagle3_spec.spec.paths import ConfigPath, dotted, first_conflict
from eagle3_spec.spec.tensors.table import HEAD
from eagle3_spec.wording import clip, show

FAMILY = Family("config")


@Rule("architecture", FAMILY, "error", "config", engine_topic="class", fixable=True)
def architecture(run: Run) -> Iterator[Problem]:
    """Checks that `architectures` names a draft class that an engine knows.

    A trainer's former class name, or wrong letter case, is only a warning. A draft with a completely unknown class is
    reported as unsupported, because that class could compute anything.

    Why: With the target's class name, an engine builds a full model and crashes on the draft's tensors.
    Fix: Set `architectures` to the class that matches the draft's tensors. The finding names that class.
    """
    spec = run.spec_from_config("architectures")
    # An engine with its own file format, such as llama.cpp with GGUF, does not read config.json.
    names = [name for name in engines_that_load(spec.algorithm) if not ENGINES[name].native_container]
    if not names:
        raise Skipped("unavailable", f"the engines' classes for {spec.algorithm.title} are not known")
    is_known = any(engine_for(name, spec.algorithm).layer_kind(spec.architecture) for name in names)
    if spec.trainer_format.class_key != "architectures" or is_known:
        return
    if run.draft.unsupported:  # renaming the class would make an engine build a different layer than was trained
        raise run.draft.blocked()
    actual = clip(spec.architecture)
    expected = run.draft.from_weights.portable_class
    message = f"The class {actual} in architectures is not {spec.algorithm.a_draft} class in any known engine."
    hint = f'Set architectures to ["{expected}"], unless your engine registers the current name.'
    names_the_algorithm = spec.algorithm.name in spec.architecture.lower()
    severity: Severity | None = "warning" if names_the_algorithm else None
    yield Problem(message, hint, ("architectures",), expected=expected, actual=actual, severity=severity)


@Rule("model-type", FAMILY, "warning", "config", effect="unknown")
def model_type(run: Run) -> Iterator[Problem]:
    """Checks that drafts are known to load with this model_type.

    Why: transformers rejects a model_type that it does not know, and another model's type changes the config's
    defaults.
    Fix: Set model_type to `llama` for an EAGLE-3 draft with a Llama layer, and to `qwen3` for DFlash and DSpark.
    """
    spec = run.spec_from_config("model_type")
    if spec.model_type not in spec.algorithm.model_types and not run.draft.unsupported:
        message = f"model_type is {show(spec.model_type)}, and no draft is known to load with that type."
        usual = spec.algorithm.model_types[0]
        hint = f'Set model_type to "{usual}" if the draft has {usual.title()} layers, and set every size in the config.'
        yield Problem(message, hint, spec.path_of("model_type"), expected=usual, actual=clip(spec.model_type))


@Rule("activation", FAMILY, "warning", "config", engine_topic="activation")
def activation(run: Run) -> Iterator[Problem]:
    """Checks that the MLP's activation function is silu.

    A draft that was trained with another activation is valid, but no engine can serve it.

    Why: SGLang and vLLM reject any other activation. llama.cpp and TensorRT-LLM silently compute silu instead.
    Fix: Train the draft with silu. Changing only hidden_act would run the weights through the wrong function.
    """
    spec = run.spec_from_config("hidden_act")
    if spec.hidden_act != "silu":
        message = f"The draft's activation is {spec.hidden_act}. That is valid, but the engines only support silu."
        hint = "Train the draft again with silu. Do not just change hidden_act, because the weights depend on it."
        yield Problem(message, hint, spec.path_of("hidden_act"), actual=spec.hidden_act)


@Rule("head-counts", FAMILY, "error", "config", effect="fails")
def head_counts(run: Run) -> Iterator[Problem]:
    """Checks that num_attention_heads is a multiple of num_key_value_heads.

    Why: Each key/value head serves an equal group of query heads. transformers does not check this.
    Fix: Set both counts to the values that were used in training.
    """
    spec = run.spec_from_config("num_attention_heads", "num_key_value_heads")
    heads = spec.num_attention_heads
    kv_heads = spec.num_key_value_heads
    if heads % kv_heads and not spec.mla:
        message = f"num_key_value_heads {kv_heads} does not divide num_attention_heads {heads}."
        hint = "Set both to the values that were used in training."
        path = spec.path_of("num_key_value_heads")
        yield Problem(message, hint, path, expected=f"a divisor of {heads}", actual=kv_heads)


@Rule("head-size", FAMILY, "error", "config", engine_topic="heads")
def head_size(run: Run) -> Iterator[Problem]:
    """Checks that hidden_size is a multiple of num_attention_heads.

    If the config sets head_dim, a mismatch is only a warning.

    Why: If it is not a multiple, the default head_dim is rounded down, and transformers 5 rejects a llama config.
    Fix: Set head_dim. For transformers 5, train with a number of heads that divides hidden_size.
    """
    spec = run.spec_from_config("hidden_size", "num_attention_heads", "head_dim")
    run.require_json_config()
    heads = spec.num_attention_heads
    has_head_dim = "head_dim" not in spec.defaulted
    if spec.mla or spec.hidden_size % heads == 0:
        return
    if has_head_dim and spec.model_type != "llama":
        return
    mismatch = f"hidden_size {spec.hidden_size} is not a multiple of num_attention_heads {heads}"
    if has_head_dim:
        message = f"{mismatch}. transformers 5 rejects such a llama config, even though head_dim is set."
        hint = "Serve the draft with transformers 4, or train it with a number of heads that divides hidden_size."
    else:
        message = f"{mismatch}, and the config has no head_dim."
        hint = "Check both values, or set head_dim."
    path = spec.path_of("num_attention_heads")
    severity: Severity | None = "warning" if has_head_dim else None
    yield Problem(message, hint, path, expected=f"a divisor of {spec.hidden_size}", actual=heads, severity=severity)


@Rule("draft-vocab-size", FAMILY, "error", "config", also_in=("vocab",))
def draft_vocab_size(run: Run) -> Iterator[Problem]:
    """Checks that draft_vocab_size is not larger than vocab_size.

    Why: The draft's vocabulary is a subset of the target's.
    Fix: Set vocab_size to the target's vocabulary size, and draft_vocab_size to the number of rows in lm_head.
    """
    spec = run.spec_from_config("vocab_size", "draft_vocab_size")
    if spec.draft_vocab_size > spec.vocab_size:
        message = f"draft_vocab_size {spec.draft_vocab_size} is larger than vocab_size {spec.vocab_size}."
        hint = "Set vocab_size to the target's vocabulary size, and draft_vocab_size to the number of rows in lm_head."
        path = spec.path_of("draft_vocab_size")
        yield Problem(message, hint, path, expected=f"at most {spec.vocab_size}", actual=spec.draft_vocab_size)


@Rule("config-conflict", FAMILY, "error", "config")
def config_conflict(run: Run) -> Iterator[Problem]:
    """Checks that two config keys for the same setting have the same value.

    This covers the dtype, the number of aux hidden states, the target's hidden size, and flags.

    Why: Different engines and releases read different keys, so they would build different drafts.
    Fix: Set both keys to the value that was used in training.
    """
    parsed = run.draft.parsed
    dtypes = {parsed.path_of(key): getattr(parsed.flat, key) for key in ("dtype", "torch_dtype")}
    yield from conflict_problems(run, "dtype", {path: DTYPE_ALIASES.get(name, name) for path, name in dtypes.items()})


def conflict_problems(run: Run, setting: str, values: Mapping[ConfigPath, object]) -> Iterator[Problem]:
    """Yield a problem if these keys, which all control the same setting, do not have the same value."""
    if conflict := first_conflict(values):
        (first_path, first_value), (path, value) = conflict
        expected = show(first_value)
        message = f"{dotted(path)} sets the {setting} to {show(value)}, but {dotted(first_path)} sets it to {expected}."
        hint = "Set both keys to the value that was used in training."
        fixable: Fixable = "with --taps" if path in run.draft.from_config.ids else False
        yield Problem(message, hint, path, expected=expected, actual=show(value), fixable=fixable)


@Rule("layer-settings", FAMILY, "error", "config", effect="fails")
def layer_settings(run: Run) -> Iterator[Problem]:
    """Checks that layer_types has one entry per layer, and that sliding layers have a window.

    Why: transformers rejects a list of any other length. Such a list was usually copied from the target.
    Fix: List only the draft's own layers in layer_types, and set sliding_window if a layer needs it.
    """
    config = run.draft.parsed.flat
    path = run.spec_from_config("num_hidden_layers", "sliding_window").path_of("layer_types")
    if config.layer_types is None:
        return
    if (entries := len(config.layer_types)) != config.num_hidden_layers:
        message = f"layer_types has {entries} entries, but num_hidden_layers is {config.num_hidden_layers}."
        hint = "List only the draft's own layers in layer_types."
        yield Problem(message, hint, path, expected=config.num_hidden_layers, actual=entries)
    elif "sliding_attention" in config.layer_types and not (
        configured_windows(config) or run.draft.from_config.windows
    ):
        if config.sliding_window:
            cause = "transformers ignores sliding_window unless use_sliding_window is true"
        else:
            cause = "the config has no sliding_window"
        hint = "Set layer_types and the sliding window keys to match the window that was used in training."
        yield Problem(f"layer_types has a sliding_attention layer, but {cause}.", hint, path, effect="unknown")


@Rule("ignored-layer-count", FAMILY, "warning", "config", engine_topic="tensors", fixable=True)
def ignored_layer_count(run: Run) -> Iterator[Problem]:
    """Checks that num_hidden_layers is 1 if the trainer always builds one layer.

    This applies to drafts from the original EAGLE code and from NeMo Automodel.

    Why: Those trainers ignore num_hidden_layers, but the engines build as many layers as it says.
    Fix: Set num_hidden_layers to 1.
    """
    in_config = run.draft.parsed.flat.num_hidden_layers
    spec = run.draft.from_config  # this has the number of layers that the trainer built
    if in_config != spec.num_hidden_layers:
        message = (
            f"num_hidden_layers is {in_config}. {spec.trainer_format.title} ignores that value and trains one layer, "
            f"but the engines build {in_config}."
        )
        yield Problem(message, "Set num_hidden_layers to 1.", ("num_hidden_layers",), expected=1, actual=in_config)


@Rule("tied-head", FAMILY, "warning", "config", engine_topic="tied head", fixable=True)
def tied_head(run: Run) -> Iterator[Problem]:
    """Checks that tie_word_embeddings is false if the draft has its own lm_head.

    Every draft with a reduced vocabulary has its own lm_head.

    Why: If the flag is true, SGLang silently uses the embedding table instead of lm_head.
    Fix: Set tie_word_embeddings to false. The value was probably copied from the target.
    """
    spec = run.draft.from_config
    stores_head = run.draft.has_layout and HEAD in run.draft.layout.tensors
    if spec.tie_word_embeddings and (spec.has_reduced_vocab or stores_head):
        reason = "has a reduced vocabulary" if spec.has_reduced_vocab else "stores its own lm_head"
        message = (
            f"tie_word_embeddings is true, but the draft {reason}. "
            "SGLang would use the embedding table instead of lm_head."
        )
        hint = "Set tie_word_embeddings to false."
        yield Problem(message, hint, spec.path_of("tie_word_embeddings"), expected="false", actual="true")


@Rule("token-ids", FAMILY, "warning", "config", also_in=("vocab",))
def token_ids(run: Run) -> Iterator[Problem]:
    """Checks that the special token ids are inside the vocabulary.

    Why: These ids do not affect any tensor's shape, but wrong ids show that the config was copied from another model.
    Fix: Copy the ids from the target's config, and check the other fields too.
    """
    spec = run.spec_from_config("vocab_size")
    outside = {}
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        value = getattr(run.draft.parsed.flat, key)
        tokens = value if isinstance(value, list) else [value or 0]
        if any(token >= spec.vocab_size for token in tokens):
            outside[key] = value
    if outside:
        actual = " and ".join(f"{key} {show(value)}" for key, value in outside.items())
        message = f"The config has {actual}, but the vocabulary has only {spec.vocab_size} tokens."
        hint = "Copy the token ids from the target's config."
        path = spec.path_of(next(iter(outside)))
        yield Problem(message, hint, path, expected=f"below {spec.vocab_size}", actual=actual)
