"""An engine is a reader: it says what it would build from the files, or where it would raise."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from eagle3_spec.engines.case import Case
from eagle3_spec.engines.taps import Taps
from eagle3_spec.report import Evidence, VerdictName
from eagle3_spec.spec.draft import DraftSpec
from eagle3_spec.spec.pointers import Place
from eagle3_spec.spec.table import Row
from eagle3_spec.spec.tensors import StoredTensor

Fit = Literal["cut", "padded", "refused", "unchecked"]


@dataclass(frozen=True)
class Issue:
    """One way in which an engine departs from the draft's meaning."""

    kind: VerdictName
    reason: str
    rule: str | None = None
    """A rule that reports the same cause."""
    place: Place | None = None


class Raises(Exception):
    """The engine raises here, so that nothing after it is known."""

    def __init__(self, reason: str, rule: str | None = None, place: Place | None = None) -> None:
        self.issue = Issue("fails", reason, rule, place)


@dataclass(frozen=True)
class Model:
    """The draft that an engine builds from the config."""

    spec: DraftSpec
    amplitude: float
    """The factor on RoPE's cosines and sines."""
    later_norm: str
    """The name under which it reads the norm before attention, in layers after the first."""


@dataclass(frozen=True)
class Engine(ABC):
    """Methods that take `flagged` answer for the default flags, or for those that `launch` prints."""

    name: str
    title: str
    version: str
    evidence: Evidence
    targets: frozenset[str]
    """The target classes that are known to hand over aux states."""
    refused_targets: frozenset[str] = frozenset()
    old: bool = False
    """From the time of transformers 4, before EAGLE-3.1."""

    @property
    def label(self) -> str:
        return f"{self.title} {self.version}"

    @abstractmethod
    def build(self, case: Case, flagged: bool) -> Model:
        """Read the config. Raises where the engine does."""

    @abstractmethod
    def parameters(self, case: Case, model: Model) -> dict[str, Row]:
        """What the model can load. A row is required if it must be loaded to hold a usable value."""

    @abstractmethod
    def slot(self, stored: str, model: Model, parameters: dict[str, Row]) -> str | None:
        """The parameter that a stored tensor is loaded into, or None if it is skipped. Raises likewise."""

    @abstractmethod
    def borrows(self, name: str, case: Case, model: Model, stored: bool) -> str | None:
        """The target's tensor that takes the place of the draft's embedding or head, if one does."""

    @abstractmethod
    def taps(self, case: Case, flagged: bool) -> Taps | None:
        """The taps that it asks the target for. None where that depends on a target that is not given."""

    @abstractmethod
    def reads_ids(self, case: Case) -> bool:
        """Whether the config holds ids where this engine looks for them."""

    def last_tap(self, case: Case, layers: int) -> int:
        return layers

    def misfit(self, name: str, row: Row, tensor: StoredTensor) -> Fit:
        """What loading does with a tensor of another shape than its parameter."""
        axis = sharded_axis(name, row.shape, tensor.shape)
        return "cut" if axis is not None and tensor.shape[axis] > row.shape[axis] else "refused"

    def quirks(self, case: Case, model: Model, flagged: bool) -> Iterable[Issue]:
        """Whatever else goes wrong, once the weights are loaded."""
        return ()


def sharded_axis(name: str, expected: tuple[int, ...], actual: tuple[int, ...]) -> int | None:
    """The axis that tensor parallelism slices, if no other is wrong. Slicing never checks the length."""
    module = name.split(".")[-2:][0]
    axis = {**dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), 0), "o_proj": 1, "down_proj": 1}
    if module not in axis or len(actual) != 2 or len(expected) != 2:
        return None
    return axis[module] if actual[1 - axis[module]] == expected[1 - axis[module]] else None
