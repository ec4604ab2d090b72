"""Deriving how target classes capture states, tested on toy models in the style of SGLang and vLLM."""

import sys
from pathlib import Path

import pytest

from derive.targets import sglang_targets, vllm_targets

SGLANG_MODEL = """
from torch import nn
from sglang.srt.managers.mm_utils import general_mm_embed_routine

class ToyDecoderLayer(nn.Module):
    def forward(self, hidden_states, captured_outputs=None):
        return self.communicator.prepare(hidden_states, captured_outputs)

class ToyModel(nn.Module):
    def __init__(self, config):
        self.layers = nn.ModuleList([ToyDecoderLayer() for _ in range(config.num_hidden_layers)])
        self.layers_to_capture = []

    def forward(self, hidden_states):
        aux_hidden_states = []
        for i, layer in enumerate(self.layers):
            wanted = aux_hidden_states if i in self.layers_to_capture else None
            hidden_states = layer(hidden_states, captured_outputs=wanted)
        if len(aux_hidden_states) == 0:
            return hidden_states
        return hidden_states, aux_hidden_states

class Toy(nn.Module):
    def __init__(self, config):
        self.model = ToyModel(config)
        self.capture_aux_hidden_states = False

    def set_eagle3_layers_to_capture(self, layer_ids=None):
        self.capture_aux_hidden_states = True
        self.model.layers_to_capture = [i + 1 for i in layer_ids] if layer_ids else [2, 12, 21]
        pass  # the end of the hook

    def forward(self, input_ids, batch):
        hidden_states = self.model(input_ids)
        states = None
        if self.capture_aux_hidden_states:
            hidden_states, states = hidden_states
        return self.logits_processor(input_ids, hidden_states, self.lm_head, batch, states)

EntryClass = Toy
"""
READS_MARKS = {"i in self.layers_to_capture": "getattr(layer, '_is_layer_to_capture', False)"}
END_OF_HOOK = "pass  # the end of the hook"
SET_MARKS = "for i in self.model.layers_to_capture: self.model.layers[i]._is_layer_to_capture = True"
MULTIMODAL = {"self.model(input_ids)": "general_mm_embed_routine(input_ids=input_ids, language_model=self.model)"}
RETURNS_NO_STATES = {"return hidden_states, aux_hidden_states": "return hidden_states"}

VLLM_MODEL = """
from torch import nn
from vllm.model_executor.models.interfaces import SupportsEagle3
from vllm.model_executor.models.utils import init_vllm_registered_model

class ToyModel(nn.Module):
    def __init__(self):
        self.layers = nn.ModuleList()

    def forward(self, hidden_states):
        aux_hidden_states = []
        for i, layer in enumerate(self.layers):
            if i in self.aux_hidden_state_layers:
                aux_hidden_states.append(hidden_states)
            hidden_states = layer(hidden_states)
        if aux_hidden_states:
            return hidden_states, aux_hidden_states
        return hidden_states

class Toy(nn.Module, SupportsEagle3):
    def __init__(self, vllm_config):
        self.model = ToyModel()

    def set_aux_hidden_state_layers(self, layers):
        self.model.aux_hidden_state_layers = layers

    def forward(self, input_ids):
        return self.model(input_ids)

class Wrapper(nn.Module, SupportsEagle3):
    def __init__(self, vllm_config):
        self.language_model = init_vllm_registered_model(vllm_config)

    def set_aux_hidden_state_layers(self, layers):
        self.language_model.set_aux_hidden_state_layers(layers)

    def forward(self, input_ids):
        output = self.language_model.model(input_ids)
        return output
"""
VLLM_FILES = {
    "model_executor/models/registry.py": """
_TEXT_GENERATION_MODELS = {"Toy": ("vllm.models.toy", "Toy"), "LlamaForCausalLM": ("transformers", "TransformersLM")}
_MULTIMODAL_MODELS = {"Wrapper": ("vllm.models.toy.model", "Wrapper")}
_TRANSFORMERS_SUPPORTED_MODELS = {}
""",
    "model_executor/models/interfaces.py": """
class SupportsMultiModal: ...

class SupportsEagle3:
    supports_eagle3 = True

    def get_eagle3_default_aux_hidden_state_layers(self):
        return (2, 12, 21)
""",
    # A wrapper's inner Llama is built from another class than the one in the registry.
    "model_executor/models/utils.py": """
def init_vllm_registered_model(vllm_config):
    from vllm.model_executor.model_loader.utils import convert_model_cls, initialize_model
    from vllm.models.toy.model import Toy

    return initialize_model(vllm_config=vllm_config, model_class=convert_model_cls(Toy, vllm_config.model_config))
""",
    # The package imports its class lazily.
    "models/toy/__init__.py": """
import importlib

def __getattr__(name):
    return getattr(importlib.import_module(".model", __name__), name)
""",
}


@pytest.fixture(autouse=True)
def forget_engine_modules():
    """Remove the toy engines' modules, which the sandbox registers in sys.modules, after each test."""
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if name.startswith(("sglang.", "vllm.")):
            del sys.modules[name]


def write(path: Path, source: str, changes: dict[str, str]) -> None:
    """Write a source file, after replacing each key of `changes` with its value."""
    for old, new in changes.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)


@pytest.fixture
def in_sglang(tmp_path):
    def capture(changes: dict[str, str]):
        write(tmp_path / "sglang/srt/models/toy.py", SGLANG_MODEL, changes)
        return sglang_targets(tmp_path)["Toy"]

    return capture


@pytest.fixture
def in_vllm(tmp_path):
    def captures(changes: dict[str, str]):
        for name, source in VLLM_FILES.items():
            write(tmp_path / "vllm" / name, source, {})
        write(tmp_path / "vllm/models/toy/model.py", VLLM_MODEL, changes)
        return vllm_targets(tmp_path)

    return captures


WORKING_IN_SGLANG = {
    "the decoder reads the list": {},
    "the decoder reads marks that the hook sets": READS_MARKS | {END_OF_HOOK: SET_MARKS},
    "a multimodal wrapper": MULTIMODAL,
    "the states are passed by keyword": {"batch, states)": "batch, aux_hidden_states=states)"},
    "a fast path is off while capturing": {
        "        aux_hidden_states = []": "        if self.is_fast and not self.layers_to_capture: return hidden_states"
    },
}
BROKEN_IN_SGLANG = {
    "the decoder reads marks that the hook does not set": READS_MARKS,
    "the layers ignore the argument": {"prepare(hidden_states, captured_outputs)": "prepare(hidden_states)"},
    "the decoder does not return the states": RETURNS_NO_STATES,
    "the decoder of a multimodal wrapper does not return the states": MULTIMODAL | RETURNS_NO_STATES,
    "the hook leaves the wrapper's flag off": {"self.capture_aux_hidden_states = True": "pass"},
    "the wrapper does not pass the states on": {"batch, states)": "batch)"},
    "the wrapper passes the states as another argument": {"batch, states)": "batch, before_norm=states)"},
}
UNDETERMINED_IN_SGLANG = {
    "the output goes through an unknown function": {"self.model(input_ids)": "convert(self.model(input_ids))"},
    "only one branch passes the states on": {"batch, states)": "batch, states if batch.is_decode else None)"},
    "the hook sets the marks only if it is given ids": READS_MARKS
    | {END_OF_HOOK: f"if not layer_ids: return\n        {SET_MARKS}"},
    "the wrapper's call of the decoder is not found": {"self.model(input_ids)": "run(self, input_ids)"},
}


@pytest.mark.parametrize("case", WORKING_IN_SGLANG)
def test_an_sglang_class_whose_states_reach_the_engine_captures(in_sglang, case):
    expected = {"numbering": "add-one", "default_shift": 0, "first_tap": True, "last_tap": False}
    assert in_sglang(WORKING_IN_SGLANG[case]) == expected


@pytest.mark.parametrize("case", BROKEN_IN_SGLANG)
def test_an_sglang_class_whose_states_are_lost_is_refused(in_sglang, case):
    assert in_sglang(BROKEN_IN_SGLANG[case]) == "refused"


@pytest.mark.parametrize("case", UNDETERMINED_IN_SGLANG)
def test_an_sglang_class_that_cannot_be_analysed_is_undetermined(in_sglang, case):
    assert in_sglang(UNDETERMINED_IN_SGLANG[case]) is None


def test_a_class_whose_marked_layers_differ_from_its_ids_is_undetermined(in_sglang):
    marks = "for i in layer_ids or [2, 12, 21]: self.model.layers[i]._is_layer_to_capture = True"
    assert in_sglang(READS_MARKS | {END_OF_HOOK: marks}) is None


def test_a_lazily_imported_vllm_class_and_a_wrapper_with_a_native_inner_model_capture(in_vllm):
    expected = {"numbering": "as-given", "default_shift": 0, "first_tap": True, "last_tap": False, "pipeline": False}
    assert in_vllm({}) == {"Toy": expected, "Wrapper": expected, "LlamaForCausalLM": None}


@pytest.mark.parametrize(
    ("changes", "name", "expected"),
    [
        (RETURNS_NO_STATES, "Toy", "refused"),
        (RETURNS_NO_STATES, "Wrapper", "refused"),
        ({"class Wrapper(nn.Module, SupportsEagle3)": "class Wrapper(nn.Module)"}, "Wrapper", "refused"),
        ({"return output": "return output[0]"}, "Wrapper", "refused"),
        ({"output = self": "output, _ = self"}, "Wrapper", "refused"),
        ({"return output": "return self.norm(output)"}, "Wrapper", None),
    ],
)
def test_a_vllm_class_does_not_capture_unless_it_returns_the_states(in_vllm, changes, name, expected):
    assert in_vllm(changes)[name] == expected
