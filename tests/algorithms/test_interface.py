"""An algorithm is added without a change outside its own package, and shared code names none of EAGLE-3's own keys."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from eagle3_spec import compare_checkpoints, inspect_checkpoint, validate_checkpoint
from eagle3_spec.algorithms import ALGORITHMS
from testkit import ROOT
from testkit.drafts import found
from tests.algorithms.block_algorithm import Block

CONFIG = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "block_size": 16,
    "dflash_config": {"target_layer_ids": [1, 9]},
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 256,
    "rope_theta": 10000.0,
}
LAYER = {
    "input_layernorm": (64,),
    "post_attention_layernorm": (64,),
    "self_attn.q_norm": (16,),
    "self_attn.k_norm": (16,),
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}
SHAPES = {"fc": (64, 128), "hidden_norm": (64,), "norm": (64,)} | {f"layers.0.{name}": LAYER[name] for name in LAYER}
WEIGHTS = 64 * 128 + 4 * 64 + 2 * 16 + 3 * 64 * 64 + 3 * 64 * 96


@pytest.fixture
def block_algorithm():
    ALGORITHMS.append(Block())
    yield
    ALGORITHMS.pop()


def write_block_draft(folder, without=None, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    torch.manual_seed(0)
    tensors = {name: torch.randn(shape) / 8 if len(shape) > 1 else torch.ones(shape) for name, shape in SHAPES.items()}
    save_file({f"{name}.weight": tensors[name] for name in tensors if name != without}, folder / "model.safetensors")
    return folder


def test_a_block_draft_is_refused_while_its_algorithm_is_not_registered(tmp_path):
    assert found(validate_checkpoint(write_block_draft(tmp_path / "draft"))) == ["not-eagle3"]


def test_the_shared_rules_and_the_forward_pass_check_a_second_algorithm(block_algorithm, tmp_path):
    report = validate_checkpoint(write_block_draft(tmp_path / "draft"), depth="forward", device="cpu")
    assert found(report, "error") == []
    assert report.parameters.total == report.forward.weights == WEIGHTS
    assert "block-size" in report.passed
    assert "unused-fc" not in report.passed
    assert {verdict.verdict for verdict in report.engines.values()} == {"unknown"}


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"without": "hidden_norm"}, "tensor-missing"),
        ({"intermediate_size": 128}, "weights-imply"),
        ({"dflash_config": {"target_layer_ids": [1, 5, 9]}}, "tensor-shape"),
        ({"block_size": "many"}, "config-field"),
        ({"block_size": 1}, "block-size"),
    ],
)
def test_a_fault_in_a_second_algorithms_draft_is_found(block_algorithm, tmp_path, changes, rule):
    assert found(validate_checkpoint(write_block_draft(tmp_path / "draft", **changes)), "error") == [rule]


def test_inspect_and_diff_read_a_second_algorithm(block_algorithm, tmp_path):
    first, second = write_block_draft(tmp_path / "a"), write_block_draft(tmp_path / "b", block_size=8)
    assert inspect_checkpoint(first).taps == [2, 10]
    assert [(change.setting, change.b) for change in compare_checkpoints(first, second).config] == [("block_size", 8)]


def test_a_trainers_own_dflash_draft_fits_the_interface(block_algorithm, reference_data):
    report = validate_checkpoint(reference_data / "block-drafts/golden/specforge-dflash", depth="forward", device="cpu")
    assert found(report, "error") == []
    assert report.parameters.stored == report.forward.weights


# DFlash has fc, d2t, t2d, draft_vocab_size and target_hidden_size too, so shared code may name those.
EAGLE3_NAMES = re.compile(
    r"midlayer|hidden_norm|\binput_norm|fc_norm|aux_norm|eagle_config|aux_hidden_state|norm_before_|norm_output"
    r"|step_num|target_model_type|Eagle3(?!SpecError)|algorithms\.eagle3"
)
EXCEPTIONS = {
    "engines/quantised.py",  # the words by which a quantiser's ignore list can name a layer
    "report/probe.py",  # two released keys of the probe's JSON report
    "commands/probe/captured.py",  # the name of a tensor in the files of captured states that SpecForge writes
    "runtime/load.py",  # the documented name of an argument of the loaded model
}


def test_only_the_algorithm_and_each_engines_own_code_name_eagle3_keys_and_tensors():
    package = ROOT / "src" / "eagle3_spec"
    names = (path.relative_to(package).as_posix() for path in package.rglob("*.py"))
    shared = [name for name in names if not re.match(r"algorithms/|facts/|engines/(?!commandline)\w+/", name)]
    naming = {name for name in shared if EAGLE3_NAMES.search((package / name).read_text("utf-8"))}
    assert naming == EXCEPTIONS
