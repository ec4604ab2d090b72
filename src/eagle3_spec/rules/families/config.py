"""Config fields that must agree with each other."""

from collections.abc import Iterator, Mapping

from eagle3_spec.engines import ENGINES, engine_for
from eagle3_spec.report.validation import Severity
from eagle3_spec.rules.context import Fixable, Run, Skipped
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.config.fields import DTYPE_ALIASES
from eagle3_spec.spec.config.models import DRAFT_MODEL_TYPES
from eagle3_spec.spec.normalise import stated_windows
from eagle3_spec.spec.paths import ConfigPath, dotted, first_conflict
from eagle3_spec.spec.tensors.table import HEAD
from eagle3_spec.wording import clip, show

FAMILY = Family("config")


@Rule("architecture", FAMILY, "error", "config", explains="class", fixable=True)
def architecture(run: Run) -> Iterator[Problem]:
    """An engine has a draft class of this name. A trainer's former name, or wrong letter case, is only a warning.

    A draft of an unknown class is not checked at all, because that class may compute anything.

    Why: Under the target's class name, an engine builds a full model and fails on the draft's tensors.
    Fix: Write the class that the tensors show. The finding names that class.
    """
    spec = run.spec_from_config("architectures")
    readers = (name for name, engine in ENGINES.items() if engine.algorithm == spec.algorithm.name)
    loaders = [name for name in readers if ENGINES[name].native_container is None]
    if not loaders:
        raise Skipped("unavailable", f"the engines' classes for {spec.algorithm.title} are not known")
    is_known = any(engine_for(name).layer_kind(spec.architecture) for name in loaders)
    if spec.trainer_format.class_key != "architectures" or is_known:
        return
    if run.draft.unsupported:  # another name would make an engine build a layer that was not trained
        raise run.draft.blocked()
    best = run.draft.from_weights.portable_class
    message = f"architectures names {clip(spec.architecture)}, which no known engine has as an EAGLE-3 draft class."
    hint = f'Write ["{best}"], unless your engine registers this name.'
    path = ("architectures",)
    severity: Severity | None = "warning" if spec.algorithm.name in spec.architecture.lower() else None
    yield Problem(message, hint, path, expected=best, actual=clip(spec.architecture), severity=severity)


@Rule("model-type", FAMILY, "warning", "config", effect="unknown")
def model_type(run: Run) -> Iterator[Problem]:
    """model_type is one that drafts are known to load under.

    Why: transformers refuses a type that it does not know, and another model's class brings other defaults.
    Fix: If the layer is Llama's, write `llama`, and put the target's type in target_model_type.
    """
    spec = run.spec_from_config("model_type")
    if spec.model_type not in DRAFT_MODEL_TYPES and not run.draft.unsupported:
        message = f"model_type is {show(spec.model_type)}, under which no draft is known to load."
        hint = 'If its layer computes what a Llama layer does, write "llama", and state every size in the config.'
        yield Problem(message, hint, spec.path_of("model_type"), expected="llama", actual=clip(spec.model_type))


@Rule("activation", FAMILY, "warning", "config", explains="activation")
def activation(run: Run) -> Iterator[Problem]:
    """The MLP's activation is silu. A draft that was trained with another is sound, but no engine serves it.

    Why: SGLang and vLLM refuse any other, and llama.cpp and TensorRT-LLM silently compute silu.
    Fix: Train the draft with silu. Changing only the key would run the weights through the wrong function.
    """
    spec = run.spec_from_config("hidden_act")
    if spec.hidden_act != "silu":
        message = f"The draft's activation is {spec.hidden_act}. That is no fault in it, but no engine can serve it."
        hint = "Leave the key as it is, since the weights were trained for it. To serve a draft, train one with silu."
        yield Problem(message, hint, spec.path_of("hidden_act"), actual=spec.hidden_act)


@Rule("head-counts", FAMILY, "error", "config", effect="fails")
def head_counts(run: Run) -> Iterator[Problem]:
    """The key/value heads divide the query heads.

    Why: Each key/value head serves a whole group of query heads. transformers does not check this.
    Fix: Give both counts the values that they had in training.
    """
    spec = run.spec_from_config("num_attention_heads", "num_key_value_heads")
    heads, groups = spec.num_attention_heads, spec.num_key_value_heads
    if heads % groups and not spec.mla:
        message = f"num_key_value_heads {groups} does not divide num_attention_heads {heads}."
        hint = "Set both as they were in training."
        yield Problem(
            message, hint, spec.path_of("num_key_value_heads"), expected=f"a divisor of {heads}", actual=groups
        )


@Rule("head-size", FAMILY, "error", "config", explains="heads")
def head_size(run: Run) -> Iterator[Problem]:
    """The heads divide hidden_size. With an explicit head_dim, the failure is only a warning.

    Why: Otherwise the default head_dim is rounded down, and transformers 5 refuses such a llama config.
    Fix: State head_dim. For transformers 5, train with a head count that divides hidden_size.
    """
    spec = run.spec_from_config("hidden_size", "num_attention_heads", "head_dim")
    heads, stated = spec.num_attention_heads, "head_dim" not in spec.defaulted
    run.need_json_config()
    if spec.mla or spec.hidden_size % heads == 0 or (stated and spec.model_type != "llama"):
        return
    fact = f"hidden_size {spec.hidden_size} is not a multiple of num_attention_heads {heads}"
    message, hint = f"{fact}, and there is no head_dim.", "Check both values, or state head_dim."
    if stated:
        message = f"{fact}. The shapes follow head_dim, but transformers 5 refuses such a llama config."
        hint = "Serve it on transformers 4, or train with a head count that divides hidden_size."
    path, expected = spec.path_of("num_attention_heads"), f"a divisor of {spec.hidden_size}"
    yield Problem(message, hint, path, expected=expected, actual=heads, severity="warning" if stated else None)


@Rule("draft-vocab-size", FAMILY, "error", "config", also_in=("vocab",))
def draft_vocab_size(run: Run) -> Iterator[Problem]:
    """draft_vocab_size is at most vocab_size.

    Why: Each draft token stands for a different target token.
    Fix: vocab_size is the target's vocabulary, and draft_vocab_size the rows of the head.
    """
    spec = run.spec_from_config("vocab_size", "draft_vocab_size")
    if spec.draft_vocab_size > spec.vocab_size:
        message = f"draft_vocab_size {spec.draft_vocab_size} is larger than vocab_size {spec.vocab_size}."
        hint = "Set vocab_size to the target's vocabulary, and draft_vocab_size to the rows of lm_head."
        path = spec.path_of("draft_vocab_size")
        yield Problem(message, hint, path, expected=f"at most {spec.vocab_size}", actual=spec.draft_vocab_size)


@Rule("config-conflict", FAMILY, "error", "config")
def config_conflict(run: Run) -> Iterator[Problem]:
    """A setting that is given in two places has one value: the dtype, the aux count, a flag or a width.

    Why: Engines and their versions read different places, and so build different drafts.
    Fix: Put the value that was used in training in both places.
    """
    parsed = run.draft.parsed
    dtypes = {parsed.path_of(key): getattr(parsed.flat, key) for key in ("dtype", "torch_dtype")}
    yield from conflict_problems(run, "dtype", {path: DTYPE_ALIASES.get(name, name) for path, name in dtypes.items()})


def conflict_problems(run: Run, what: str, values: Mapping[ConfigPath, object]) -> Iterator[Problem]:
    """Yield a problem if these keys, which all set the same thing, do not have the same value."""
    if conflict := first_conflict(values):
        (first, winner), (path, value) = conflict
        message = f"{dotted(path)} gives the {what} {show(value)}, but {dotted(first)} gives {show(winner)}."
        fixable: Fixable = "with --taps" if path in run.draft.from_config.ids else False
        hint = "Put the trained value in both."
        yield Problem(message, hint, path, expected=show(winner), actual=show(value), fixable=fixable)


@Rule("layer-settings", FAMILY, "error", "config", effect="fails")
def layer_settings(run: Run) -> Iterator[Problem]:
    """layer_types has one entry for each layer, and a sliding layer has a window.

    Why: transformers refuses a list of another length, which is usually the target's.
    Fix: List the draft's own layers, and state sliding_window.
    """
    kinds, layers = run.draft.parsed.flat.layer_types, run.draft.parsed.flat.num_hidden_layers
    spec = run.spec_from_config("num_hidden_layers", "sliding_window")
    if kinds is not None and len(kinds) != layers:
        message = f"layer_types has {len(kinds)} entries, but num_hidden_layers is {layers}."
        hint = "List the draft's own layers."
        yield Problem(message, hint, spec.path_of("layer_types"), expected=layers, actual=len(kinds))
    elif kinds and "sliding_attention" in kinds and not stated_windows(run.draft.parsed.flat):
        is_off = run.draft.parsed.flat.sliding_window
        cause = (
            "transformers drops sliding_window without use_sliding_window" if is_off else "there is no sliding_window"
        )
        message = f"layer_types has a sliding_attention layer, but {cause}."
        hint = "Make these keys agree on the window that it was trained with."
        yield Problem(message, hint, spec.path_of("layer_types"), effect="unknown")


@Rule("ignored-layer-count", FAMILY, "warning", "config", explains="tensors", fixable=True)
def ignored_layer_count(run: Run) -> Iterator[Problem]:
    """In the layouts of the original EAGLE and of NeMo Automodel, num_hidden_layers is the number of layers stored.

    Why: Their code builds one layer whatever the config says. The engines build as many as it says.
    Fix: Write 1.
    """
    stated = run.draft.parsed.flat.num_hidden_layers
    if stated != (spec := run.draft.from_config).num_hidden_layers:
        message = (
            f"num_hidden_layers is {stated}. {spec.trainer_format.title}'s code ignores that, but the engines do not."
        )
        yield Problem(message, "Set num_hidden_layers to 1.", ("num_hidden_layers",), expected=1, actual=stated)


@Rule("tied-head", FAMILY, "warning", "config", explains="tied head", fixable=True)
def tied_head(run: Run) -> Iterator[Problem]:
    """tie_word_embeddings is false if the draft has a head of its own, as every reduced vocabulary has.

    Why: With the flag set, SGLang silently uses the embedding table as the head.
    Fix: Set it to false. It was probably copied from the target.
    """
    spec = run.draft.from_config
    if spec.tie_word_embeddings and (spec.reduced or (run.draft.has_layout and HEAD in run.draft.layout.tensors)):
        reason = "the vocabulary is reduced" if spec.reduced else "lm_head is stored"
        message = f"tie_word_embeddings is true, but {reason}. SGLang would use the embedding table as the head."
        hint = "Set tie_word_embeddings to false."
        yield Problem(message, hint, spec.path_of("tie_word_embeddings"), expected="false", actual="true")


@Rule("token-ids", FAMILY, "warning", "config", also_in=("vocab",))
def token_ids(run: Run) -> Iterator[Problem]:
    """The special token ids lie within the vocabulary.

    Why: They change no shape, but show that the config was copied from another model's.
    Fix: Copy them from the target, and check the other fields too.
    """
    spec = run.spec_from_config("vocab_size")
    outside = {}
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        value = getattr(run.draft.parsed.flat, key)
        if any(token >= spec.vocab_size for token in (value if isinstance(value, list) else [value or 0])):
            outside[key] = value
    if outside:
        given = " and ".join(f"{key} {show(value)}" for key, value in outside.items())
        message = f"The vocabulary of {spec.vocab_size} tokens does not hold {given}."
        hint, path = "Copy the ids from the target's config.", spec.path_of(next(iter(outside)))
        yield Problem(message, hint, path, expected=f"below {spec.vocab_size}", actual=given)
