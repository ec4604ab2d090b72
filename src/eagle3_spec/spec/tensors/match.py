"""Match a checkpoint's tensors with the tensor table, and find the cause of each mismatch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from eagle3_spec.spec.config.fields import MAX_LAYERS
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensor_names import is_rotary_cache, is_scale, layer_of
from eagle3_spec.spec.tensors.inference import ImpliedValue, implied_sizes, infer_sizes
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import HEAD, Row, tensor_table

_MAX_CANDIDATES = 32  # comparing names is slow, and a file can have thousands of unknown tensors


@dataclass
class Layout:
    """The result of matching a checkpoint's tensors with the tensor table."""

    spec: DraftSpec
    """The draft as its tensors describe it. Later checks use this spec, so that one cause gives only one finding."""
    table: dict[str, Row] = field(default_factory=dict)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    """The stored tensors that have a row in the table, by canonical name and in the table's order."""
    scales: dict[str, StoredTensor] = field(default_factory=dict)
    """The stored scales and zero points, by canonical name."""
    unknown: list[StoredTensor] = field(default_factory=list)
    """The stored tensors that have no row in the table."""
    duplicates: list[tuple[StoredTensor, StoredTensor]] = field(default_factory=list)
    """The pairs of stored tensors whose names both mean the same row."""
    misnamed: list[str] = field(default_factory=list)
    """The rows that are missing under their own name, and were matched with an unknown tensor of the same shape."""
    implied: list[ImpliedValue] = field(default_factory=list)
    """The values that the tensors agree on and that differ from the config. `spec` has these values."""
    weakly_implied: list[ImpliedValue] = field(default_factory=list)
    """The values that only one tensor implies. Either that tensor or the config may be wrong."""
    contradicted_flags: dict[str, list[str]] = field(default_factory=dict)
    """The boolean config keys that the tensors contradict, each with the tensors that are unexpected or missing."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    @property
    def missing(self) -> list[Row]:
        """The required tensors that are absent, apart from those that only a wrong size in the config may require."""
        specs = (self.spec.with_value(implied.field, implied.value) for implied in self.weakly_implied)
        tables = [self.table, *(tensor_table(spec, self.tensors) for spec in specs)]
        absent = (name for name in self.table if name not in self.tensors)
        return [self.table[name] for name in absent if all(name in table and table[name].required for table in tables)]

    def fits(self, name: str) -> bool:
        return name in self.tensors and self.tensors[name].shape == self.table[name].shape

    def stored_names(self, names: Iterable[str]) -> list[str]:
        """Translate canonical names into the stored names. A missing tensor gets the name that it should have."""
        return [self.tensors[name].name if name in self.tensors else self.proper_name(name) for name in names]

    def proper_name(self, name: str) -> str:
        """Return the name that a tensor should have, in the naming style of the checkpoint's other tensors."""
        for stored, canonical in self.spec.trainer_format.tensor_names.items():
            if canonical == name:
                return stored
        uses_numbered_layers = any("layers.0." in tensor.name for tensor in self.tensors.values())
        return name if uses_numbered_layers else self.spec.names.portable(name, self.spec.num_hidden_layers)


def match_tensors(
    spec: DraftSpec, stored: Mapping[str, StoredTensor], invalid_keys: frozenset[str], complete: bool
) -> Layout:
    """Match the stored tensors with the table.

    `invalid_keys` has the config keys whose values are missing or invalid. `complete` is false if a file could not be
    read, in which case a tensor that is not in `stored` may still exist.
    """
    layout = Layout(spec)
    _collect_tensors(layout, stored)
    if complete:
        _infer_layer_count(layout, invalid_keys)
    for flag in spec.tensor_flags():
        _infer_flag(layout, flag, complete)
    for option, value, tensor in layout.spec.implied_options(layout.shapes):
        layout.spec = layout.spec.with_value(option, value)
        layout.implied.append(ImpliedValue(option, value, (tensor,)))
    layout.spec, sizes = infer_sizes(layout.spec, layout.shapes, invalid_keys)
    layout.implied += sizes
    layout.weakly_implied = implied_sizes(layout.spec, layout.shapes)
    layout.table = tensor_table(layout.spec, layout.tensors)
    layout.unknown += [layout.tensors.pop(name) for name in list(layout.tensors) if name not in layout.table]
    if complete:
        _pair_misnamed(layout)
    layout.tensors = {name: layout.tensors[name] for name in layout.table if name in layout.tensors}
    return layout


def _collect_tensors(layout: Layout, stored: Mapping[str, StoredTensor]) -> None:
    """Sort the stored tensors into the layout's tensors, scales, duplicates and unknown tensors."""
    format_names = layout.spec.trainer_format.tensor_names
    if format_names:
        layout.unknown += [tensor for name, tensor in stored.items() if name not in format_names]
        names = [name for name in stored if name in format_names]
    else:
        names = [name for name in stored if not is_rotary_cache(name)]
    named = [(layout.spec.names.split(format_names.get(name, name)), stored[name]) for name in names]
    # Names with short prefixes go first, so that 'vision.norm.weight' is not mistaken for 'norm.weight'.
    for name, tensor in sorted(named, key=lambda pair: len(pair[0].prefix)):
        group = layout.scales if is_scale(name.canonical) else layout.tensors
        first = group.setdefault(name.canonical, tensor)
        if first is tensor:
            continue
        # Under an unrelated prefix, the same name belongs to another model and is not a duplicate.
        if name.prefix in (layout.spec.names.split(first.name).prefix, "model."):
            layout.duplicates.append((first, tensor))
        else:
            layout.unknown.append(tensor)


def _infer_layer_count(layout: Layout, invalid_keys: frozenset[str]) -> None:
    """Set the spec's number of layers to the number that is stored."""
    spec = layout.spec
    # Only attention and MLP projections count as evidence of a layer. A stray norm does not.
    projections = [name for name in layout.tensors if name.endswith("_proj.weight")]
    layers = {index: name for name in projections if (index := layer_of(name)) is not None}
    layer_count = len(layers)
    has_no_gaps = set(layers) == set(range(layer_count))
    differs = layer_count != spec.num_hidden_layers or "num_hidden_layers" in invalid_keys
    if 0 < layer_count <= MAX_LAYERS and has_no_gaps and differs:
        layout.spec = spec.with_value("num_hidden_layers", layer_count)
        layout.implied.append(ImpliedValue("num_hidden_layers", layer_count, tuple(layers.values())))


def _infer_flag(layout: Layout, flag: str, complete: bool) -> None:
    """Turn a flag on or off in the spec if the stored tensors contradict the config."""
    spec = layout.spec
    table_if_on = tensor_table(spec.with_value(flag, True), layout.tensors)
    table_if_off = tensor_table(spec.with_value(flag, False), layout.tensors)
    always_required = {name for name, row in table_if_off.items() if row.required}
    added = [name for name, row in table_if_on.items() if row.required and name not in always_required]
    present = [name for name in added if name in layout.tensors]
    if getattr(spec, flag):
        if added and not present and complete:
            layout.spec = spec.with_value(flag, False)
            layout.contradicted_flags[flag] = added
    elif unexpected := [name for name in present if name not in table_if_off]:
        layout.spec = replace(spec.with_value(flag, True), optional_flags=spec.optional_flags - {flag})
        if flag not in spec.optional_flags:
            layout.contradicted_flags[flag] = unexpected


def _pair_misnamed(layout: Layout) -> None:
    """Pair each missing tensor with the unknown tensor of the same shape whose name is most similar."""
    by_shape: dict[tuple[int, ...], list[StoredTensor]] = {}
    for tensor in layout.unknown:
        by_shape.setdefault(tensor.shape, []).append(tensor)
    absent = [row for name, row in layout.table.items() if name not in layout.tensors and row.used]
    pairs = [
        (_name_similarity(row.name, layout.spec.names.split(tensor.name).canonical), row, tensor)
        for row in absent[: 4 * _MAX_CANDIDATES]
        for tensor in by_shape.get(row.shape, [])[:_MAX_CANDIDATES]
    ]
    paired: set[str] = set()
    for similarity, row, tensor in sorted(pairs, key=lambda pair: -pair[0]):
        # For an optional tensor other than lm_head, the shape alone is too little evidence.
        is_plausible = row.required or row.name == HEAD or similarity > 0.75
        if is_plausible and row.name not in layout.tensors and tensor.name not in paired:
            layout.tensors[row.name] = tensor
            layout.misnamed.append(row.name)
            paired.add(tensor.name)
    layout.unknown = [tensor for tensor in layout.unknown if tensor.name not in paired]


def _name_similarity(canonical: str, stored: str) -> float:
    return SequenceMatcher(None, canonical, stored[-80:].lower()).ratio()
