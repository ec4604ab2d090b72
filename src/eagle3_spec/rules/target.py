"""The draft against its target."""

from collections.abc import Iterator

from eagle3_spec.engines.sglang import run_dtype
from eagle3_spec.rules.registry import Problem, Skipped, rule
from eagle3_spec.rules.run import Run
from eagle3_spec.spec.rope import DEFAULT_THETA
from eagle3_spec.spec.table import EMBEDDING
from eagle3_spec.spec.target import context_length, token_set
from eagle3_spec.wording import clip, show

_RIGHT_PAIR = "Check that this is the target that the draft was trained for."
_LLAMA_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
# Below this cosine, the draft's rows owe nothing to the target's.
_UNRELATED = 0.2


@rule("target-hidden-size", "error", "config")
def target_hidden_size(run: Run) -> Iterator[Problem]:
    """The draft reads states of the target's width.

    Why: The engines load the pair, and fail at the first request.
    Mend: Use the target that the draft was trained for, or state target_hidden_size.
    """
    target, spec = run.target, run.best_spec("hidden_size", "target_hidden_size")
    field = (
        "hidden_size"
        if "target_hidden_size" in spec.defaulted or not spec.use_aux_hidden_state
        else "target_hidden_size"
    )
    if (width := getattr(spec, field)) != target.hidden_size:
        message = (
            f"The draft reads states of width {width} ({field}), but the target's hidden_size is {target.hidden_size}."
        )
        yield Problem(message, _RIGHT_PAIR, spec.place(field), expected=target.hidden_size, actual=width)


@rule("target-vocab", "error", "config")
def target_vocab(run: Run) -> Iterator[Problem]:
    """vocab_size is the target's.

    Why: The draft reads and proposes the target's token ids. No engine checks that they mean the same.
    Mend: Use the target that the draft was trained for, or copy its vocab_size.
    """
    target, spec = run.target, run.best_spec("vocab_size")
    if spec.vocab_size != target.vocab_size:
        message = f"vocab_size is {spec.vocab_size}, but the target's is {target.vocab_size}."
        yield Problem(
            message, _RIGHT_PAIR, spec.place("vocab_size"), expected=target.vocab_size, actual=spec.vocab_size
        )


@rule("target-token-ids", "warning", "config", after=("target-vocab",))
def target_token_ids(run: Run) -> Iterator[Problem]:
    """The start and end tokens are the target's. Llama's defaults, 1 and 2, are only a note.

    Why: The engines use the target's, but other ids suggest a config made for another tokenizer.
    Mend: Copy them from the target.
    """
    target, config = run.target, run.parsed.flat
    pairs = {key: (token_set(getattr(config, key)), ids) for key, ids in target.token_ids.items()}
    wrong = {key: pair for key, pair in pairs.items() if all(pair) and not pair[0] & pair[1]}
    if wrong and not any(finding.rule == "token-ids" for finding in run.findings):
        facts = [
            f"{key} is {show(getattr(config, key))}, but the target's is {show(sorted(theirs))}."
            for key, (_, theirs) in wrong.items()
        ]
        defaults = all(getattr(config, key) == _LLAMA_TOKENS[key] for key in wrong)
        place = run.declared.place(next(iter(wrong)))
        yield Problem(
            " ".join(facts),
            f"Copy the ids from the target. {_RIGHT_PAIR}",
            place,
            severity="note" if defaults else None,
        )


@rule("target-taps", "error", "config", after=("aux-ids",))
def target_taps(run: Run) -> Iterator[Problem]:
    """The target has every aux layer.

    Why: The engines skip an id that matches no layer, and fc then gets too few states.
    Mend: List the layers that the draft was trained on, or use the target that has them.
    """
    target, trained, spec = run.target, run.case.trained, run.declared
    taps, place = trained.taps or (), spec.place("num_aux_hidden_states")
    # Ids that count a layer's input reach one further, and which were meant is another rule's question.
    stated = [*(spec.nested_ids or ()), *(spec.top_level_ids or ())] if trained.doubt else taps
    if trained.is_default and (len(set(taps)) < len(taps) or min(taps) < 0 or max(taps) > target.layers):
        message = (
            f"The config lists no aux layers, and the default {show(taps)} does not work for {target.layers} layers."
        )
        yield Problem(message, "List the layers that the draft was trained on.", place)
    elif stated and max(stated) > target.layers:
        message = f"The aux layer ids reach tap {max(stated)}, out of range for a target of {target.layers} layers."
        yield Problem(message, _RIGHT_PAIR, place, expected=f"taps up to {target.layers}", actual=show(taps))


@rule("taps-ambiguous", "warning", "config", after=("aux-ids", "config-conflict", "target-taps"))
def taps_ambiguous(run: Run) -> Iterator[Problem]:
    """The aux ids have one reading. A config without any is only a note.

    Why: SGLang reads the ids in eagle_config and mostly adds one. vLLM reads the top-level ids as they are. The
    weights do not show which taps were trained.
    Mend: Run `eagle3-spec fix` with `--taps`, which writes the ids in each engine's spelling.
    """
    trained, place = run.case.trained, run.declared.place("num_aux_hidden_states")
    hint = "State the trained taps with `eagle3-spec fix --taps`, where tap t is the state after t layers."
    if trained.doubt:
        yield Problem(trained.doubt, hint, place)
    elif trained.is_default and not any(finding.severity == "error" for finding in run.findings):
        taps = show(trained.taps) if trained.taps else "2, N // 2 and N − 3"
        message = f"The config lists no aux layers, so the engines presume the taps {taps}."
        yield Problem(message, f"That is what most trainers use. If yours did not: {hint}", place, severity="note")


@rule("target-context", "warning", "config")
def target_context(run: Run) -> Iterator[Problem]:
    """The draft's context is as long as the target's.

    Why: SGLang refuses to start otherwise, and acceptance may fall beyond the length that was trained.
    Mend: Launch with the flag that `eagle3-spec launch` prints.
    """
    target, spec = run.target, run.trusted("max_position_embeddings")
    if (own := context_length(run.parsed.flat.model_dump(exclude_unset=True) | run.parsed.data)) < target.context:
        message = f"The draft's context is {own:,} positions, but the target's is {target.context:,}."
        hint = f"Launch SGLang with --context-length {own}, or raise max_position_embeddings if the draft holds up."
        yield Problem(message, hint, spec.place("max_position_embeddings"), expected=target.context, actual=own)
    elif (limit := spec.rope.yarn_limit) and limit < target.context:
        message = (
            f"The draft's YaRN reaches {limit:,} positions, so vLLM holds the server to that, not {target.context:,}."
        )
        hint = "Raise the factor if the draft holds up, or accept the shorter context."
        yield Problem(message, hint, spec.place("rope_scaling"), expected=target.context, actual=limit, engine="vllm")


@rule("target-dtype", "warning", "config")
def target_dtype(run: Run) -> Iterator[Problem]:
    """The draft's dtype is the target's.

    Why: SGLang runs each in its own type, and fails at the first request. vLLM casts the draft.
    Mend: Launch SGLang with `--dtype`, as `eagle3-spec launch` prints it.
    """
    target, spec = run.target, run.trusted("dtype", "torch_dtype")
    wanted = run_dtype(target.dtype, target.model_type)
    if target.dtype and run_dtype(spec.dtype, spec.model_type) != wanted:
        message = f"The draft's dtype is {spec.dtype or 'not stated'}, but the target's is {target.dtype}."
        yield Problem(
            message, f"Launch SGLang with --dtype {wanted}.", spec.place("dtype"), (), target.dtype, spec.dtype
        )


@rule("target-rope", "warning", "config")
def target_rope(run: Run) -> Iterator[Problem]:
    """The draft does not leave its RoPE base to a default that differs from the target's. Other differences are notes.

    Why: A draft that was trained with the target's base is silently served with 10000. Some good drafts are trained
    with a base of their own.
    Mend: State the base that the draft was trained with.
    """
    target, spec = run.target, run.trusted("rope_theta")
    if target.rope_theta in (None, spec.rope.theta):
        if target.rope_scaling and spec.rope.kind == "default":
            message = f"The target has RoPE scaling of type {clip(target.rope_scaling)}, and the draft has none."
            hint = "Nothing, if the draft was trained so. A converter may have dropped rope_scaling."
            yield Problem(message, hint, spec.place("rope_scaling"), severity="note")
        return
    message = f"rope_theta is {spec.rope.theta:,.0f}, but the target's is {target.rope_theta:,.0f}."
    hint = "Nothing, if the draft was trained so."
    if unstated := "rope_theta" in spec.defaulted:
        message = (
            f"There is no rope_theta, so the engines use {DEFAULT_THETA:g}. The target's is {target.rope_theta:,.0f}."
        )
        hint = "State the base that the draft was trained with."
    yield Problem(
        message, hint, spec.place("rope_theta"), (), target.rope_theta, spec.rope.theta, None if unstated else "note"
    )


@rule("target-embedding", "warning", "structure", after=("target-hidden-size", "target-vocab"))
def target_embedding(run: Run) -> Iterator[Problem]:
    """A stored embedding table of the target's width equals the target's, in a sample of 16 rows.

    Why: SGLang replaces it with the target's and vLLM keeps it, so one of them serves what was never trained.
    Mend: If the table was not trained, remove it. If it was, serve the draft with vLLM.
    """
    target, layout = run.target, run.layout
    if EMBEDDING not in layout.tensors or layout.spec.hidden_size != target.hidden_size:
        return
    if (likeness := run.case.likeness(EMBEDDING)) is None:
        raise Skipped("the target's embedding table is not at hand")
    if not likeness.same:
        guess = " It is unrelated to it, as a freshly initialised one would be." if likeness.cosine < _UNRELATED else ""
        message = (
            f"The draft's embedding table differs from the target's, by {likeness.distance:.0%} in a sample.{guess}"
        )
        hint = "If it was not trained, remove embed_tokens.weight. If it was, serve with vLLM: SGLang replaces it."
        yield Problem(message, hint, tensors=layout.stored_names([EMBEDDING]))


@rule("target-quantised", "note", "config")
def target_quantised(run: Run) -> Iterator[Problem]:
    """The target is not quantised, or the draft is too. A target in a rotated basis is a warning.

    Why: A draft can inherit the target's quantisation and fail to load. Rotation changes the states that it reads.
    Mend: Launch with the flags that `eagle3-spec launch` prints. For a rotated target, train on that target.
    """
    if run.target.rotated:
        message = "The target is quantised in a rotated basis, so its states differ from the original model's."
        yield Problem(message, "Use a draft that was trained on this very target.", severity="warning")
    elif run.target.quantised and not run.declared.quantised:
        hint = "Launch SGLang with --speculative-draft-model-quantization unquant."
        yield Problem("The target is quantised and the draft is not.", hint)


@rule("target-attention", "note", "config", after=("target-hidden-size",))
def target_attention(run: Run) -> Iterator[Problem]:
    """The draft has the target's kind of attention and its head size.

    Why: Some engine versions give the draft the target's attention backend or cache pages, and fail to start.
    Mend: If start-up fails, choose the draft's attention backend yourself, or upgrade the engine.
    """
    target, spec = run.target, run.best_spec("head_dim")
    hint = "If the engine fails to start, choose the draft's attention backend yourself, or upgrade the engine."
    if target.mla != spec.mla:
        yield Problem(f"Only the {'target' if target.mla else 'draft'} has MLA attention.", hint)
    elif not spec.mla and target.head_dim not in (None, spec.head_dim):
        message = f"The draft's head_dim is {spec.head_dim}, and the target's is {target.head_dim}."
        yield Problem(message, hint, spec.place("head_dim"), expected=target.head_dim, actual=spec.head_dim)


@rule("target-vision", "warning", "config")
def target_vision(run: Run) -> Iterator[Problem]:
    """No tap lies where the target still adds image features.

    Why: Trainer and engine may capture on opposite sides of that addition, and see different states for images.
    Mend: Train with a first tap after those layers.
    """
    early = run.target.early_vision_layers
    if taps := [tap for tap in run.case.trained.taps or () if 0 < tap <= early]:
        message = f"The target adds image features after its first {early} layers, and the draft has the tap {taps[0]}."
        yield Problem(
            message, f"For image inputs, train with taps above {early}.", run.declared.place("num_aux_hidden_states")
        )
