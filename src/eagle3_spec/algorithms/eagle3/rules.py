"""The rules that apply only to EAGLE-3, and its additions to shared rules."""

from collections.abc import Iterator

from eagle3_spec.algorithms.eagle3.config import ConfigV2, EagleConfig, standard_config
from eagle3_spec.algorithms.eagle3.config_v1 import ConfigV1, features_beyond_v1
from eagle3_spec.algorithms.eagle3.formats import format_of, trainer_id_offsets
from eagle3_spec.algorithms.eagle3.parse import aux_counts, id_lists
from eagle3_spec.algorithms.eagle3.spec import EAGLE_CONFIG_IDS, IDS_KEY, as_eagle3
from eagle3_spec.algorithms.eagle3.tensors import is_numbered_midlayer
from eagle3_spec.rules.context import Run, Skipped
from eagle3_spec.rules.families import config, fields, target, tensors
from eagle3_spec.rules.registry import Problem, Rule, rules_in
from eagle3_spec.spec.config.parse import violations_of
from eagle3_spec.spec.paths import ABSENT, ConfigPath, dotted, lookup
from eagle3_spec.spec.tensors.table import FC
from eagle3_spec.wording import listing, show

# Keys that the engines read in one of the two places only.
_TOP_LEVEL_ONLY = ("fc_norm", "norm_output", "norm_before_residual", "draft_vocab_size")

_ID_RULES = ("aux-ids", "config-conflict", "target-taps")


@Rule("contract-version", fields.FAMILY, "error", "config", before="near-miss-key")
def contract_version(run: Run) -> Iterator[Problem]:
    """The draft meets the contract named with `--contract`. v1 allows one plain Llama layer, with or without biases.

    Why: Older engines load only the classic form, v1, and silently skip what v2 adds.
    Fix: Train a classic draft, or ask for v2.
    """
    if run.options.contract is None:
        raise Skipped("option", "no contract was named")
    if run.options.contract == "v2":
        return
    parsed, hint = run.draft.parsed, "Pass --contract v2, unless the draft was meant to be a classic one."
    if parsed.trainer_format.nested:
        yield Problem(
            f"The {parsed.trainer_format.title} layout is outside contract v1.", hint, ("speculators_config",)
        )
        return
    invalid = {violation.path[0] for violation in parsed.violations}  # config-field reports these
    violations = [item for item in violations_of(ConfigV1, parsed.data) if item.path[0] not in invalid]
    for item in violations:
        message = f"{dotted(item.path)} is {show(item.value)}, but under contract v1 should be {item.requirement}."
        yield Problem(message, hint, item.path, expected=item.requirement, actual=show(item.value))
    if not violations and (features := features_beyond_v1(run.draft)):
        yield Problem(f"The draft has {listing(features)}, which contract v1 does not allow.", hint, ("architectures",))


@fields.near_miss_key.extend
def misplaced_keys(run: Run) -> Iterator[Problem]:
    parsed = run.draft.parsed
    right_paths: dict[ConfigPath, ConfigPath] = {("eagle_config", key): (key,) for key in _TOP_LEVEL_ONLY}
    right_paths[("use_aux_hidden_state",)] = ("eagle_config", "use_aux_hidden_state")
    for path, right_path in right_paths.items():
        given = lookup(parsed.data, path)
        if given not in (ABSENT, None, getattr(run.draft.from_config, str(path[-1]))):
            hint = f"If the draft was trained with this value, move it to {dotted(right_path)}. If not, remove it."
            yield Problem(f"No engine reads {dotted(path)}.", hint, path)


@Rule("aux-ids", config.FAMILY, "error", "config", before="config-conflict", fixable="with --taps")
def aux_ids(run: Run) -> Iterator[Problem]:
    """The aux layer ids in each list are distinct, and the list is not empty where aux states are used.

    Why: The engines capture a repeated layer once, and fc then gets too few states.
    Fix: List the layers that the draft was trained on.
    """
    parsed = run.draft.parsed
    for path in trainer_id_offsets(format_of(parsed.data)):  # config-field checks the keys that the schema has
        given = lookup(parsed.data, path)
        is_valid = given in (ABSENT, None) or (path in id_lists(parsed) and min(given, default=0) >= 0)
        if not is_valid and path[0] not in ConfigV2.model_fields:
            message = f"{dotted(path)} is {show(given)}, but should be a list of integers of 0 or more."
            yield Problem(message, "List the layers that the draft was trained on.", path, effect="unknown")
    for path, ids in id_lists(parsed).items():
        if not ids and path == EAGLE_CONFIG_IDS and run.draft.from_config.uses_taps:
            hint = "List the layers that the draft was trained on, or remove the key to get the default ones."
            yield Problem(f"{dotted(path)} is empty, so SGLang captures no layer.", hint, path)
        if len(set(ids)) < len(ids):
            message = f"{dotted(path)} is {show(ids)}, with a duplicate: the aux layers must be distinct."
            hint = "List the layers that the draft was trained on, each once."
            yield Problem(message, hint, path, expected="distinct ids", actual=show(ids))


@config.config_conflict.extend
def eagle_config_conflicts(run: Run) -> Iterator[Problem]:
    parsed = run.draft.parsed
    top = standard_config(parsed)
    nested = top.eagle_config or EagleConfig()
    flags: dict[ConfigPath, object] = {
        ("eagle_config", "norm_before_fc"): nested.norm_before_fc,
        ("norm_before_fc",): top.norm_before_fc if parsed.has_key("norm_before_fc") else None,
    }
    widths: dict[ConfigPath, object] = {
        ("target_hidden_size",): run.draft.from_config.target_hidden_size,
        ("eagle_config", "target_hidden_size"): nested.target_hidden_size,
    }
    yield from config.conflict_problems(run, "number of aux states", aux_counts(parsed))
    yield from config.conflict_problems(run, "flag", flags)
    yield from config.conflict_problems(run, "width", widths)


@Rule("norm-output", config.FAMILY, "warning", "config")
def norm_output(run: Run) -> Iterator[Problem]:
    """A config that SpecForge may have written does not state norm_output.

    Why: In SpecForge 0.2.0 the key switches the norm before the head. In the engines it chooses the state for
    the next step. They agree only when it is absent.
    Fix: If SpecForge trained the draft with true, remove the key. With false, train again without it.
    """
    spec = as_eagle3(run.draft.from_config)
    is_another_trainers = "speculators_version" in run.draft.parsed.data or spec.layer_kind != "llama"
    if (
        not spec.trainer_format.redefines_norm_output
        or is_another_trainers
        or run.draft.parsed.data.get("norm_output") is None
    ):
        return
    if spec.norm_output:
        effect = "the engines feed the normed state to the next step, which SpecForge 0.2.0 never trains on"
        hint = "If SpecForge 0.2.0 trained this draft, remove the key. Otherwise ignore this rule."
    else:
        effect = "SpecForge 0.2.0 trains without the final norm, which the engines always apply"
        hint = "If SpecForge 0.2.0 trained this draft, train it again without the key. Otherwise remove the key."
    yield Problem(f"With norm_output {show(spec.norm_output)}, {effect}.", hint, ("norm_output",))


@tensors.tensor_name.extend
def numbered_midlayers(run: Run) -> Iterator[Problem]:
    layout = run.complete_layout
    if numbered := [tensor.name for tensor in layout.tensors.values() if is_numbered_midlayer(tensor.name)]:
        several = layout.spec.num_hidden_layers > 1
        effect = "Only TensorRT-LLM loads that" if several else "No engine loads that for one layer"
        message = f"The layers are named midlayer.N. {effect}: SGLang silently drops them, and vLLM fails."
        hint = "Rename midlayer.N to layers.N."
        yield Problem(message, hint, tensors=numbered, severity="warning" if several else None, fixable=True)


@Rule("unused-fc", tensors.FAMILY, "warning", "structure")
def unused_fc(run: Run) -> Iterator[Problem]:
    """A draft that reads no aux states stores no fc.

    Why: The engines then capture no aux states. If fc was trained, the draft gets an input that it never saw.
    Fix: Set use_aux_hidden_state to true if it was trained so. Otherwise remove fc.
    """
    layout = run.draft.layout
    if FC in layout.tensors and not layout.spec.uses_taps:
        message = "use_aux_hidden_state is false, so the stored fc.weight is never used."
        hint = "Set it to true if the draft was trained on aux states. Otherwise remove fc.weight."
        yield Problem(message, hint, layout.spec.path_of("use_aux_hidden_state"), tensors=layout.stored_names([FC]))


@Rule("taps-ambiguous", target.FAMILY, "warning", "config", after=_ID_RULES, explains="taps", before="target-context")
def taps_ambiguous(run: Run) -> Iterator[Problem]:
    """The aux ids have one reading. A config without any is only a note.

    Why: SGLang reads the ids in eagle_config and mostly adds one. vLLM reads the top-level ids as they are. The
    weights do not show which taps were trained.
    Fix: List the trained layers in each engine's numbering. `eagle3-spec fix --taps` does that for a folder.
    """
    spec = run.draft.from_config
    path = spec.path_of("num_aux_hidden_states")
    hint = f"List the trained taps in the top-level {IDS_KEY}, where tap t is the target's state after t layers."
    if spec.taps_doubt:
        yield Problem(spec.taps_doubt, f"{hint} Make the ids in eagle_config agree.", path, fixable="with --taps")
    elif spec.uses_default_taps and not run.errors:
        taps = show(spec.taps) if spec.taps else "2, N // 2 and N − 3"
        message = f"The config has no {spec.trainer_format.ids_path[-1]}, so the engines use the default taps {taps}."
        yield Problem(message, "If the draft was trained on others, list them in the config.", path, severity="note")


RULES = rules_in(globals())
