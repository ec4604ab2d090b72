"""The rules that find untrained or implausible weights: untrained, weight-scale, norm-values and copied-tensor."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from testkit.drafts import DOWN, GATE, OUT, UP, K, Q, V, found, only, two_of_four, validate
from tests.rules.trained_drafts import HEAD, VOCABULARY, WIDTH, noise, skip_reason, structured, table


def orthogonal(shape):
    return torch.nn.init.orthogonal_(torch.empty(shape), gain=20)


@pytest.mark.parametrize("draw", [torch.randn, lambda shape: torch.rand(shape) - 0.5, orthogonal])
@pytest.mark.parametrize("names", [["fc.weight"], [HEAD], [Q, K, V, OUT, GATE, UP, DOWN]])
def test_only_the_random_matrices_are_reported(trained, matching_target, names, draw):
    torch.manual_seed(0)
    for name in names:
        trained.change(name, lambda tensor: (draw(tensor.shape) / 50).bfloat16())
    finding = only(trained.validate(target=matching_target))
    assert (finding.rule, sorted(finding.tensors)) == ("untrained", sorted(names))


@pytest.mark.parametrize(
    ("names", "severity"), [([HEAD], "error"), (["fc.weight"], "warning"), ([OUT], "note"), ([OUT, V], "warning")]
)
def test_severity_depends_on_which_matrix_is_random_in_a_briefly_trained_draft(trained, names, severity):
    for seed, name in enumerate((Q, K, V, OUT, GATE, UP, DOWN)):
        trained.put(name, structured(10 * seed, *trained.tensors[name].shape, update_size=0.1).bfloat16())
    for name in names:
        trained.put(name, *trained.tensors[name].shape)
    finding = only(trained.validate())
    assert (finding.rule, finding.severity, sorted(finding.tensors)) == ("untrained", severity, sorted(names))


def test_training_in_pure_bfloat16_is_detected_without_low_rank_structure(trained):
    for seed, name in enumerate((Q, K, V, OUT, GATE, UP, DOWN, "fc.weight")):
        matrix = (noise(seed, *trained.tensors[name].shape) / 50).bfloat16()
        updates = (noise(50 + seed, 20, *matrix.shape) * 2e-5).bfloat16()
        for step in torch.randint(20, (300,), generator=torch.Generator().manual_seed(0)):
            matrix += updates[step]
        trained.put(name, matrix)
    assert "untrained" in trained.validate().passed
    coarse = (torch.rand(384, 1152, dtype=torch.bfloat16, generator=torch.Generator().manual_seed(0)) - 0.5) / 16
    assert only(trained.put("fc.weight", coarse).validate()).tensors == ["fc.weight"]


def test_untrained_is_skipped_for_small_matrices(draft):
    assert skip_reason(draft.validate(), "untrained") == "9 of 9 matrices are quantised, sparse or too small to check"


def test_the_output_of_synth_is_a_note(trained, cli, tmp_path):
    cli("synth", tmp_path / "synth", "--config", trained.save() / "config.json")
    (finding,) = validate(tmp_path / "synth").findings
    assert (finding.rule, finding.severity, finding.file) == ("untrained", "note", "model.safetensors")
    assert "synthetic" in finding.message


def test_an_ignored_error_in_the_values_does_not_block_these_rules(trained, matching_target):
    assert trained.poke(Q, (0, 0), torch.nan).validate(target=matching_target, ignore=["non-finite"]).ok


@pytest.mark.parametrize(("rows", "rules"), [(256, []), (300, ["zero-stretch"])])
def test_a_reduced_lm_head_may_have_up_to_256_padding_rows(trained, rows, rules):
    trained.set(draft_vocab_size=1536).put("d2t", torch.zeros(1536, dtype=torch.int64))
    trained.put("t2d", torch.arange(VOCABULARY) < 1536).put(HEAD, table(0)[:1536].bfloat16())
    assert found(trained.poke(HEAD, slice(-rows, None), 0).validate(select=["values"])) == rules


def test_lm_head_may_be_a_copy_of_the_embedding_table(draft):
    draft.full_vocab().put("embed_tokens.weight", draft.tensors[HEAD].clone())
    assert found(draft.validate()) == []


@pytest.mark.parametrize("name", ["smollm2-draft", "gpt2-draft"])
@pytest.mark.parametrize(
    ("change", "rules"),
    [
        (lambda tensor: tensor, []),
        (lambda tensor: two_of_four(tensor) if tensor.dim() == 2 else tensor, []),
        (lambda tensor: torch.ones_like(tensor) if tensor.dim() == 1 else tensor, []),
        (lambda tensor: tensor - 1 if tensor.dim() == 1 else tensor, ["norm-values"]),
        (lambda tensor: tensor.half().view(torch.bfloat16), ["weight-scale"]),
        (lambda tensor: tensor.bfloat16().view(torch.float16), ["weight-scale"]),
        (
            lambda tensor: torch.full_like(tensor, 0.02) if tensor.dim() == 2 else tensor,
            ["weight-scale"],
        ),
        (lambda tensor: torch.randn_like(tensor) / 50 if tensor.dim() == 2 else tensor, ["untrained"]),
    ],
)
def test_real_trained_drafts_pass_until_they_are_damaged(reference_data, tmp_path, name, change, rules):
    torch.manual_seed(0)
    shutil.copy(reference_data / "golden" / name / "config.json", tmp_path)
    tensors = load_file(reference_data / "golden" / name / "model.safetensors")
    changed = {key: change(tensor) if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}
    save_file(changed, tmp_path / "model.safetensors")
    assert found(validate(tmp_path, select=["values"])) == rules


def levels(largest, dtype):
    """Return a function that quantises a matrix, and casts it to bfloat16 without applying the scale."""
    return lambda matrix: (matrix.float() * largest / matrix.float().abs().max()).to(dtype).bfloat16()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda matrix: matrix.half().view(torch.bfloat16), "contains float16 bytes"),
        (lambda matrix: matrix.half().view(torch.bfloat16).float(), "contains float16 bytes"),
        (lambda matrix: matrix.view(torch.float16), "contains bfloat16 bytes"),
        (levels(448, torch.float8_e4m3fn), "contains FP8 values up to 448"),
        (levels(240, torch.float8_e4m3fnuz), "contains FP8 values up to 240"),
        (levels(127, torch.int8), "contains integer values"),
        (lambda matrix: torch.full_like(matrix, 0.02), "the same values in every row"),
        (lambda matrix: matrix[:1].expand_as(matrix).contiguous(), "the same values in every row"),
    ],
)
def test_corrupted_values_are_an_error(trained, change, words):
    (finding,) = trained.change(UP, change).validate().failures
    assert (finding.rule, finding.tensors, words in finding.message) == ("weight-scale", [UP], True)


@pytest.mark.parametrize(
    "change",
    [
        lambda matrix: levels(448, torch.float8_e4m3fn)(matrix) / 4096,
        lambda matrix: matrix.sign() / 50,
        lambda matrix: matrix * 400,
        lambda matrix: matrix * torch.logspace(-6, 0, matrix.shape[1]).bfloat16(),
    ],
)
def test_values_that_are_only_unusual_pass(trained, change):
    assert trained.change(UP, change).validate().ok


@pytest.mark.parametrize(
    ("means", "spread", "severities"),
    [
        ((-0.05, -0.25, -0.13, -0.07), 0.08, ["error"]),  # trained with AdamW, and stored minus one
        ((0.021, 0.01, 0.021, 0.015), 0.003, ["error"]),  # trained with Muon's defaults, and stored minus one
        ((0.021, 0.01, 0.021, 1.2), 0.003, ["error"]),
        ((0, 1, 0.1, 1.8), 0.02, []),  # as in the first layer of SmolLM2
        ((0.03, 0.03, 0.05, 1.8), 0.005, []),
        ((0, 0, 0.1, 1.8), 0.02, ["warning"]),
    ],
)
def test_zero_centred_norms_are_distinguished_from_small_norms(trained, means, spread, severities):
    names = [f"midlayer.{name}" for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")]
    for seed, (name, mean) in enumerate(zip([*names, "norm"], means, strict=True)):
        trained.put(f"{name}.weight", (mean + spread * noise(seed, WIDTH)).bfloat16())
    assert [finding.severity for finding in trained.validate().findings] == severities
