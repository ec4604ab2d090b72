"""Match a checkpoint's tensors with the table, and trace what does not fit to its cause."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from eagle3_spec.spec.config.fields import MAX_LAYERS
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.tensor_names import is_rotary_cache, is_scale, layer_of
from eagle3_spec.spec.tensors.inference import ImpliedValue, explanations, infer_sizes
from eagle3_spec.spec.tensors.stored import StoredTensor
from eagle3_spec.spec.tensors.table import HEAD, Row, tensor_table

_MAX_CANDIDATES = 32


@dataclass
class Layout:
    spec: DraftSpec
    """The draft as its tensors show it. Later checks use this, so that one cause gives one finding."""
    table: dict[str, Row] = field(default_factory=dict)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    """By their names in the table, and in its order."""
    scales: dict[str, StoredTensor] = field(default_factory=dict)
    unknown: list[StoredTensor] = field(default_factory=list)
    duplicates: list[tuple[StoredTensor, StoredTensor]] = field(default_factory=list)
    """One tensor under two accepted names."""
    misnamed: list[str] = field(default_factory=list)
    implied: list[ImpliedValue] = field(default_factory=list)
    """Values that the tensors agree on, against the config. `spec` has adopted them."""
    weakly_implied: list[ImpliedValue] = field(default_factory=list)
    """Values that only one tensor implies. That tensor may be wrong instead of the config."""
    flags: dict[str, list[str]] = field(default_factory=dict)
    """Flags that the tensors contradict, each with the tensors that are unexpected or missing."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    @property
    def missing(self) -> list[Row]:
        """The required tensors that are absent, however the config is read."""
        specs = (self.spec.with_value(item.field, item.value) for item in self.weakly_implied)
        others = [tensor_table(spec, self.tensors) for spec in specs]
        absent = (name for name in self.table if name not in self.tensors)
        tables = (self.table, *others)
        return [self.table[name] for name in absent if all(name in table and table[name].required for table in tables)]

    def fits(self, name: str) -> bool:
        return name in self.tensors and self.tensors[name].shape == self.table[name].shape

    def stored_names(self, names: Iterable[str]) -> list[str]:
        return [self.tensors[name].name if name in self.tensors else self.proper_name(name) for name in names]

    def proper_name(self, name: str) -> str:
        """The name that the tensor should have, spelt as its neighbours are."""
        if own := [stored for stored, canonical in self.spec.trainer_format.tensor_names.items() if canonical == name]:
            return own[0]
        numbered = any("layers.0." in tensor.name for tensor in self.tensors.values())
        return name if numbered else self.spec.names.portable(name, self.spec.num_hidden_layers)


def match_tensors(
    spec: DraftSpec, stored: Mapping[str, StoredTensor], unreadable: frozenset[str], complete: bool
) -> Layout:
    """If `complete` is false, a file could not be read, so a tensor that is not in `stored` may still exist."""
    layout = Layout(spec)
    _index(layout, stored)
    if complete:
        _infer_layer_count(layout, unreadable)
    for flag in spec.tensor_flags():
        _infer_flag(layout, flag, complete)
    layout.spec, sizes = infer_sizes(layout.spec, layout.shapes, unreadable)
    layout.implied += sizes
    layout.weakly_implied = explanations(layout.spec, layout.shapes)
    layout.table = tensor_table(layout.spec, layout.tensors)
    layout.unknown += [layout.tensors.pop(name) for name in list(layout.tensors) if name not in layout.table]
    if complete:
        _pair_misnamed(layout)
    layout.tensors = {name: layout.tensors[name] for name in layout.table if name in layout.tensors}
    return layout


def _index(layout: Layout, stored: Mapping[str, StoredTensor]) -> None:
    own = layout.spec.trainer_format.tensor_names
    layout.unknown += [tensor for name, tensor in stored.items() if own and name not in own]
    names = [name for name in stored if (name in own if own else not is_rotary_cache(name))]
    named = [(layout.spec.names.split(own.get(name, name)), stored[name]) for name in names]
    # Unprefixed names go first: 'vision.norm.weight' must not take the place of 'norm.weight'.
    for name, tensor in sorted(named, key=lambda pair: len(pair[0].prefix)):
        group = layout.scales if is_scale(name.canonical) else layout.tensors
        first = group.setdefault(name.canonical, tensor)
        if first is tensor:
            continue
        if name.prefix in (layout.spec.names.split(first.name).prefix, "model."):
            layout.duplicates.append((first, tensor))
        else:
            layout.unknown.append(tensor)


def _infer_layer_count(layout: Layout, unreadable: frozenset[str]) -> None:
    spec = layout.spec
    # A layer is there if it has an MLP or attention; a stray norm does not make one.
    projections = [name for name in layout.tensors if name.endswith("_proj.weight")]
    layers = {index: name for name in projections if (index := layer_of(name)) is not None}
    found = len(layers)
    differs = found != spec.num_hidden_layers or "num_hidden_layers" in unreadable
    if 0 < found <= MAX_LAYERS and found == max(layers) + 1 and differs:
        layout.spec = spec.with_value("num_hidden_layers", found)
        layout.implied.append(ImpliedValue("num_hidden_layers", found, tuple(layers.values())))


def _infer_flag(layout: Layout, flag: str, complete: bool) -> None:
    spec = layout.spec
    on, off = (tensor_table(spec.with_value(flag, value), layout.tensors) for value in (True, False))
    own = [name for name, row in on.items() if row.required and not (name in off and off[name].required)]
    present = [name for name in own if name in layout.tensors]
    if getattr(spec, flag):
        if own and not present and complete:
            layout.spec = spec.with_value(flag, False)
            layout.flags[flag] = own
    elif surplus := [name for name in present if name not in off]:
        layout.spec = replace(spec.with_value(flag, True), optional_flags=spec.optional_flags - {flag})
        if flag not in spec.optional_flags:
            layout.flags[flag] = surplus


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
    taken: set[str] = set()
    for similarity, row, tensor in sorted(pairs, key=lambda pair: -pair[0]):
        is_plausible = row.required or row.name == HEAD or similarity > 0.75
        if is_plausible and row.name not in layout.tensors and tensor.name not in taken:
            layout.tensors[row.name] = tensor
            layout.misnamed.append(row.name)
            taken.add(tensor.name)
    layout.unknown = [tensor for tensor in layout.unknown if tensor.name not in taken]


def _name_similarity(canonical: str, stored: str) -> float:
    return SequenceMatcher(None, canonical, stored[-80:].lower()).ratio()
