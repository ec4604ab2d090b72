"""The changes that `fix` makes only on request: --set, --reorder-fc and --drop-embedding.

They change what the draft computes, and the files cannot show whether that is right. `probe` often recommends them.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from eagle3_spec.algorithms import ALGORITHMS
from eagle3_spec.checkpoint.draft import Checkpoint
from eagle3_spec.commands.arguments import check_positive
from eagle3_spec.commands.fix.rewrite import OutputTensor, Refusal, Rewrite, describe_change
from eagle3_spec.errors import UsageError
from eagle3_spec.io.locate import Location
from eagle3_spec.io.sources.virtual import WithFile
from eagle3_spec.spec.draft import Taps, ascending
from eagle3_spec.spec.paths import ABSENT, ConfigPath, lookup, replaced
from eagle3_spec.spec.tensors.stored import FLOATS
from eagle3_spec.spec.tensors.table import EMBEDDING, FC, HEAD
from eagle3_spec.wording import clip, listing, show, suggestion

_SETTINGS = {name: setting for algorithm in ALGORITHMS for name, setting in algorithm.settings.items()}
SETTABLE = sorted(name for name, setting in _SETTINGS.items() if setting.settable_by_fix)
SettingValues = Mapping[str, float | bool]


@dataclass(frozen=True)
class Overrides:
    """The values of --taps, --reorder-fc and --drop-embedding. `with_settings` applies --set before planning starts."""

    taps: Taps | None = None
    """The taps that the draft was trained on, in the order in which fc reads them."""
    reorder_fc: bool = False
    drop_embedding: bool = False


def check_settings(settings: SettingValues) -> None:
    if not isinstance(settings, Mapping):
        raise UsageError(f"settings must be a mapping, such as {{'rope_theta': 10000}}, not {clip(repr(settings))}.")
    for key, value in settings.items():
        if key not in SETTABLE:
            did_you_mean = suggestion(str(key), SETTABLE)
            raise UsageError(f"fix cannot set {clip(repr(key))}.{did_you_mean} It sets only {listing(SETTABLE, 10)}.")
        value_type = _SETTINGS[key].value_type
        if _SETTINGS[key].is_token_id:
            if type(value) is not int or value < 0:
                raise UsageError(f"{key} must be a token id, which is an integer from 0, not {clip(repr(value))}.")
        elif value_type is int:
            check_positive(key, value)
        elif value_type is bool and type(value) is not bool:
            raise UsageError(f"{key} must be true or false, not {clip(repr(value))}.")
        elif value_type is float and not (type(value) in (int, float) and 1 < value <= 1e15):
            raise UsageError(f"{key} must be a number above 1, such as 10000, not {clip(repr(value))}.")


def with_settings(location: Location, settings: SettingValues) -> tuple[Location, list[str]]:
    """Return an in-memory view of the draft whose config has these values, and a line for each change.

    The config of a training state also gets the values that SpecForge really trained with.
    """
    draft = Checkpoint(location, with_weights=False, target=None)
    if not (settings or location.is_training_state) or location.config_container or not draft.has_config:
        return location, []
    config = draft.parsed.data
    assert draft.document is not None
    changes = [
        describe_change(trained.path, lookup(draft.document.data, trained.path), trained.value, trained.reason)
        for trained in draft.trained_values
    ]
    for key, requested in settings.items():
        if key not in draft.algorithm.settings:
            raise UsageError(
                f"{location.label} is {draft.algorithm.a_draft}, which has no setting {key}. Remove it from --set."
            )
        value = _SETTINGS[key].value_type(requested)  # for example, rope_theta 10000 becomes a float
        for path in _paths_of_setting(draft, key):
            if (old := lookup(config, path)) != value:
                config = replaced(config, path, value)
                changes.append(describe_change(path, old, value, "as requested"))
    if not changes:
        return location, []
    source = WithFile(location.source, location.config_name, (json.dumps(config, indent=2) + "\n").encode())
    return replace(location, source=source, original_config=draft.stored_config), changes


def _paths_of_setting(draft: Checkpoint, key: str) -> list[ConfigPath]:
    """Return the setting's usual path, and any other that the config uses, because engines read different keys."""
    parsed = draft.parsed
    possible = (parsed.path_of(*key_path) for key_path in _SETTINGS[key].keys)
    present = [path for path in possible if lookup(parsed.data, path) is not ABSENT]
    return list(dict.fromkeys([*present, draft.from_config.path_of(key)]))


def taps_in_fc_order(draft: Checkpoint, overrides: Overrides) -> Taps:
    """Return the taps in the order in which fc reads them now, for --reorder-fc. Refuse if they are already sorted."""
    taps = overrides.taps or draft.from_weights.taps
    if not taps or taps == ascending(taps):
        raise Refusal("--reorder-fc needs --taps in the order in which fc reads them now, such as 58,30,2.")
    return taps


def reorder_fc(rewrite: Rewrite, taps: Taps) -> None:
    """Reorder the column blocks of fc from the order of `taps` to ascending order. The norms before fc move too."""
    layout = rewrite.draft.layout
    if layout.tensors[FC].dtype not in FLOATS:
        raise Refusal(f"{FC} is quantised. Run --reorder-fc on the unquantised draft, and quantise the result.")
    block_order = tuple(map(taps.index, ascending(taps)))
    # Some drafts have a separate norm tensor for each tap.
    norm_of_tap = {layout.table[name].tap_index: tensor for name, tensor in layout.tensors.items()}
    for name, tensor in layout.tensors.items():
        row = layout.table[name]
        if row.has_tap_blocks:
            rewrite.tensors[tensor.name] = OutputTensor(tensor, block_order=block_order)
        elif row.tap_index is not None:
            rewrite.tensors[tensor.name] = OutputTensor(norm_of_tap[block_order[row.tap_index]])
    rewrite.changes.append(f"{FC}: columns reordered, taps {show(taps)} → {show(ascending(taps))} (as requested)")


def drop_embedding(rewrite: Rewrite) -> None:
    """Remove the draft's embedding table, or refuse if the draft cannot use the target's."""
    layout = rewrite.draft.layout
    embedding = layout.tensors.get(EMBEDDING)
    if embedding is None:
        raise Refusal(f"The draft stores no {EMBEDDING}. Leave out --drop-embedding.")
    if layout.spec.tie_word_embeddings and HEAD not in layout.tensors:
        raise Refusal(f"{EMBEDDING} cannot be removed, because this draft also uses it as its lm_head.")
    if layout.table[EMBEDDING].required:
        raise Refusal(f"The draft's hidden size differs from the target's, so the draft needs its own {EMBEDDING}.")
    if embedding.block:
        raise Refusal(f"{EMBEDDING} is quantised. Remove it from the unquantised draft, and quantise the result.")
    del rewrite.tensors[embedding.name]
    rewrite.changes.append(f"{embedding.name} removed (as requested; the engines will use the target's table)")
