"""The rules that apply only to DFlash and DSpark, and their additions to the shared rules."""

from collections.abc import Iterator
from typing import Any

from eagle3_spec.algorithms.dflash.config import BlockOptions, SpeculatorsBlockConfig, block_options, standard_config
from eagle3_spec.algorithms.dflash.parse import CAUSAL_KEYS, first_value, id_lists, values_at
from eagle3_spec.algorithms.dflash.spec import ID_OFFSETS, OPTIONS_KEY, BlockSpec, as_block
from eagle3_spec.algorithms.dflash.specforge import RECORDED
from eagle3_spec.algorithms.dflash.tensors import NAMES
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.families import config, fields, target, tensors, training
from eagle3_spec.rules.registry import Problem, Rule, rules_in
from eagle3_spec.spec.config.parse import near_misses
from eagle3_spec.spec.draft import ascending, shifted
from eagle3_spec.spec.paths import ABSENT, dotted, lookup
from eagle3_spec.wording import clip, count, listing, show

_FROM_STATE = "For a SpecForge run, `eagle3-spec fix RUN OUT --draft-config FILE` takes it from the training state."
_TARGET_LAYER_KEYS = ((OPTIONS_KEY, "num_target_layers"), ("num_target_layers",))
# Keys that trainers keep in dflash_config, and that affect only the training.
_TRAINING_OPTIONS = (
    *("num_anchors", "loss_decay_gamma", "loss_type", "dpace_alpha", "ce_loss_alpha", "l1_loss_alpha"),
    *("use_aux_hidden_state", "attention_modes", "attention_value_scale", "output_multiplier"),
)


def _spec(run: Run, *keys: str) -> BlockSpec:
    """Return the draft as its config describes it, or block the rule if one of these keys is invalid."""
    return as_block(run.spec_from_config(*keys))


@Rule("contract-version", fields.FAMILY, "error", "config", before="near-miss-key")
def contract_version(run: Run) -> Iterator[Problem]:
    """Checks that no contract was given with `--contract`, because both contracts describe EAGLE-3 drafts."""
    if run.options.contract is None:
        raise Skipped("option", "no contract was given")
    message = f"This is a {run.spec_from_config().algorithm.title} draft, but --contract allows only EAGLE-3 drafts."
    yield Problem(message, "Remove --contract, unless you need an EAGLE-3 draft.", ("architectures",))


@Rule("trained-block", training.FAMILY, "warning", "config", fixable=True)
def trained_block(run: Run) -> Iterator[Problem]:
    """Checks that the config has the mask token, block size and layers that a SpecForge run recorded.

    The other rules and the engines' verdicts describe the draft as it was trained, with the recorded values.

    Why: A run's options override its config, but `specforge export` writes the config unchanged. The export then has
    no mask token or the wrong block size, and no tensor's shape shows that.
    Fix: Export the draft with `eagle3-spec fix`, which writes the recorded values.
    """
    training.training_record(run)
    assert run.draft.document is not None
    for trained in run.draft.trained_values:
        if trained.reason == RECORDED and trained.path != ("layer_types",):
            value = lookup(run.draft.document.data, trained.path)
            in_config = "does not set it" if value in (ABSENT, None) else f"has {show(value)}"
            message = f"The run trained with {dotted(trained.path)} {show(trained.value)}, but the config {in_config}."
            after_fix = "Do not use `specforge export`, which loses this value."
            hint = f"Export the draft with `eagle3-spec fix`, which writes the trained value. {after_fix}"
            yield Problem(message, hint, trained.path, expected=show(trained.value), hint_after_fix=after_fix)


@Rule("mask-token", config.FAMILY, "error", "config", effect="unknown", before="config-conflict")
def mask_token(run: Run) -> Iterator[Problem]:
    """Checks that a DFlash or DSpark config has a mask_token_id, and that the id is in the vocabulary.

    The weights do not show whether the id is the trained one. `eagle3-spec probe` measures the result.

    Why: Without the id, vLLM crashes and SGLang may choose another token. The draft then predicts from inputs that it
    never saw in training. `specforge export` drops an id that was set in the run's options.
    Fix: Set the trained id with `eagle3-spec fix --set mask_token_id=N`, or export the training state with `fix`.
    """
    spec = _spec(run, "mask_token_id", "dspark_noise_token_id", "vocab_size")
    path = spec.path_of("mask_token_id")
    hint = f"Set the trained id with `eagle3-spec fix --set mask_token_id=N`. {_FROM_STATE}"
    if spec.mask_token_id is None:
        message = (
            f"The config has no {dotted(path)}, so the engines cannot build the block that the draft was trained on."
        )
        yield Problem(message, hint, path, actual="absent", effect="none")
    elif spec.mask_token_id >= spec.vocab_size:
        if "vocab_size" in spec.defaulted and run.draft.target is None:
            raise Skipped("target", "no target was given")
        message = f"{dotted(path)} is {spec.mask_token_id}, but the vocabulary has only {spec.vocab_size} tokens."
        yield Problem(
            message, hint, path, expected=f"below {spec.vocab_size}", actual=spec.mask_token_id, effect="fails"
        )


@Rule("block-size", config.FAMILY, "error", "config", effect="unknown", before="config-conflict")
def block_size(run: Run) -> Iterator[Problem]:
    """Checks that a DFlash or DSpark config has a block_size that drafts at least one token.

    In a speculators config, it is a warning if speculative_tokens is more than a block drafts.

    Why: No tensor's shape shows the block size. With a longer block than in training, the target verifies tokens from
    rows that were never trained.
    Fix: Set the trained size with `eagle3-spec fix --set block_size=N`, or export the training state with `fix`.
    """
    spec = _spec(run, "block_size", "dspark_block_size", "sample_from_anchor")
    path = spec.path_of("block_size")
    hint = f"Set the trained size with `eagle3-spec fix --set block_size=N`. {_FROM_STATE}"
    model = run.draft.parsed.model
    methods = model.speculators_config.proposal_methods if isinstance(model, SpeculatorsBlockConfig) else []
    tokens = methods[0].speculative_tokens if methods else None
    # speculators has a default block size, but that is trusted only if speculative_tokens confirms it.
    if "block_size" in spec.defaulted and tokens != spec.default_draft_tokens:
        message = "The config has no block_size, so it does not say how many tokens the draft was trained to predict."
        yield Problem(message, hint, path, actual="absent")
    elif spec.block_size <= spec.first_predicting_row:
        message = (
            "block_size is 1 and sample_from_anchor is false, so the block has only the anchor and drafts nothing."
        )
        yield Problem(message, hint, path, expected="at least 2", actual=1)
    elif tokens and tokens > (limit := spec.default_draft_tokens):
        message = (
            f"speculative_tokens is {tokens}, but with block_size {spec.block_size} and sample_from_anchor "
            f"{show(spec.sample_from_anchor)}, the draft was trained to predict {count(limit, 'token')}."
        )
        hint = f"Check block_size and sample_from_anchor. If they are right, set speculative_tokens to {limit}."
        path = ("speculators_config", "proposal_methods", 0, "speculative_tokens")
        yield Problem(message, hint, path, expected=f"at most {limit}", actual=tokens, severity="warning")


@Rule(
    "layer-ids",
    config.FAMILY,
    "error",
    "config",
    before="config-conflict",
    fixable="with --taps",
    engine_topic="missing ids",
)
def layer_ids(run: Run) -> Iterator[Problem]:
    """Checks that a DFlash or DSpark config lists its target layers, each of them once.

    A config without any list gives a warning, because the draft may have been trained on SGLang's guess.

    Why: Without the list, SGLang silently guesses the layers, and vLLM uses EAGLE-3's default layers. The engines
    capture a repeated layer only once, so fc receives too few hidden states.
    Fix: Write the trained layers with `eagle3-spec fix --taps`, or export the training state with `fix`.
    """
    spec = _spec(run, *(str(path[-1]) for path in ID_OFFSETS))
    hint = "List the target layers that the draft was trained on, without duplicates."
    for path, ids in id_lists(run.draft.parsed).items():
        if not ids:
            yield Problem(f"{dotted(path)} is empty.", hint, path)
        elif len(set(ids)) < len(ids):
            yield Problem(f"{dotted(path)} lists a layer twice: {show(ids)}.", hint, path, actual=show(ids))
    if not id_lists(run.draft.parsed):
        guess = f"the ids {show(shifted(spec.taps, -1))}" if spec.taps else "as many layers as the draft has"
        message = f"The config has no {dotted(spec.taps_path)}, so it does not say which target layers the draft reads."
        if not spec.trainer_format.is_speculators:  # the engines reject such a config
            message += f" SGLang silently guesses {guess}, and the draft predicts badly if it was trained on others."
        hint = f"List the layers that the draft was trained on in {dotted(spec.taps_path)}."
        hint += " Each id there is one less than its tap." * ID_OFFSETS[spec.taps_path]
        yield Problem(message, hint, spec.taps_path, actual="absent", severity="warning", effect="unknown")


@config.config_conflict.extend
def conflicting_block_keys(run: Run) -> Iterator[Problem]:
    """Report two keys that give one of the block's settings different values."""
    spec = _spec(run)
    flat = standard_config(run.draft.parsed)
    taps = {path: list(ascending(shifted(ids, ID_OFFSETS[path]))) for path, ids in spec.ids.items()}
    values: dict[str, dict[Any, Any]] = {"taps": taps, "number of target layers": values_at(flat, *_TARGET_LAYER_KEYS)}
    values |= {row.name: values_at(flat, *row.keys) for row in spec.field_settings() if row.first_key_decides}
    if flat.dspark_bonus_anchor is not None:
        values["sample_from_anchor"][("dspark_bonus_anchor",)] = not flat.dspark_bonus_anchor
    values["block's causality"] = values_at(flat, *CAUSAL_KEYS)
    if base := block_options(flat).backbone_rotary_base:
        values["RoPE base"] = {spec.path_of("rope_theta"): spec.rope.theta, (OPTIONS_KEY, "backbone_rotary_base"): base}
    for name, by_path in values.items():
        yield from config.conflict_problems(run, name, by_path)


@Rule("block-options", config.FAMILY, "warning", "config", effect="unknown")
def block_options_known(run: Run) -> Iterator[Problem]:
    """Checks that eagle3-spec knows every option that is turned on in dflash_config.

    Why: Some options change the forward pass without adding a tensor. An engine that ignores such an option gives
    other outputs than in training, and no error.
    Fix: Check that your engine supports the key. If it affects only the training, remove it or ignore this rule.
    """
    parsed = run.draft.parsed
    options = parsed.data.get(OPTIONS_KEY)
    typos = {miss.path for miss in near_misses(parsed.model, parsed.data)}  # near-miss-key reports these
    known = (*BlockOptions.model_fields, *_TRAINING_OPTIONS)
    enabled = [key for key, value in options.items() if value] if isinstance(options, dict) else []
    if unknown := [key for key in enabled if key not in known and (OPTIONS_KEY, key) not in typos]:
        message = f"{OPTIONS_KEY} sets {listing(map(clip, unknown))}, whose effect eagle3-spec does not know."
        hint = "Check that your engine supports this. If it affects only the training, add --ignore block-options."
        yield Problem(message, hint, (OPTIONS_KEY, unknown[0]))


@Rule("dspark-heads", config.FAMILY, "error", "config", effect="unknown")
def dspark_heads(run: Run) -> Iterator[Problem]:
    """Checks that a confidence head reads the Markov embedding only if the draft has a Markov head.

    Why: Such a confidence head needs a Markov head, so markov_rank is probably missing from the config.
    Fix: Set markov_rank to the value that was used in training.
    """
    spec = as_block(run.spec_from_weights("markov_rank", "confidence_head_with_markov"))
    if spec.enable_confidence_head and spec.confidence_head_with_markov and not spec.markov_rank:
        message = "confidence_head_with_markov is true, but the config has no markov_rank above 0."
        yield Problem(message, "Set markov_rank to the value that was used in training.", spec.path_of("markov_rank"))


@tensors.tensor_name.extend
def old_head_names(run: Run) -> Iterator[Problem]:
    """Report the prefix that early SpecForge releases put on DSpark's heads."""
    stored = (tensor.name for tensor in run.complete_layout.tensors.values())
    if names := [name for name in stored if name.removeprefix(NAMES.split(name).prefix).startswith("logit_head.")]:
        message = f'The prefix "logit_head." is on {listing(names, 2)}. SGLang skips such tensors, and vLLM crashes.'
        yield Problem(message, 'Remove "logit_head." from the tensor names.', tensors=names, fixable=True)


@Rule("target-layer-count", target.FAMILY, "warning", "config", before="target-context")
def target_layer_count(run: Run) -> Iterator[Problem]:
    """Checks that num_target_layers in a DFlash or DSpark config is the target's number of layers.

    Why: Another number suggests that the draft was trained for another target. SGLang only logs a warning.
    Fix: Use the target that the draft was trained for, or correct num_target_layers.
    """
    layers = run.target.layers
    flat = standard_config(run.draft.parsed)
    if (stated := first_value(flat, *_TARGET_LAYER_KEYS, default=layers)) != layers:
        message = f"num_target_layers is {stated}, but the target has {layers} layers."
        path = next(iter(values_at(flat, *_TARGET_LAYER_KEYS)))
        yield Problem(
            message, "Check that the draft was trained for this target.", path, expected=layers, actual=stated
        )


@Rule("last-layer-tap", target.FAMILY, "warning", "config", effect="unknown", before="target-context")
def last_layer_tap(run: Run) -> Iterator[Problem]:
    """Checks that a DFlash or DSpark draft does not read the output of the target's last layer.

    The rule does not apply to a draft from speculators, which gets its hidden states from vLLM.

    Why: transformers returns that hidden state after the final norm, and the engines before it. The files do not show
    which of the two the draft was trained on.
    Fix: Train the draft on earlier layers. If an engine captured the training data, ignore this rule.
    """
    layers = run.target.layers
    spec = _spec(run)
    if spec.ids and layers in (spec.taps or ()) and not spec.is_from_speculators:
        message = (
            f"The draft reads the output of the target's last layer (tap {layers}). The engines pass that hidden state "
            "without the final norm, but a trainer that runs the target in transformers gets it with the norm."
        )
        hint = (
            "Train the draft on earlier layers. If an engine captured the training data, add --ignore last-layer-tap."
        )
        yield Problem(message, hint, spec.taps_path)


RULES = rules_in(globals())
