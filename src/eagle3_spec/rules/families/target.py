"""The draft against its target."""

from collections.abc import Iterator

from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.engines.base import Engine
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.target import auto_dtype, context_length, token_set
from eagle3_spec.spec.tensors.table import EMBEDDING
from eagle3_spec.wording import clip, show

FAMILY = Family("target")
_RIGHT_PAIR = "Check that this is the target that the draft was trained for."
_SIZE_RULES = ("target-hidden-size", "target-vocab")
_UNQUANTISED = "Launch SGLang with --speculative-draft-model-quantization unquant"
_LLAMA_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
_UNRELATED_BELOW_COSINE = 0.2


@Rule("target-hidden-size", FAMILY, "error", "config")
def target_hidden_size(run: Run) -> Iterator[Problem]:
    """The draft reads states of the target's width.

    Why: The engines load the pair, and fail at the first request.
    Fix: Use the target that the draft was trained for, or state target_hidden_size.
    """
    target, spec = run.target, run.spec_from_weights("hidden_size", "target_hidden_size")
    field = spec.state_width_key
    if (width := getattr(spec, field)) != target.hidden_size:
        message = f"The draft's {field} is {width}, but the target's hidden_size is {target.hidden_size}."
        yield Problem(message, _RIGHT_PAIR, spec.path_of(field), expected=target.hidden_size, actual=width)


@Rule("target-vocab", FAMILY, "error", "config", also_in=("vocab",))
def target_vocab(run: Run) -> Iterator[Problem]:
    """vocab_size is the target's.

    Why: The draft reads and proposes the target's token ids. No engine checks that they mean the same.
    Fix: Use the target that the draft was trained for, or copy its vocab_size.
    """
    target, spec = run.target, run.spec_from_weights("vocab_size")
    if spec.vocab_size != target.vocab_size:
        message = f"vocab_size is {spec.vocab_size}, but the target's is {target.vocab_size}."
        path = spec.path_of("vocab_size")
        yield Problem(message, _RIGHT_PAIR, path, expected=target.vocab_size, actual=spec.vocab_size)


@Rule("target-token-ids", FAMILY, "warning", "config", after=("target-vocab",))
def target_token_ids(run: Run) -> Iterator[Problem]:
    """The start and end tokens are the target's. Llama's defaults, 1 and 2, are only a note.

    Why: The engines use the target's, but other ids suggest a config made for another tokenizer.
    Fix: Copy them from the target.
    """
    target, config = run.target, run.draft.parsed.flat
    own = {key: token_set(getattr(config, key)) for key in target.token_ids}
    wrong = {key: sorted(ids) for key, ids in target.token_ids.items() if ids and own[key] and not ids & own[key]}
    if wrong and not any(item.finding.rule == "token-ids" for item in run.found):
        facts = (f"{key} is {show(getattr(config, key))}, but the target's is {show(wrong[key])}." for key in wrong)
        defaults = all(getattr(config, key) == _LLAMA_TOKENS[key] for key in wrong)
        hint, path = f"Copy the ids from the target. {_RIGHT_PAIR}", run.draft.from_config.path_of(next(iter(wrong)))
        yield Problem(" ".join(facts), hint, path, severity="note" if defaults else None)


@Rule("target-taps", FAMILY, "error", "config", after=("aux-ids",), fixable="with --taps")
def target_taps(run: Run) -> Iterator[Problem]:
    """The target has every aux layer.

    Why: The engines skip an id that matches no layer, and fc then gets too few states.
    Fix: List the layers that the draft was trained on, or use the target that has them.
    """
    target, spec = run.target, run.draft.from_config
    taps, path = spec.taps or (), spec.taps_path
    # If the ids are ambiguous, object only if even the lowest reading, with each id as a tap, is out of range.
    stated = [index for ids in spec.ids.values() for index in ids] if spec.taps_doubt else taps
    if spec.uses_default_taps and (len(set(taps)) < len(taps) or min(taps) < 0 or max(taps) > target.layers):
        message = f"No aux layers are listed, and the default {show(taps)} does not work for {target.layers} layers."
        yield Problem(message, "List the layers that the draft was trained on.", path)
    elif stated and max(stated) > target.layers:
        message = f"The aux layer ids reach tap {max(stated)}, out of range for a target of {target.layers} layers."
        yield Problem(message, _RIGHT_PAIR, path, expected=f"taps up to {target.layers}", actual=show(taps))


@Rule("target-context", FAMILY, "warning", "config", explains="context")
def target_context(run: Run) -> Iterator[Problem]:
    """The draft's context is as long as the target's.

    Why: SGLang refuses to start otherwise, and acceptance may fall beyond the length that was trained.
    Fix: Launch with the flag that `eagle3-spec launch` prints.
    """
    target, spec = run.target, run.spec_from_config("max_position_embeddings")
    _need_json_configs(run)
    own = context_length(run.draft.parsed.flat.model_dump(exclude_unset=True) | run.draft.parsed.data)
    engines = {key: engine_for(key) for key in run.options.engines if run.options.command} or _default_engines()
    caps = {key: limit for key, engine in engines.items() if (limit := engine.context_cap(run.draft))}
    limits = [f"{engines[key].title} serves no more than {caps[key]:,}, the reach of its RoPE." for key in caps]
    if own < target.context and not run.options.command:
        message = f"The draft's context is {own:,} positions, but the target's is {target.context:,}."
        hint = f"Launch SGLang with --context-length {own}."
        if spec.rope.kind in ("default", "linear"):  # under the other types, the frequencies may depend on that key
            hint = f"{hint[:-1]}, or raise max_position_embeddings and check acceptance."
        path = spec.path_of("max_position_embeddings")
        yield Problem(" ".join([message, *limits]), hint, path, expected=target.context, actual=own)
        return
    asked = run.options.command.flags.context if run.options.command else None
    for key, limit in caps.items():
        if limit < (wanted := asked or target.context):
            message = f"The draft's RoPE reaches {limit:,} positions, so {engines[key].title} serves no more."
            hint = f"To serve {wanted:,}, train the draft with a larger factor."
            yield Problem(message, hint, spec.path_of("rope_scaling"), expected=wanted, actual=limit, engine=key)


def _default_engines() -> dict[str, Engine]:
    return {key: engine_for(key) for key in DEFAULT_ENGINES}


def _need_json_configs(run: Run) -> None:
    run.need_json_config()
    if container := run.draft.target_container:
        raise Skipped("explained", f"it does not concern a target in {container.title}")


def _leave_flags_to_command(run: Run) -> None:
    """For a rule whose mend is one of SGLang's flags."""
    _need_json_configs(run)
    if run.options.command:
        raise Skipped("explained", "serving-command checks the flags")


@Rule("target-dtype", FAMILY, "warning", "config", explains="dtype")
def target_dtype(run: Run) -> Iterator[Problem]:
    """The draft's dtype is the target's.

    Why: SGLang runs each in its own type, and fails at the first request. vLLM casts the draft.
    Fix: Launch SGLang with `--dtype`, as `eagle3-spec launch` prints it.
    """
    target, spec = run.target, run.spec_from_config("dtype", "torch_dtype")
    _leave_flags_to_command(run)
    wanted = auto_dtype(target.dtype, target.model_type)
    is_forced = any(engine.forced_dtype(target) for engine in _default_engines().values())
    if target.dtype and not is_forced and auto_dtype(spec.dtype, spec.model_type) != wanted:
        message = f"The draft's dtype is {spec.dtype or 'not stated'}, but the target's is {target.dtype}."
        hint = f"Launch SGLang with --dtype {wanted}."
        yield Problem(message, hint, spec.path_of("dtype"), expected=target.dtype, actual=spec.dtype)


@Rule("target-rope", FAMILY, "warning", "config", also_in=("rope",))
def target_rope(run: Run) -> Iterator[Problem]:
    """The draft does not leave its RoPE base to a default that differs from the target's. Other differences are notes.

    Why: A draft that was trained with the target's base is silently served with 10000. Some good drafts are trained
    with a base of their own.
    Fix: State the base that the draft was trained with.
    """
    target, spec = run.target, run.spec_from_config("rope_theta")
    if target.mla and not spec.mla and "rope_theta" not in spec.defaulted:
        return  # MLA rotates only a small part of each head, so a draft with plain attention seldom copies its RoPE
    if target.rope_theta in (None, spec.rope.theta):
        if target.rope_scaling and spec.rope.kind == "default":
            message = f"The target has RoPE scaling of type {clip(target.rope_scaling)}, and the draft has none."
            hint = "No change is needed if the draft was trained that way. A converter may have dropped rope_scaling."
            yield Problem(message, hint, spec.path_of("rope_scaling"), severity="note")
        return
    ours, theirs, path = spec.rope.theta, target.rope_theta, spec.path_of("rope_theta")
    if "rope_theta" in spec.defaulted:
        message = f"There is no rope_theta, so the engines use {ours:g}. The target's is {theirs:,.0f}."
        yield Problem(message, "State the base that the draft was trained with.", path, expected=theirs, actual=ours)
    else:
        message = f"rope_theta is {ours:,.0f}, but the target's is {theirs:,.0f}."
        hint = "No change is needed if the draft was trained that way."
        yield Problem(message, hint, path, expected=theirs, actual=ours, severity="note")


@Rule("target-embedding", FAMILY, "warning", "structure", after=_SIZE_RULES, explains="embedding")
def target_embedding(run: Run) -> Iterator[Problem]:
    """A stored embedding table of the target's width equals the target's, in a sample of 16 rows.

    Why: SGLang replaces it with the target's and vLLM keeps it, so one of them serves what was never trained.
    Fix: If the table was not trained, remove it. If it was, use an engine that keeps it, such as vLLM.
    """
    target, layout = run.target, run.draft.layout
    _need_json_configs(run)
    if EMBEDDING not in layout.tensors or layout.spec.hidden_size != target.hidden_size:
        return
    if (similarity := run.draft.similarity(EMBEDDING)) is None:
        raise Skipped("unavailable", "the target's embedding table is not at hand")
    if not similarity.same:
        message = f"{EMBEDDING} differs from the target's table, by {similarity.distance:.0%} in a sample."
        if similarity.cosine < _UNRELATED_BELOW_COSINE:
            message += " The two are unrelated, so it may be freshly initialised."
        hint = (
            "If it was not trained, remove it with `fix --drop-embedding`. If it was, avoid SGLang, which replaces it."
        )
        yield Problem(message, hint, tensors=layout.stored_names([EMBEDDING]))


@Rule("target-quantised", FAMILY, "note", "config", also_in=("quantisation",))
def target_quantised(run: Run) -> Iterator[Problem]:
    """The target is not quantised, or the draft is too. A target in a rotated basis is a warning.

    Why: A draft can inherit the target's quantisation and fail to load. Rotation changes the states that it reads.
    Fix: Launch with the flags that `eagle3-spec launch` prints. For a rotated target, train on that target.
    """
    if run.target.rotated:
        message = "The target is quantised in a rotated basis, so its states differ from the original model's."
        yield Problem(message, "Use a draft that was trained on this quantised target.", severity="warning")
    elif run.target.quantised and not run.draft.from_config.quantised:
        _leave_flags_to_command(run)
        if run.target.mla and not run.draft.from_weights.mla:  # as for every Kimi and DeepSeek, so one note covers both
            message = "The target is quantised and has MLA attention, and SGLang can pass both on to the draft."
            yield Problem(message, f"{_UNQUANTISED} and the attention backend that `eagle3-spec launch` prints.")
        else:
            yield Problem("The target is quantised and the draft is not.", f"{_UNQUANTISED}.")


@Rule("target-attention", FAMILY, "note", "config", after=("target-hidden-size",))
def target_attention(run: Run) -> Iterator[Problem]:
    """The draft has the target's kind of attention and its head size.

    Why: SGLang gives the draft the target's attention backend, and some engine versions its cache pages too.
    Fix: Launch with the flags that `eagle3-spec launch` prints. If start-up still fails, upgrade the engine.
    """
    target, spec = run.target, run.spec_from_weights("head_dim")
    _need_json_configs(run)
    hint = "Launch with the flags that `eagle3-spec launch` prints. If start-up still fails, upgrade the engine."
    if target.mla != spec.mla:
        _leave_flags_to_command(run)
        notes = (item.finding for item in run.found if item.finding.severity == "note" and not item.unselected)
        if target.mla and any(note.rule == "target-quantised" for note in notes):
            raise Skipped("explained", "target-quantised covers it")
        yield Problem(f"Only the {'target' if target.mla else 'draft'} has MLA attention.", hint)
    elif not spec.mla and target.head_dim not in (None, spec.head_dim):
        message = f"The draft's head_dim is {spec.head_dim}, and the target's is {target.head_dim}."
        yield Problem(message, hint, spec.path_of("head_dim"), expected=target.head_dim, actual=spec.head_dim)


@Rule("target-vision", FAMILY, "warning", "config")
def target_vision(run: Run) -> Iterator[Problem]:
    """No tap lies where the target still adds image features.

    Why: Trainer and engine may capture on opposite sides of that addition, and see different states for images.
    Fix: Train with a first tap after those layers.
    """
    early, spec = run.target.early_vision_layers, run.draft.from_config
    if taps := [tap for tap in spec.taps or () if 0 < tap <= early]:
        message = f"The target adds image features after its first {early} layers, and the draft has the tap {taps[0]}."
        yield Problem(message, f"For image inputs, train with taps above {early}.", spec.taps_path)
