"""Packed weights. The expected values in data/packed were computed by ModelOpt and compressed-tensors."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from eagle3_spec import fix_checkpoint
from eagle3_spec.io.packed import unpack_rows
from eagle3_spec.io.sources.local import LocalSource
from eagle3_spec.io.weights import read_contents
from eagle3_spec.runtime import load_draft
from eagle3_spec.spec.tensors.packed import as_matrices
from testkit.drafts import DOWN, GOLDEN, Draft, found, only, validate
from testkit.engine_cases import CASES

QUANTISERS = {"int4": Draft.integers, "int8": lambda d: d.integers(bits=8, group=None), "nvfp4": Draft.nvfp4}
SCALE = f"{DOWN}_scale"


def with_settings(**settings):
    return lambda d: d.set(quantization_config=d.config["quantization_config"] | settings)


@pytest.mark.parametrize("file", sorted(GOLDEN.parent.glob("packed/*")), ids=lambda file: file.stem)
@pytest.mark.parametrize("rows", [(0, 20), (3, 13)])
def test_values_are_those_that_the_quantiser_unpacks(file, rows):
    source = LocalSource(file.parent)
    values = load_file(file)
    settings = json.loads(safe_open(file, "pt").metadata()["settings"])
    settings["format"] = "pack-quantized" if "fc.weight_packed" in values else "int-quantized"
    stored = {tensor.name: tensor for tensor in read_contents(source, file.name).tensors}
    matrix = as_matrices(stored, settings, lambda tensor: tuple(values[tensor.name].tolist()))["fc.weight"]
    assert matrix.shape == (20, 64)
    torch.testing.assert_close(torch.from_numpy(unpack_rows(source, matrix, *rows)), values["expected"][slice(*rows)])


@pytest.mark.parametrize(("scheme", "tolerance"), [("int4", 0.2), ("int8", 0.02), ("nvfp4", 0.2)])
def test_a_packed_draft_keeps_its_parameter_count_and_nearly_its_logits(draft, tmp_path, target, scheme, tolerance):
    plain = load_draft(Draft(tmp_path / "plain").save())
    report = QUANTISERS[scheme](draft).validate(depth="forward")
    assert (report.ok, found(report), report.parameters.total, report.parameters.stored) == (True, [], 55_872, 55_872)
    inputs = [torch.randn(1, 8, width, generator=torch.Generator().manual_seed(0)) for width in (64, 192)]
    packed_logits, plain_logits = load_draft(draft.folder)(*inputs)[0], plain(*inputs)[0]
    assert 0 < (packed_logits - plain_logits).norm() / plain_logits.norm() < tolerance
    assert validate(draft.folder / "config.json").ok


@pytest.mark.parametrize(
    ("scheme", "change", "rule"),
    [
        ("int4", lambda d: d.drop(SCALE), "packed-scales"),
        ("int4", lambda d: d.change(SCALE, lambda t: t[:32]), "packed-scales"),
        ("int4", lambda d: d.put(f"{DOWN}_shape", torch.tensor([96, 640])), "packed-scales"),
        ("int4", lambda d: d.put(f"{DOWN}_zero_point", torch.zeros(64, 6, dtype=torch.int32)), "packed-scales"),
        ("nvfp4", lambda d: d.drop(f"{SCALE}_2"), "packed-scales"),
        ("nvfp4", lambda d: d.change(SCALE, torch.Tensor.bfloat16), "packed-scales"),
        ("int4", lambda d: d.drop(f"{DOWN}_shape"), "packed-scales"),
        ("int4", with_settings(quant_method="gptq"), "quantisation-config"),
        ("int4", with_settings(format="int-quantized"), "quantisation-config"),
        ("int4", with_settings(ignore=["re:.*self_attn.*"]), "quantisation-config"),
        ("nvfp4", with_settings(ignore=["*q_proj*"]), "quantisation-config"),
        ("nvfp4", with_settings(group_size=32), "quantisation-config"),
        ("int4", lambda d: d.unset("quantization_config"), "quantisation-config"),
        ("int4", lambda d: d.integers("fc.weight", bits=8), "quantisation-config"),
        ("int4", lambda d: d.change(SCALE, lambda t: t[:, :3].contiguous()), "quantisation-config"),
        ("nvfp4", lambda d: d.set(quantization_config={"quant_method": "fp8"}), "quantisation-config"),
        ("int8", lambda d: d.set(intermediate_size=128), "weights-imply"),
        ("int4", lambda d: d.poke(SCALE, (3, 1), torch.nan), "non-finite"),
        ("int4", lambda d: d.poke(SCALE, (3, 1), -1), "scale-values"),
        ("nvfp4", lambda d: d.change(f"{SCALE}_2", lambda t: 1 / t), "scale-values"),
        ("nvfp4", lambda d: d.change(f"{SCALE}_2", torch.zeros_like), "all-zero"),
        ("nvfp4", lambda d: d.poke(DOWN, slice(5, 9), 0), "zero-stretch"),
        ("nvfp4", lambda d: d.poke(SCALE, slice(5, 40), 0), "zero-stretch"),
        ("int8", lambda d: d.poke(SCALE, 5, 0), "zero-stretch"),
        ("int4", lambda d: d.poke(f"{DOWN}_packed", slice(5, 9), 0), "zero-stretch"),
        ("int8", lambda d: d.poke(f"{DOWN}_packed", (..., slice(12, None)), -0x7F7F7F80), "zero-stretch"),
    ],
)
def test_each_problem_gives_one_error(draft, scheme, change, rule):
    assert found(change(QUANTISERS[scheme](draft)).validate(), "error") == [rule]


def test_a_row_that_rounds_to_zero_because_of_an_outlier_is_not_damage(draft):
    assert (
        draft.poke("fc.weight", (5, 0), 30)
        .integers("fc.weight", group=None, targets=["model.fc"], ignore=[])
        .validate()
        .ok
    )


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("int4", ["ok", "ok", "ok"]),
        ("int8_by_row", ["ok", "ok", "fails"]),
        ("int8_fc_too", ["degrades", "ok", "ok"]),
        ("int8_head_alone", ["fails", "ok", "ok"]),
        ("int8_head_not_listed", ["degrades", "fails", "ok"]),
        ("int4_fc_by_its_short_name", ["ok", "fails", "ok"]),
        ("nvfp4", ["ok", "ok", "unknown"]),
        ("nvfp4_fc_too", ["fails", "ok", "unknown"]),
        ("nvfp4_head_too", ["ok", "ok", "unknown"]),
        ("nvfp4_head_not_ignored", ["fails", "fails", "unknown"]),
    ],
)
def test_what_each_engine_leaves_unquantised(tmp_path, target, case, expected):
    report = validate(CASES[case].write(tmp_path / "draft"), target=target, engines=["llama.cpp"])
    assert [engine.verdict for engine in report.engines.values()] == expected


def test_fix_renames_packed_tensors_and_keeps_their_bytes(draft, tmp_path, target):
    before = dict(draft.integers().tensors)
    fix_checkpoint(draft.prefix("module.").save(), tmp_path / "out", target)
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.integers().put(f"{DOWN}_g_idx", torch.zeros(96, dtype=torch.int32)),
        lambda d: d.drop(DOWN).put(DOWN.replace("weight", "qweight"), torch.ones(12, 64, dtype=torch.int32)),
    ],
)
def test_other_packed_formats_are_unsupported(draft, change):
    assert "a packed format other than" in change(draft).validate().incomplete


def test_a_missing_scale_is_reported(draft):
    assert only(draft.integers().drop(SCALE).validate()).message == f"{SCALE} is missing."


def test_a_zero_scale_for_a_row_of_fp8_is_damage_too(draft):
    assert found(draft.fp8(DOWN, (64, 1)).poke(SCALE, 5, 0).validate(), "error") == ["zero-stretch"]


def test_nvfp4_in_larger_groups_is_unsupported(draft):
    report = with_settings(group_size=32)(draft.nvfp4(DOWN).change(SCALE, lambda t: t[:, :3].contiguous())).validate()
    assert (report.failures, "in groups of 32" in report.incomplete) == ([], True)


def test_hf_quant_config_next_to_unquantised_weights_is_an_error(draft):
    (draft.save() / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert only(validate(draft.folder)).hint.startswith("Remove hf_quant_config.json.")
