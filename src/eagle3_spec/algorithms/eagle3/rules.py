"""The rules that apply only to EAGLE-3, and its additions to the shared rules."""

from collections.abc import Iterator

from eagle3_spec.algorithms.eagle3.config import ConfigV2, EagleConfig, standard_config
from eagle3_spec.algorithms.eagle3.config_v1 import ConfigV1, features_beyond_v1
from eagle3_spec.algorithms.eagle3.formats import format_of, trainer_id_offsets
from eagle3_spec.algorithms.eagle3.parse import aux_counts, id_lists
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, IDS_KEY, as_eagle3
from eagle3_spec.algorithms.eagle3.specforge import recorded_taps, taps_differ_from_run
from eagle3_spec.algorithms.eagle3.tensors import is_numbered_midlayer
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.families import config, fields, target, tensors, training
from eagle3_spec.rules.registry import Problem, Rule, rules_in
from eagle3_spec.spec.config.parse import violations_of
from eagle3_spec.spec.paths import ABSENT, ConfigPath, dotted, lookup
from eagle3_spec.spec.tensors.table import FC
from eagle3_spec.wording import listing, show

# The engines read these keys only at the top level of the config, and ignore them inside eagle_config.
_TOP_LEVEL_ONLY = ("fc_norm", "norm_output", "norm_before_residual", "draft_vocab_size")
_ID_RULES = ("aux-ids", "config-conflict", "target-taps")
_LIST_LAYERS = "List the target layers that the draft was trained on"


@Rule("contract-version", fields.FAMILY, "error", "config", before="near-miss-key")
def contract_version(run: Run) -> Iterator[Problem]:
    """Checks that the draft meets the contract given with `--contract`.

    Contract v1 allows only a plain one-layer Llama draft, with or without biases. Contract v2 allows every supported
    draft.

    Why: Older engine releases support only v1, and silently ignore the features that v2 adds.
    Fix: Train a plain one-layer Llama draft, or use `--contract v2`.
    """
    if run.options.contract is None:
        raise Skipped("option", "no contract was given")
    if run.options.contract == "v2":
        return
    parsed = run.draft.parsed
    hint = "Use --contract v2, unless you need a plain one-layer Llama draft."
    if parsed.trainer_format.is_speculators:
        message = f"Contract v1 does not allow the {parsed.trainer_format.title} config format."
        yield Problem(message, hint, ("speculators_config",))
        return
    invalid_keys = {violation.path[0] for violation in parsed.violations}  # config-field reports these
    violations = [found for found in violations_of(ConfigV1, parsed.data) if found.path[0] not in invalid_keys]
    for violation in violations:
        actual = show(violation.value)
        message = f"{dotted(violation.path)} is {actual}, but contract v1 requires it to be {violation.requirement}."
        yield Problem(message, hint, violation.path, expected=violation.requirement, actual=actual)
    if not violations and (features := features_beyond_v1(run.draft)):
        yield Problem(f"The draft has {listing(features)}, which contract v1 does not allow.", hint, ("architectures",))


@Rule(
    "trained-taps",
    training.FAMILY,
    "error",
    "config",
    effect="degrades",
    fixable=True,
)
def trained_taps(run: Run) -> Iterator[Problem]:
    """Checks that the config gives the taps that a SpecForge run captured.

    Only a run that captures the hidden states while it trains records their layers. Captured files do not record them.

    Why: SpecForge's option model.aux_hidden_state_layer_ids overrides the config during training, but the engines
    read only the config.
    Fix: Export the draft with `eagle3-spec fix`, which writes the captured taps into the config.
    """
    layer_ids = training.training_record(run).layer_ids
    if layer_ids is None:
        raise Skipped("unavailable", "a run that trains on captured files does not record their layers")
    spec = as_eagle3(run.spec_from_config(IDS_KEY))
    is_wrong = taps_differ_from_run(spec, layer_ids, run.draft.target)
    if is_wrong is None:
        raise Skipped("target", "no target was given")
    if is_wrong:
        taps = recorded_taps(layer_ids, run.draft.target)
        captured = f"the taps {show(taps)}" if taps else f"SGLang's layer ids {show(layer_ids)}"
        configured = f"the taps {show(spec.taps)}" if spec.taps else "other layers"
        message = f"The run captured {captured}, but the config gives {configured}."
        hint = "Export the draft with `eagle3-spec fix --target TARGET`, which writes the captured taps."
        yield Problem(
            message, hint, spec.taps_path, expected=captured, actual=configured, hint_after_fix="", fixable=bool(taps)
        )


@fields.near_miss_key.extend
def misplaced_keys(run: Run) -> Iterator[Problem]:
    """Report keys that are inside eagle_config but belong at the top level, or the reverse."""
    correct_paths: dict[ConfigPath, ConfigPath] = {("eagle_config", key): (key,) for key in _TOP_LEVEL_ONLY}
    correct_paths[("use_aux_hidden_state",)] = ("eagle_config", "use_aux_hidden_state")
    for path, correct_path in correct_paths.items():
        value = lookup(run.draft.parsed.data, path)
        value_in_effect = getattr(run.draft.from_config, str(path[-1]))
        if value not in (ABSENT, None, value_in_effect):
            correct_level = "into eagle_config" if len(correct_path) > 1 else "to the top level of the config"
            hint = f"Move the key {correct_level} if the draft was trained with this value. Otherwise remove it."
            yield Problem(f"{dotted(path)} has no effect, because the engines read {dotted(correct_path)}.", hint, path)


@Rule("aux-ids", config.FAMILY, "error", "config", before="config-conflict", fixable="with --taps")
def aux_ids(run: Run) -> Iterator[Problem]:
    """Checks that the lists of aux layer ids are valid and have no duplicates.

    These ids say which target layers the draft reads. The list in eagle_config must not be empty if the draft uses aux
    hidden states.

    Why: The engines capture a repeated layer only once, so fc receives too few hidden states.
    Fix: List the target layers that the draft was trained on, without duplicates.
    """
    parsed = run.draft.parsed
    for path in trainer_id_offsets(format_of(parsed.data)):
        value = lookup(parsed.data, path)
        is_valid = value in (ABSENT, None) or (path in id_lists(parsed) and min(value, default=0) >= 0)
        if not is_valid and path[0] not in ConfigV2.model_fields:  # config-field checks the keys in the schema
            message = f"{dotted(path)} is {show(value)}, but should be a list of non-negative integers."
            yield Problem(message, f"{_LIST_LAYERS}.", path, effect="unknown")
    for path, ids in id_lists(parsed).items():
        if not ids and path == EAGLE_CONFIG_IDS and run.draft.from_config.uses_taps:
            message = f"{dotted(path)} is empty, so SGLang captures no hidden states from the target."
            yield Problem(message, f"{_LIST_LAYERS}, or remove the key to use the default layers.", path)
        if len(set(ids)) < len(ids):
            message = f"{dotted(path)} is {show(ids)}, but the layer ids must be distinct."
            yield Problem(message, f"{_LIST_LAYERS}, each only once.", path, expected="distinct ids", actual=show(ids))


@config.config_conflict.extend
def eagle_config_conflicts(run: Run) -> Iterator[Problem]:
    """Report settings that have different values at the top level and inside eagle_config."""
    parsed = run.draft.parsed
    top_level = standard_config(parsed)
    nested = top_level.eagle_config or EagleConfig()
    norm_flags: dict[ConfigPath, object] = {
        ("eagle_config", "norm_before_fc"): nested.norm_before_fc,
        ("norm_before_fc",): top_level.norm_before_fc if parsed.has_key("norm_before_fc") else None,
    }
    target_sizes: dict[ConfigPath, object] = {
        ("target_hidden_size",): run.draft.from_config.target_hidden_size,
        ("eagle_config", "target_hidden_size"): nested.target_hidden_size,
    }
    yield from config.conflict_problems(run, "number of aux hidden states", aux_counts(parsed))
    yield from config.conflict_problems(run, "flag", norm_flags)
    yield from config.conflict_problems(run, "target's hidden size", target_sizes)


@Rule("norm-output", config.FAMILY, "warning", "config")
def norm_output(run: Run) -> Iterator[Problem]:
    """Checks that a config that may come from SpecForge does not set norm_output.

    Why: In SpecForge 0.2.0, the key turns the norm before lm_head on or off. In the engines, it decides whether the
    next draft step receives the normalised hidden state. The two agree only when the key is absent.
    Fix: If SpecForge trained the draft with true, remove the key. If it trained with false, train again without the
    key.
    """
    spec = as_eagle3(run.draft.from_config)
    data = run.draft.parsed.data
    is_from_other_trainer = "speculators_version" in data or spec.layer_kind != "llama"
    if not spec.trainer_format.redefines_norm_output or is_from_other_trainer or data.get("norm_output") is None:
        return
    if spec.norm_output:
        consequence = "the engines normalise the hidden state between draft steps, unlike training in SpecForge 0.2.0"
        hint = "Remove the key if SpecForge 0.2.0 trained this draft. Otherwise add --ignore norm-output."
    else:
        consequence = "SpecForge 0.2.0 trains without the final norm, but the engines always apply it"
        hint = "Train the draft again without the key if SpecForge 0.2.0 trained it. Otherwise just remove the key."
    yield Problem(f"With norm_output set to {show(spec.norm_output)}, {consequence}.", hint, ("norm_output",))


@tensors.tensor_name.extend
def numbered_midlayers(run: Run) -> Iterator[Problem]:
    """Report layers that are named midlayer.0, midlayer.1 and so on."""
    layout = run.complete_layout
    if names := [tensor.name for tensor in layout.tensors.values() if is_numbered_midlayer(tensor.name)]:
        is_multilayer = layout.spec.num_hidden_layers > 1
        support = "only TensorRT-LLM can load" if is_multilayer else "no engine can load for a one-layer draft"
        message = f"The layers are named midlayer.N, which {support}. SGLang silently skips them, and vLLM crashes."
        hint = "Rename midlayer.N to layers.N."
        yield Problem(message, hint, tensors=names, severity="warning" if is_multilayer else None, fixable=True)


@Rule("unused-fc", tensors.FAMILY, "warning", "structure")
def unused_fc(run: Run) -> Iterator[Problem]:
    """Checks that fc is stored only if the draft uses aux hidden states.

    Why: With use_aux_hidden_state set to false, the engines capture no aux hidden states and skip fc. If the draft was
    trained with fc, it then gets an input that it never saw in training.
    Fix: Set use_aux_hidden_state to true if the draft was trained on aux hidden states. Otherwise remove fc.weight.
    """
    layout = run.draft.layout
    if FC in layout.tensors and not layout.spec.uses_taps:
        message = "use_aux_hidden_state is false, so the stored fc.weight is never used."
        hint = "Set the key to true if the draft was trained on aux hidden states. Otherwise remove fc.weight."
        yield Problem(message, hint, layout.spec.path_of("use_aux_hidden_state"), tensors=layout.stored_names([FC]))


@Rule(
    "taps-ambiguous", target.FAMILY, "warning", "config", after=_ID_RULES, engine_topic="taps", before="target-context"
)
def taps_ambiguous(run: Run) -> Iterator[Problem]:
    """Checks that the config says unambiguously which target layers the draft reads.

    These layers are the draft's taps. A config that lists no layer ids at all gives only a note.

    Why: SGLang reads the ids in eagle_config, and for most targets adds one to each. vLLM reads the top-level ids, and
    uses them unchanged. The weights do not show which layers the draft was trained on.
    Fix: List the trained layers in each engine's numbering. For a folder, `eagle3-spec fix --taps` does that.
    """
    spec = run.draft.from_config
    path = spec.path_of("num_aux_hidden_states")
    if spec.taps_ambiguity:
        hint = (
            f"List the trained taps in the top-level {IDS_KEY}, where tap t is the target's hidden state after t "
            "layers. Then make the ids in eagle_config select the same layers."
        )
        yield Problem(spec.taps_ambiguity, hint, path, fixable="with --taps")
    elif spec.uses_default_taps and not run.errors:
        layers = listing(spec.taps) if spec.taps else "2, N // 2 and N − 3, where N is the target's number of layers"
        message = (
            f"The config has no {spec.trainer_format.ids_path[-1]}, so the engines use their default: "
            f"the draft reads the target after layers {layers}."
        )
        hint = "List the layers in the config if the draft was trained on different ones."
        yield Problem(message, hint, path, severity="note")


RULES = rules_in(globals())
