"""Rules that compare the draft with its target model. They are skipped if no target is given."""

from collections.abc import Iterator

from eagle3_spec.engines import DEFAULT_ENGINES, engine_for
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.families.rope import SET_ROPE_THETA
from eagle3_spec.rules.registry import Family, Problem, Rule
from eagle3_spec.spec.target import auto_dtype, token_set
from eagle3_spec.spec.tensors.sizes import cache_bytes, target_cache_bytes
from eagle3_spec.spec.tensors.table import EMBEDDING
from eagle3_spec.wording import clip, show, size

FAMILY = Family("target")
_CHECK_TARGET = "Check that the draft was trained for this target."
_USE_LAUNCH_FLAGS = "Start the engine with the flags from `eagle3-spec launch`. If it crashes with those, upgrade it."
_MAY_NEED_FLAGS = "This is valid, but some engine releases need extra flags for it."
_SIZE_RULES = ("target-hidden-size", "target-vocab")
_LLAMA_DEFAULT_IDS = {"bos_token_id": 1, "eos_token_id": 2}
_MIN_RELATED_COSINE = 0.2
_MAX_CACHE_SHARE = 0.1


def _require_json_configs(run: Run) -> None:
    """Skip a rule about SGLang or vLLM if the draft or the target has no config.json."""
    run.require_json_config()
    if container := run.draft.target_container:
        raise Skipped("explained", f"does not apply to a {container.title} target")


def _skip_if_command_given(run: Run) -> None:
    """Skip a rule that recommends an SGLang flag, if the user's own serving command is being checked."""
    if run.options.command:
        raise Skipped("explained", "the rule serving-command checks the flags instead")


def _inherits_backend(run: Run) -> bool:
    return engine_for("sglang", run.draft.algorithm).uses_target_backend


@Rule("target-hidden-size", FAMILY, "error", "config")
def target_hidden_size(run: Run) -> Iterator[Problem]:
    """Checks that the draft expects hidden states of the target's hidden size.

    Why: Otherwise the engines load both models, and crash on the first request.
    Fix: Use the target that the draft was trained for, or set target_hidden_size in the draft's config.
    """
    target = run.target
    spec = run.spec_from_weights("hidden_size", "target_hidden_size")
    field = spec.target_hidden_size_key
    if (hidden_size := getattr(spec, field)) != target.hidden_size:
        message = f"The draft's {field} is {hidden_size}, but the target's hidden_size is {target.hidden_size}."
        yield Problem(message, _CHECK_TARGET, spec.path_of(field), expected=target.hidden_size, actual=hidden_size)


@Rule("target-vocab", FAMILY, "error", "config", also_in=("vocab",))
def target_vocab(run: Run) -> Iterator[Problem]:
    """Checks that the draft has the same vocab_size as the target.

    Why: The draft reads and proposes the target's token ids, and no engine checks that both use the same vocabulary.
    Fix: Use the target that the draft was trained for, or copy the target's vocab_size into the draft's config.
    """
    target = run.target
    spec = run.spec_from_weights("vocab_size")
    if spec.vocab_size != target.vocab_size:
        message = f"The draft's vocab_size is {spec.vocab_size}, but the target's is {target.vocab_size}."
        path = spec.path_of("vocab_size")
        yield Problem(message, _CHECK_TARGET, path, expected=target.vocab_size, actual=spec.vocab_size)


@Rule("target-token-ids", FAMILY, "warning", "config", after=("target-vocab",))
def target_token_ids(run: Run) -> Iterator[Problem]:
    """Checks that bos_token_id and eos_token_id match the target's.

    If the draft only has Llama's default ids, 1 and 2, the finding is a note.

    Why: The engines use the target's ids, but different ids suggest that the config was made for another tokenizer.
    Fix: Copy the ids from the target's config.
    """
    target = run.target
    config = run.draft.parsed.flat
    mismatches = {}
    for key, target_ids in target.token_ids.items():
        draft_ids = token_set(getattr(config, key))
        if target_ids and draft_ids and not target_ids & draft_ids:
            mismatches[key] = f"{key} is {show(getattr(config, key))}, but the target's is {show(sorted(target_ids))}."
    if mismatches and not any(record.finding.rule == "token-ids" for record in run.found):
        are_defaults = all(getattr(config, key) == _LLAMA_DEFAULT_IDS[key] for key in mismatches)
        hint = f"Copy the ids from the target's config. {_CHECK_TARGET}"
        path = run.draft.from_config.path_of(next(iter(mismatches)))
        yield Problem(" ".join(mismatches.values()), hint, path, severity="note" if are_defaults else None)


@Rule("target-taps", FAMILY, "error", "config", after=("aux-ids",), fixable="with --taps")
def target_taps(run: Run) -> Iterator[Problem]:
    """Checks that the target has every layer that the draft reads.

    These layers are the draft's taps. Tap t is the target's hidden state after t layers.

    Why: The engines skip a layer id that does not exist, so fc receives too few hidden states.
    Fix: List the layers that the draft was trained on, or use the target that it was trained for.
    """
    layers = run.target.layers
    spec = run.draft.from_config
    taps = spec.taps or ()
    # If it is not clear how the ids are numbered, assume the lowest taps that they can mean: id t is tap t.
    lowest_taps = [layer_id for ids in spec.ids.values() for layer_id in ids] if spec.taps_ambiguity else taps
    if spec.uses_default_taps and (len(set(taps)) < len(taps) or min(taps) < 0 or max(taps) > layers):
        message = (
            "The config does not list which target layers the draft reads, and the engines' default, "
            f"{show(taps)}, does not work for a target with {layers} layers."
        )
        yield Problem(message, "List the target layers that the draft was trained on in the config.", spec.taps_path)
    elif lowest_taps and max(lowest_taps) > layers:
        message = f"The draft reads the target after layer {max(lowest_taps)}, but the target has only {layers} layers."
        yield Problem(message, _CHECK_TARGET, spec.taps_path, expected=f"taps up to {layers}", actual=show(taps))


@Rule("target-context", FAMILY, "warning", "config", engine_topic="context")
def target_context(run: Run) -> Iterator[Problem]:
    """Checks that the draft's context length is at least the target's.

    Why: Otherwise SGLang refuses to start. Acceptance may also drop beyond the length that the draft was trained on.
    Fix: Start the engine with the context length flag that `eagle3-spec launch` prints.
    """
    target = run.target
    spec = run.spec_from_config("max_position_embeddings")
    _require_json_configs(run)
    command = run.options.command
    draft_context = run.draft.context_length
    engine_keys = run.options.engines if command and run.options.engines else DEFAULT_ENGINES
    # The context length to which each engine lowers the server's, because the draft's RoPE scaling ends there.
    rope_limits = {key: limit for key in engine_keys if (limit := engine_for(key).context_cap(run.draft))}
    if draft_context < target.context and not command:
        message = f"The draft's context length is {draft_context:,}, but the target's is {target.context:,}."
        message += "".join(f" {_describe_rope_limit(key, limit)}" for key, limit in rope_limits.items())
        hint = f"Launch SGLang with --context-length {draft_context}"
        # With other RoPE types, changing max_position_embeddings may change the frequencies.
        if spec.rope.kind in ("default", "linear"):
            hint += ", or increase the draft's max_position_embeddings and check the acceptance rate"
        path = spec.path_of("max_position_embeddings")
        yield Problem(message, f"{hint}.", path, expected=target.context, actual=draft_context)
        return
    needed = (command.flags.context if command else None) or target.context
    for key, limit in rope_limits.items():
        if limit < needed:
            hint = f"Train the draft with a larger RoPE scaling factor if you need a context length of {needed:,}."
            path = spec.path_of("rope_scaling")
            yield Problem(_describe_rope_limit(key, limit), hint, path, expected=needed, actual=limit, engine=key)


def _describe_rope_limit(engine_key: str, limit: int) -> str:
    title = engine_for(engine_key).title
    return f"The draft's RoPE scaling covers {limit:,} positions, so {title} limits the context length to that."


@Rule("target-dtype", FAMILY, "warning", "config", engine_topic="dtype")
def target_dtype(run: Run) -> Iterator[Problem]:
    """Checks that the draft has the same dtype as the target.

    Why: SGLang runs each model in its own dtype, and crashes on the first request if they differ. vLLM casts the draft
    to the target's dtype.
    Fix: Launch SGLang with the `--dtype` that `eagle3-spec launch` prints.
    """
    target = run.target
    spec = run.spec_from_config("dtype", "torch_dtype")
    _require_json_configs(run)
    _skip_if_command_given(run)
    served_dtype = auto_dtype(target.dtype, target.model_type)
    # If an engine forces one dtype on both models, their configs do not matter.
    is_forced = any(engine_for(key).forced_dtype(target) for key in DEFAULT_ENGINES)
    if target.dtype and not is_forced and auto_dtype(spec.dtype, spec.model_type) != served_dtype:
        message = f"The draft's dtype is {spec.dtype or 'not set'}, but the target's is {target.dtype}."
        hint = f"Launch SGLang with --dtype {served_dtype}. vLLM needs no flag, because it converts the draft."
        yield Problem(message, hint, spec.path_of("dtype"), expected=target.dtype, actual=spec.dtype)


@Rule("target-rope", FAMILY, "warning", "config", also_in=("rope",))
def target_rope(run: Run) -> Iterator[Problem]:
    """Checks that the draft's RoPE settings match the target's.

    It is a warning if the draft has no rope_theta, and the default differs from the target's value. Other differences
    are only notes, because some good drafts are trained with their own RoPE settings.

    Why: If a draft was trained with the target's rope_theta but its config omits the key, the engines silently use
    10000.
    Fix: Set rope_theta to the value that the draft was trained with.
    """
    target = run.target
    spec = run.spec_from_config("rope_theta")
    has_theta = "rope_theta" not in spec.defaulted
    if target.mla and not spec.mla and has_theta:
        return  # MLA rotates only a small part of each head, so a draft with standard attention rarely copies its RoPE
    theta = spec.rope.theta
    path = spec.path_of("rope_theta")
    if target.rope_theta in (None, theta):  # the bases do not differ, so compare the scaling
        if target.rope_scaling and spec.rope.kind == "default":
            message = f"The target has RoPE scaling of type {clip(target.rope_scaling)}, but the draft has none."
            hint = "Check that no converter dropped rope_scaling. If the draft was trained without it, change nothing."
            yield Problem(message, hint, spec.path_of("rope_scaling"), severity="note")
    elif has_theta:
        message = f"The draft's rope_theta is {theta:,.0f}, but the target's is {target.rope_theta:,.0f}."
        hint = "Check that the draft was trained with this value. If it was, change nothing."
        yield Problem(message, hint, path, expected=target.rope_theta, actual=theta, severity="note")
    else:
        message = f"rope_theta is not set, so the engines use {theta:g}. The target's is {target.rope_theta:,.0f}."
        yield Problem(message, SET_ROPE_THETA, path, expected=target.rope_theta, actual=theta)


@Rule("target-embedding", FAMILY, "warning", "structure", after=_SIZE_RULES, engine_topic="embedding")
def target_embedding(run: Run) -> Iterator[Problem]:
    """Checks that the draft's embedding table, if it stores one, equals the target's.

    The rule compares a sample of 16 rows. It applies only if both models have the same hidden size.

    Why: SGLang replaces the draft's table with the target's, but vLLM keeps it. If the tables differ, one of the two
    engines uses a table that the draft was not trained with.
    Fix: If the table was not trained, remove it. If it was trained, use an engine that keeps it, such as vLLM.
    """
    target = run.target
    layout = run.draft.layout
    _require_json_configs(run)
    if EMBEDDING not in layout.tensors or layout.spec.hidden_size != target.hidden_size:
        return
    if (similarity := run.draft.similarity(EMBEDDING)) is None:
        raise Skipped("unavailable", "the target's embedding table is not available")
    if not similarity.same:
        message = (
            f"{EMBEDDING} differs from the target's embedding table. In a sample of rows, the relative error is "
            f"{similarity.distance:.0%}."
        )
        if similarity.cosine < _MIN_RELATED_COSINE:
            message += " The two tables are unrelated, so the draft's may be randomly initialised."
        hint = (
            "Remove the table with `eagle3-spec fix --drop-embedding` if it was not trained. "
            "If it was trained, avoid SGLang, which replaces it with the target's."
        )
        yield Problem(message, hint, tensors=layout.stored_names([EMBEDDING]))


@Rule("embedding-copy", FAMILY, "note", "structure", after=_SIZE_RULES)
def embedding_copy(run: Run) -> Iterator[Problem]:
    """Checks that the draft does not store a copy of the target's embedding table.

    The rule compares a sample of 16 rows.

    Why: speculators and TorchSpec save the table, although they do not train it. It is often larger than the rest of
    the draft, and the engines use the target's table if the draft has none.
    Fix: Remove the table with `eagle3-spec fix --drop-embedding`.
    """
    _ = run.target  # skip the rule without a target
    layout = run.draft.layout
    _require_json_configs(run)
    if run.draft.has_copied_embedding:
        message = (
            f"{EMBEDDING} equals the target's embedding table in a sample of rows. This copy adds "
            f"{size(layout.tensors[EMBEDDING].nbytes)} to every download."
        )
        hint = "Remove it with `eagle3-spec fix --drop-embedding`. The engines then use the target's table."
        yield Problem(message, hint, tensors=layout.stored_names([EMBEDDING]))


@Rule("target-cache", FAMILY, "note", "config", after=_SIZE_RULES)
def target_cache(run: Run) -> Iterator[Problem]:
    """Checks that the draft's KV cache is small compared with the target's.

    It is a note if the draft's cache is over 10% of the target's, and a draft layer caches more than twice as much as
    a target layer. Only the target's layers that attend to the whole context count.

    Why: Both caches share the GPUs' memory, so the server can hold fewer tokens and run fewer requests at once.
    Fix: Train the draft with fewer key/value heads.
    """
    target = run.target
    spec = run.spec_from_weights(*run.draft.from_config.attention_sizes, "num_hidden_layers")
    if not (target.cache and (target_bytes := target_cache_bytes(spec, target))):
        raise Skipped("unavailable", "the target's config does not give the sizes of its attention")
    draft_bytes = cache_bytes(spec)
    share = draft_bytes / target_bytes
    if share > max(_MAX_CACHE_SHARE, 2 * spec.num_hidden_layers / target.cache.layers):
        message = (
            f"The draft's KV cache takes {draft_bytes:,} bytes for each token, which is {share:.0%} of the target's "
            f"{target_bytes:,}. In the same memory, the server holds {share / (1 + share):.0%} fewer tokens than "
            "without a draft."
        )
        key = "kv_lora_rank" if spec.mla else "num_key_value_heads"
        hint = f"Train with a smaller {key} than {getattr(spec, key)} if the server is short of KV cache."
        yield Problem(message, hint, spec.path_of(key))


@Rule("target-quantised", FAMILY, "note", "config", also_in=("quantisation",))
def target_quantised(run: Run) -> Iterator[Problem]:
    """Checks that the target's quantisation does not affect the draft.

    A quantised target with an unquantised draft gives a note. A target whose quantisation rotates the hidden states,
    as QuaRot does, gives a warning.

    Why: An engine can apply the target's quantisation settings to the draft, which then fails to load. Rotation
    changes the hidden states that the draft reads.
    Fix: Use the flags that `eagle3-spec launch` prints. For a rotated target, train the draft on that target.
    """
    if run.target.rotated:
        message = "The target's quantisation has rotated its hidden states, so they differ from the original model's."
        yield Problem(message, "Use a draft that was trained on this quantised target.", severity="warning")
    elif run.target.quantised and not run.draft.from_config.quantised:
        _require_json_configs(run)
        _skip_if_command_given(run)
        hint = "Launch SGLang with --speculative-draft-model-quantization unquant"
        # Every Kimi and DeepSeek target is both quantised and MLA, so one note also covers target-attention.
        if run.target.mla and not run.draft.from_weights.mla and _inherits_backend(run):
            message = (
                "The target is quantised and uses MLA attention. "
                "SGLang may apply both settings to the draft, which uses neither."
            )
            yield Problem(message, f"{hint} and the attention backend that `eagle3-spec launch` prints.")
        else:
            yield Problem("The target is quantised and the draft is not.", f"{hint}.")


@Rule("target-attention", FAMILY, "note", "config", after=("target-hidden-size",))
def target_attention(run: Run) -> Iterator[Problem]:
    """Checks that the draft has the same attention type and head_dim as the target.

    Why: SGLang uses the target's attention backend for the draft. Some engine releases also use the target's KV cache
    page layout.
    Fix: Start the engine with the flags from `eagle3-spec launch`. If it crashes with those, upgrade it.
    """
    target = run.target
    spec = run.spec_from_weights("head_dim")
    _require_json_configs(run)
    if not _inherits_backend(run):
        raise Skipped("explained", f"the engines choose a separate attention backend for {spec.algorithm.a_draft}")
    if target.mla != spec.mla:
        _skip_if_command_given(run)
        notes = (record.finding for record in run.found if record.finding.severity == "note" and not record.unselected)
        if target.mla and any(note.rule == "target-quantised" for note in notes):
            raise Skipped("explained", "reported by target-quantised")
        with_mla, without_mla = ("target", "draft") if target.mla else ("draft", "target")
        message = f"The {with_mla} uses MLA attention, but the {without_mla} does not. {_MAY_NEED_FLAGS}"
        yield Problem(message, _USE_LAUNCH_FLAGS)
    elif not spec.mla and target.head_dim not in (None, spec.head_dim):
        message = f"The draft's head_dim is {spec.head_dim}, but the target's is {target.head_dim}. {_MAY_NEED_FLAGS}"
        path = spec.path_of("head_dim")
        yield Problem(message, _USE_LAUNCH_FLAGS, path, expected=target.head_dim, actual=spec.head_dim)


@Rule("target-vision", FAMILY, "warning", "config")
def target_vision(run: Run) -> Iterator[Problem]:
    """Checks that the draft does not read a target layer that adds image features.

    Why: The trainer may capture the hidden state before the features are added and the engine after, or the reverse.
    For image inputs, the draft then gets different hidden states than in training.
    Fix: Train the draft to read only later layers of the target.
    """
    vision_layers = run.target.early_vision_layers
    spec = run.draft.from_config
    if early_taps := [tap for tap in spec.taps or () if 0 < tap <= vision_layers]:
        message = (
            f"The target adds image features after each of its first {vision_layers} layers, "
            f"and the draft reads the target after layer {early_taps[0]}."
        )
        hint = f"Train the draft to read only layers above {vision_layers} if you serve image inputs."
        yield Problem(message, hint, spec.taps_path)
