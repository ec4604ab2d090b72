"""A lazy view of one draft: its source, its config and its tensors, each read at most once."""

from functools import cached_property

from eagle3_spec.io.faults import FileFault
from eagle3_spec.io.jsondoc import JsonDocument, read_json
from eagle3_spec.io.locate import Location
from eagle3_spec.io.weights import Weights, read_weights, unsafe_pickles
from eagle3_spec.report import Parameters
from eagle3_spec.spec import identity
from eagle3_spec.spec.dialects import draft_spec
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.inference import SIZE_FIELDS
from eagle3_spec.spec.layout import Layout, match_tensors
from eagle3_spec.spec.parameters import count_parameters
from eagle3_spec.spec.parse import ParsedConfig, parse_config
from eagle3_spec.spec.tensors import StoredTensor
from eagle3_spec.wording import listing


class Checkpoint:
    """Each part is None where the files do not give it; `faults` and `look_alike` then say why."""

    def __init__(self, location: Location, with_weights: bool) -> None:
        self.location = location
        self.source = location.source
        self.with_weights = with_weights and not location.lone_config

    def read_headers(self) -> None:
        """Read what every rule needs, so that a network failure is raised once and up front."""
        _ = self.faults

    @cached_property
    def _config(self) -> JsonDocument | FileFault:
        name = self.location.config_name
        if not self.location.lone_config and name not in self.source.names:
            others = [other for other in self.source.names if "config" in other.lower()]
            if folder := self.location.folder:  # a training run's folder, or a repository in the Hub's cache
                others += [
                    str(path.relative_to(folder))
                    for level in ("*", "snapshots/*")
                    for path in sorted(folder.glob(f"{level}/{name}"))
                ]
            found = f" The folder has {listing(others)}." if others else ""
            hint = f"Give the folder that holds {name} and the weights, or add the draft's {name} to this one."
            return FileFault("config-missing", name, f"There is no {name}.{found}", hint)
        try:
            return read_json(self.source, name)
        except FileFault as fault:
            return fault

    @property
    def document(self) -> JsonDocument | None:
        return self._config if isinstance(self._config, JsonDocument) else None

    @cached_property
    def weights(self) -> Weights | None:
        return read_weights(self.source, self.location.chosen) if self.with_weights else None

    @cached_property
    def faults(self) -> list[FileFault]:
        faults = list(self._config.faults) if isinstance(self._config, JsonDocument) else [self._config]
        if self.weights and not self.look_alike:
            faults += self.weights.faults
        if not self.location.lone_config:
            done = self.weights.files if self.weights and not self.look_alike else []
            faults += unsafe_pickles(self.source, self.location.chosen, done)
        return faults

    @property
    def _stored(self) -> dict[str, StoredTensor]:
        return self.weights.tensors if self.weights else {}

    @cached_property
    def look_alike(self) -> str | None:
        return identity.look_alike(self.document.data, self._stored) if self.document else None

    @cached_property
    def uncovered(self) -> str | None:
        """Why the tensors of this draft cannot be checked, though nothing may be wrong with them."""
        if self.document is None or self.look_alike:
            return None
        if variant := identity.uncovered(self.document.data, self._stored):
            return f"This is an EAGLE-3 variant with {variant}, whose tensors eagle3-spec does not cover."
        return self.weights.unsupported if self.weights else None

    @cached_property
    def parsed(self) -> ParsedConfig | None:
        if self.document is None or self.look_alike:
            return None
        data = self.document.data
        # A parallel drafter's config is an EAGLE-3 config in all but this label.
        relabelled = data.get("speculators_model_type") == "peagle"
        return parse_config(data | {"speculators_model_type": "eagle3"} if relabelled else data)

    @cached_property
    def declared(self) -> DraftSpec | None:
        """The draft that the config describes, to its producer."""
        if self.parsed is None:
            return None
        spec = draft_spec(self.parsed)
        # The original EAGLE code builds one layer, whatever the config says.
        if spec.dialect == "eagle" and not any("layers.1." in name for name in self._stored):
            return spec.stating("num_hidden_layers", 1)
        return spec

    @cached_property
    def layout(self) -> Layout | None:
        if self.parsed is None or self.declared is None or self.weights is None or self.uncovered:
            return None
        if not self.weights.tensors and not self.weights.complete:
            return None
        return match_tensors(self.declared, self.weights.tensors, self.parsed.unreadable, self.weights.complete)

    @property
    def spec(self) -> DraftSpec | None:
        """The draft as its tensors show it, or without them as its config does."""
        return self.layout.spec if self.layout else self.declared

    @cached_property
    def parameters(self) -> Parameters | None:
        if self.parsed is None or self.declared is None or self.uncovered:
            return None
        if self.parsed.unreadable & {*SIZE_FIELDS, "num_hidden_layers"}:
            return None
        layout = self.layout if self.weights and self.weights.complete else None
        spec = self.declared
        for flag in spec.undecided if layout else ():
            spec = spec.stating(flag, getattr(self.spec, flag))
        return count_parameters(spec, layout)

    def is_whole(self, tensor: StoredTensor) -> bool:
        """False for a tensor that a truncated file has lost part of, or whose bytes may have shifted."""
        damaged = any(f.kind == "file-corrupt" and f.severity == "error" and f.file == tensor.file for f in self.faults)
        return not damaged and tensor.offset + tensor.span <= self.source.size(tensor.file)
