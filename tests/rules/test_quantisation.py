"""The rules that compare the quantisation config with the tensors, on drafts quantised by compressed-tensors."""

import json

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from compressed_tensors.quantization.utils import calculate_qparams

from eagle3_spec.runtime import load_draft
from testkit.drafts import DOWN, GATE, OUT, UP, Draft, K, Q, V, found, only, validate
from testkit.engine_cases import write_target

HEAD = "lm_head.weight"
INPUT_SCALE = DOWN.replace("weight", "input_scale")
SUPPORTED = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "INT8", "W4A16", "W4A16_ASYM", "W8A16"]


def wide_draft(folder):
    """Make a draft whose sizes are multiples of the presets' groups and blocks."""
    draft = Draft(folder).set(hidden_size=128, intermediate_size=256, head_dim=64)
    shapes = {"fc.weight": (128, 384), Q: (256, 256), K: (128, 256), V: (128, 256), OUT: (128, 256), HEAD: (64, 128)}
    shapes |= {GATE: (256, 128), UP: (256, 128), DOWN: (128, 256)}
    for name, shape in (shapes | {name: (128,) for name in draft.tensors if "norm" in name}).items():
        draft.put(name, *shape)
    return draft


def calibrate(linear):
    """Set a module's scales and zero points from the range of its weights."""
    scheme = linear.quantization_scheme
    weight = linear.weight.data
    rows, columns = linear.weight_scale.shape if linear.weight_scale.dim() == 2 else (1, 1)
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    global_scale = getattr(linear, "weight_global_scale", None)
    if global_scale is not None:
        global_scale.data.fill_(448 * 6 / weight.abs().max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, global_scale)
    for name, parameter in linear.named_parameters():
        if name in ("weight_scale", "weight_zero_point"):
            parameter.data.copy_((scale if name == "weight_scale" else zero).view(parameter.shape))
        elif name in ("input_scale", "input_global_scale"):
            parameter.data.fill_(0.05)


def quantised(folder, preset, **activations):
    """Return a draft whose layer is quantised with one of compressed-tensors' presets."""
    draft = wide_draft(folder)
    model = torch.nn.Module()
    for name in draft.layer_matrices():
        parent = model
        for part in name.split(".")[:-2]:
            parent = parent._modules.setdefault(part, torch.nn.Module())
        linear = torch.nn.Linear(*draft.tensors[name].shape[::-1], bias=False, dtype=torch.bfloat16)
        linear.weight.data = draft.tensors.pop(name)
        parent.add_module(name.split(".")[-2], linear)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    if activations:
        scheme.input_activations = scheme.input_activations.model_copy(update=activations)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(str(draft.save()))
    settings = json.loads((draft.folder / "config.json").read_text())["quantization_config"]
    draft.tensors |= {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    return draft.set(quantization_config=settings | {"ignore": ["re:.*fc$", "lm_head"]})


def group(draft):
    return draft.config["quantization_config"]["config_groups"]["group_0"]


@pytest.fixture(scope="module")
def wide_target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("wide"), hidden_size=128, head_dim=64)


@pytest.mark.parametrize("preset", SUPPORTED)
def test_a_supported_preset_passes_and_nearly_matches_the_unquantised_logits(tmp_path, wide_target, preset):
    draft = quantised(tmp_path / "draft", preset)
    report = draft.validate(target=wide_target, depth="forward")
    assert (found(report), report.passed_for) == ([], ["sglang", "vllm"])
    assert validate(draft.folder / "config.json").ok
    inputs = [torch.randn(1, 8, width, generator=torch.Generator().manual_seed(0)) for width in (128, 384)]
    logits, plain = (load_draft(folder)(*inputs)[0] for folder in (draft.folder, wide_draft(tmp_path / "plain").save()))
    assert 0 < (logits - plain).norm() / plain.norm() < (0.25 if preset.startswith("W4") else 0.06)


@pytest.mark.parametrize("preset", sorted({*PRESET_SCHEMES} - {*SUPPORTED, "UNQUANTIZED"}))
def test_any_other_preset_is_unsupported_and_neither_an_error_nor_ok(tmp_path, wide_target, preset):
    draft = quantised(tmp_path / "draft", preset)
    for report in (draft.validate(target=wide_target), validate(draft.folder / "config.json", target=wide_target)):
        assert (found(report, "error"), "not supported" in report.incomplete) == ([], True)
        assert {verdict.verdict for verdict in report.engines.values()} == {"unknown"}


STATIC = {"dynamic": False, "strategy": "tensor"}


@pytest.mark.parametrize(
    ("preset", "activations", "change", "words"),
    [
        ("W4A16_ASYM", {}, lambda d: group(d)["weights"].update(symmetric=True), "has a stored weight_zero_point"),
        ("W4A16_ASYM", {}, lambda d: d.drop(f"{DOWN}_zero_point"), "has no weight_zero_point"),
        ("FP8", {}, lambda d: d.drop(INPUT_SCALE), "has no input_scale"),
        ("W8A8", STATIC, lambda d: d.drop(INPUT_SCALE), "has no input_scale"),
        ("W8A8", STATIC, lambda d: group(d)["input_activations"].update(symmetric=False), "has no input_zero_point"),
        ("FP8", {}, lambda d: group(d)["input_activations"].update(dynamic=True), "has a stored input_scale"),
        ("FP8", {}, lambda d: group(d)["weights"].update(strategy="channel"), "has the strategy channel"),
        ("FP8_DYNAMIC", {}, lambda d: group(d)["weights"].update(strategy="tensor"), "has the strategy tensor"),
        ("W4A16", {}, lambda d: group(d)["weights"].update(group_size=64), "the group_size 64"),
        ("W4A16", {}, lambda d: group(d)["weights"].update(num_bits=8), "describes INT8 weights"),
        ("FP8_BLOCK", {}, lambda d: d.replace("weight_scale", "weight_scale_inv"), "load only weight_scale"),
        ("FP8", {}, lambda d: d.set(quantization_config={"quant_method": "gptq"}), 'another format of "gptq"'),
        ("W8A8", {}, lambda d: d.config["quantization_config"].update(ignore=["re:.*mlp.*"]), "lists it under ignore"),
    ],
)
def test_a_config_and_tensors_that_disagree_are_an_error(tmp_path, wide_target, preset, activations, change, words):
    draft = quantised(tmp_path / "draft", preset, **activations)
    assert draft.validate().ok
    change(draft)
    report = draft.validate(target=wide_target)
    assert (only(report).rule, only(report).severity) == ("quantisation-config", "error")
    assert words in only(report).message
    assert "ok" not in {verdict.verdict for verdict in report.engines.values()}


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.config["quantization_config"].update(quant_method="nonsense"),
        lambda d: d.config["quantization_config"].update(quant_method="quark"),
        lambda d: d.config["quantization_config"].update(quant_method=["fp8"]),
        lambda d: d.config["quantization_config"].update(transform_config={"config_groups": {"u": {}}}),
        lambda d: group(d)["weights"].update(strategy="nonsense"),
        lambda d: group(d).update(input_activations="yes"),
        lambda d: d.set(quantization_config={"quant_method": "modelopt", "quant_algo": "FP9"}),
        lambda d: d.set(quantization_config={"quant_method": "fp8", "activation_scheme": "sometimes"}),
    ],
)
def test_an_unknown_scheme_is_unsupported(tmp_path, wide_target, change):
    change(draft := quantised(tmp_path / "draft", "FP8"))
    report = draft.validate(target=wide_target)
    assert (report.failures, report.ok, {verdict.verdict for verdict in report.engines.values()}) == (
        [],
        False,
        {"unknown"},
    )


@pytest.mark.parametrize("preset", ["FP8", "W4A16", "NVFP4"])
def test_a_quantised_targets_config_on_plain_weights_is_an_error(draft, tmp_path, preset):
    settings = quantised(tmp_path / "other", preset).config["quantization_config"]
    assert "no weight is quantised" in only(draft.set(quantization_config=settings).validate()).message


def modelopt_fp8(draft):
    for name in draft.fp8_layer().layer_matrices():
        draft.put(name.replace("weight", "input_scale"), torch.tensor(1.0))
    return draft.set(quantization_config={"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["fc", "lm_head"]})


@pytest.mark.parametrize("form", [modelopt_fp8, Draft.nvfp4])
def test_modelopt_needs_its_input_scales(draft, form):
    assert form(draft).validate().ok
    assert "has no input_scale" in only(draft.drop(INPUT_SCALE).validate()).message


def test_modelopts_weight_only_nvfp4_needs_no_input_scale(draft):
    draft.nvfp4().drop(INPUT_SCALE).config["quantization_config"]["quant_algo"] = "W4A16_NVFP4"
    assert draft.validate().ok


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.integers(HEAD).change(f"{HEAD}_packed", lambda packed: packed[:, :4].contiguous()),
        lambda d: d.integers(HEAD).change(f"{HEAD}_packed", lambda packed: packed[:, :7].contiguous()),
        lambda d: d.integers(HEAD).change(f"{HEAD}_packed", lambda packed: packed.repeat(1, 3)),
        lambda d: d.put(HEAD, 64, 32).integers(HEAD),
        lambda d: d.put(HEAD, 64, 32).nvfp4(HEAD),
        lambda d: d.full_vocab().put(HEAD, 256, 32).integers(HEAD),
    ],
)
def test_a_packed_head_of_the_wrong_width_is_an_error(draft, change):
    assert change(draft).validate().failures


def test_the_fp8_method_needs_its_activation_scheme_in_the_engines(draft, target):
    del draft.fp8_layer().config["quantization_config"]["activation_scheme"]
    assert {verdict.verdict for verdict in draft.validate(target=target).engines.values()} == {"fails"}


def test_a_plain_matrix_in_a_layer_that_the_config_covers_is_an_error(draft):
    assert found(draft.fp8(ignored_layers=["lm_head"]).validate(), "error") == ["quantisation-config"]
