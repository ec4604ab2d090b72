"""Weights that are valid but dead: untrained, implausible, or made for another map or target."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from testkit.drafts import DOWN, GATE, OUT, UP, Draft, K, Q, V, found, only, two_of_four, validate
from testkit.engine_cases import write_target

HEAD, WIDTH, VOCABULARY, KEPT = "lm_head.weight", 384, 2048, torch.arange(512) * 3 + 5


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def structured(seed, rows, columns, update_size=1 / 3):
    """Noise with a low-rank update on top, as training leaves it."""
    update = noise(seed, rows, 8) @ noise(seed + 1, 8, columns) * update_size
    return (noise(seed + 2, rows, columns) + update) / 50


def table(seed):
    return structured(seed, VOCABULARY, WIDTH) + noise(seed + 3, VOCABULARY // 16, WIDTH).repeat_interleave(16, 0) / 50


def target_with(folder, tensors, **config):
    folder = write_target(folder, hidden_size=WIDTH, head_dim=96, vocab_size=VOCABULARY, **config)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def trained(draft):
    draft.set(hidden_size=WIDTH, intermediate_size=512, head_dim=96, num_key_value_heads=4)
    draft.set(vocab_size=VOCABULARY, draft_vocab_size=len(KEPT))
    shapes = {Q: (384, 768), K: (384, 768), V: (384, 768), OUT: (384, 384), GATE: (512, 384), UP: (512, 384)}
    for seed, (name, shape) in enumerate((shapes | {DOWN: (384, 512), "fc.weight": (384, 1152)}).items()):
        draft.put(name, structured(10 * seed + 100, *shape).bfloat16())
    for name in [name for name in draft.tensors if "norm" in name]:
        draft.put(name, torch.ones(WIDTH).bfloat16())
    draft.change(
        "fc.weight", lambda fc: fc + torch.cat([torch.eye(WIDTH) * size for size in (0.02, 0.05, 0.1)], 1).to(fc)
    )
    draft.put("d2t", KEPT - torch.arange(len(KEPT))).put("t2d", torch.isin(torch.arange(VOCABULARY), KEPT))
    return draft.put(HEAD, table(0)[KEPT].bfloat16())


@pytest.fixture
def own_target(tmp_path):
    return target_with(tmp_path / "own", {HEAD: table(0)})


def rotated(head):
    """A head that was trained from scratch keeps the relations between tokens, in a basis of its own."""
    return (head.float() @ torch.linalg.qr(noise(7, WIDTH, WIDTH)).Q + noise(8, *head.shape) / 100).bfloat16()


def rotated_fc(fc):
    return (torch.linalg.qr(noise(7, WIDTH, WIDTH)).Q.T @ fc.float()).bfloat16().contiguous()


def stale(draft):
    tokens = torch.cat([KEPT[2:], torch.tensor([2000, 2001])])
    return draft.put("d2t", tokens - torch.arange(len(KEPT))).put("t2d", torch.isin(torch.arange(VOCABULARY), tokens))


def orthogonal(shape):
    return torch.nn.init.orthogonal_(torch.empty(shape), gain=20)


def skip_reason(report, rule):
    return next(skip.reason for skip in report.skipped if skip.rule == rule)


@pytest.mark.parametrize(
    "change", [lambda d: d, lambda d: d.change(HEAD, rotated).change("fc.weight", rotated_fc), Draft.as_bin]
)
def test_a_copied_head_and_one_from_scratch_belong_to_their_map(trained, own_target, change):
    report = change(trained).validate(target=own_target)
    assert found(report) == []
    assert {"untrained", "head-mismatch"} <= set(report.passed)
    assert report.head_evidence > 6
    assert f"{report.head_evidence:g} standard errors" in str(report)


@pytest.mark.parametrize("scratch", [False, True])
@pytest.mark.parametrize("change", [stale, lambda d: d.change(HEAD, lambda head: head.flip(0))])
def test_a_stale_map_and_shuffled_rows_are_found(trained, own_target, change, scratch):
    report = change(trained.change(HEAD, rotated) if scratch else trained).validate(target=own_target)
    assert (only(report).rule, only(report).tensors) == ("head-mismatch", [HEAD])


def test_a_stale_map_is_found_although_its_first_tenth_is_right(trained, own_target):
    tokens = torch.cat([KEPT[:51], KEPT[53:], torch.tensor([2000, 2001])])
    trained.put("d2t", tokens - torch.arange(len(KEPT))).put("t2d", torch.isin(torch.arange(VOCABULARY), tokens))
    assert found(trained.validate(target=own_target)) == ["head-mismatch"]


def test_another_target_of_the_same_shape_is_found(trained, tmp_path):
    assert found(trained.validate(target=target_with(tmp_path / "other", {HEAD: table(50)}))) == ["head-mismatch"]


@pytest.mark.parametrize("value", [torch.nan, 0])
def test_a_damaged_target_is_not_held_against_the_draft(trained, tmp_path, value):
    report = trained.validate(target=target_with(tmp_path / "broken", {HEAD: table(0).fill_(value)}))
    assert found(report) == []
    assert "the target's head holds" in skip_reason(report, "head-mismatch")


@pytest.mark.parametrize("order", [[2, 1, 0], [1, 2, 0]])
def test_another_order_of_the_blocks_of_fc_is_found(trained, own_target, order):
    trained.change("fc.weight", lambda fc: torch.cat([fc.chunk(3, 1)[index] for index in order], 1))
    report = trained.validate(target=own_target)
    assert (only(report).rule, only(report).tensors) == ("head-mismatch", ["fc.weight"])


def test_a_target_without_a_head_is_tied_unless_it_says_otherwise(trained, tmp_path):
    tensors = {"model.embed_tokens.weight": table(0)}
    untied = target_with(tmp_path / "untied", tensors, tie_word_embeddings=False)
    assert "not at hand" in skip_reason(trained.validate(target=untied), "head-mismatch")
    config = untied / "config.json"
    config.write_text(config.read_text().replace('"tie_word_embeddings"', '"unknown"'))
    assert trained.validate(target=untied).head_evidence > 6


def test_a_quantised_head_in_the_target_is_a_recorded_skip(trained, tmp_path):
    report = stale(trained).validate(target=target_with(tmp_path / "fp8", {HEAD: table(0).to(torch.float8_e4m3fn)}))
    assert (found(report), report.head_evidence) == ([], None)
    assert "quantised" in skip_reason(report, "head-mismatch")


@pytest.mark.parametrize("draw", [torch.randn, lambda shape: torch.rand(shape) - 0.5, orthogonal])
@pytest.mark.parametrize("names", [["fc.weight"], [HEAD], [Q, K, V, OUT, GATE, UP, DOWN]])
def test_only_the_fresh_matrices_are_named(trained, own_target, names, draw):
    torch.manual_seed(0)
    for name in names:
        trained.change(name, lambda tensor: (draw(tensor.shape) / 50).bfloat16())
    finding = only(trained.validate(target=own_target))
    assert (finding.rule, sorted(finding.tensors)) == ("untrained", sorted(names))


@pytest.mark.parametrize(
    ("names", "severity"), [([HEAD], "error"), (["fc.weight"], "warning"), ([OUT], "note"), ([OUT, V], "warning")]
)
def test_the_severity_of_a_fresh_matrix_follows_its_harm_although_the_others_have_barely_moved(
    trained, names, severity
):
    for seed, name in enumerate((Q, K, V, OUT, GATE, UP, DOWN)):
        trained.put(name, structured(10 * seed, *trained.tensors[name].shape, update_size=0.1).bfloat16())
    for name in names:
        trained.put(name, *trained.tensors[name].shape)
    finding = only(trained.validate())
    assert (finding.rule, finding.severity, sorted(finding.tensors)) == ("untrained", severity, sorted(names))


def test_training_in_pure_bfloat16_is_seen_although_it_leaves_no_structure(trained):
    for seed, name in enumerate((Q, K, V, OUT, GATE, UP, DOWN, "fc.weight")):
        matrix = (noise(seed, *trained.tensors[name].shape) / 50).bfloat16()
        updates = (noise(50 + seed, 20, *matrix.shape) * 2e-5).bfloat16()
        for step in torch.randint(20, (300,), generator=torch.Generator().manual_seed(0)):
            matrix += updates[step]
        trained.put(name, matrix)
    assert "untrained" in trained.validate().passed
    coarse = (torch.rand(384, 1152, dtype=torch.bfloat16, generator=torch.Generator().manual_seed(0)) - 0.5) / 16
    assert only(trained.put("fc.weight", coarse).validate()).tensors == ["fc.weight"]


def test_an_order_that_the_weights_do_not_show_is_a_recorded_skip(trained, own_target):
    report = trained.change(HEAD, rotated).validate(target=own_target)
    assert (found(report), report.head_evidence > 6) == ([], True)
    assert "order of fc's blocks cannot be told" in skip_reason(report, "head-mismatch")


def test_a_barely_trained_head_is_no_evidence_against_the_map(trained, own_target):
    report = trained.put(HEAD, structured(900, len(KEPT), WIDTH, update_size=0.1).bfloat16()).validate(
        target=own_target
    )
    assert found(report) == []
    assert "evidence is weak" in skip_reason(report, "head-mismatch")


def test_a_matrix_that_is_too_small_is_a_recorded_skip(draft):
    assert skip_reason(draft.validate(), "untrained") == "9 of 9 matrices are quantised, sparse or too small to judge"


def test_the_output_of_synth_is_a_note(trained, cli, tmp_path):
    cli("synth", tmp_path / "synth", "--config", trained.save() / "config.json")
    (finding,) = validate(tmp_path / "synth").findings
    assert (finding.rule, finding.severity, finding.file) == ("untrained", "note", "model.safetensors")
    assert "synthetic" in finding.message


def test_an_ignored_error_in_the_values_does_not_block_these_rules(trained, own_target):
    assert trained.poke(Q, (0, 0), torch.nan).validate(target=own_target, ignore=["non-finite"]).ok


@pytest.mark.parametrize(("rows", "rules"), [(256, []), (300, ["zero-stretch"])])
def test_a_reduced_head_has_little_padding(trained, rows, rules):
    trained.set(draft_vocab_size=1536).put("d2t", torch.zeros(1536, dtype=torch.int64))
    trained.put("t2d", torch.arange(VOCABULARY) < 1536).put(HEAD, table(0)[:1536].bfloat16())
    assert found(trained.poke(HEAD, slice(-rows, None), 0).validate(select=["values"])) == rules


def test_a_tied_head_is_no_copy(draft):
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
def test_really_trained_drafts(reference_data, tmp_path, name, change, rules):
    torch.manual_seed(0)
    shutil.copy(reference_data / "golden" / name / "config.json", tmp_path)
    tensors = load_file(reference_data / "golden" / name / "model.safetensors")
    changed = {key: change(tensor) if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}
    save_file(changed, tmp_path / "model.safetensors")
    assert found(validate(tmp_path, select=["values"])) == rules


def remapped(draft, tokens):
    return draft.put("d2t", tokens - torch.arange(len(KEPT))).put("t2d", torch.isin(torch.arange(VOCABULARY), tokens))


@pytest.mark.parametrize(
    "change",
    [
        stale,
        lambda d: d.change(HEAD, lambda head: head[torch.randperm(512, generator=torch.Generator().manual_seed(0))]),
        lambda d: remapped(d, torch.cat([KEPT[:400], KEPT[401:], torch.tensor([2000])])),
    ],
)
def test_the_targets_own_rows_under_other_tokens_are_an_error(trained, own_target, change):
    report = change(trained).validate(target=own_target)
    assert (only(report).rule, only(report).severity) == ("head-mismatch", "error")
    assert {item.verdict for item in report.engines.values()} == {"degrades"}


def test_a_mismatch_without_such_rows_is_a_warning(trained, own_target):
    assert only(stale(trained.change(HEAD, rotated)).validate(target=own_target)).severity == "warning"


def test_rows_that_training_has_moved_far_are_not_misplaced(trained, own_target):
    trained.tensors[HEAD][:200] += structured(70, 200, WIDTH).bfloat16() * 2
    assert found(trained.validate(target=own_target)) == []


def levels(largest, dtype):
    return lambda matrix: (matrix.float() * largest / matrix.float().abs().max()).to(dtype).bfloat16()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda matrix: matrix.half().view(torch.bfloat16), "holds float16 bytes"),
        (lambda matrix: matrix.half().view(torch.bfloat16).float(), "holds float16 bytes"),
        (lambda matrix: matrix.view(torch.float16), "holds bfloat16 bytes"),
        (levels(448, torch.float8_e4m3fn), "holds FP8 values up to 448"),
        (levels(240, torch.float8_e4m3fnuz), "holds FP8 values up to 240"),
        (levels(127, torch.int8), "holds integer values"),
        (lambda matrix: torch.full_like(matrix, 0.02), "the same values in every row"),
        (lambda matrix: matrix[:1].expand_as(matrix).contiguous(), "the same values in every row"),
    ],
)
def test_values_that_are_certainly_misread_are_an_error(trained, change, words):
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
def test_norms_that_are_stored_minus_one_are_told_from_small_ones(trained, means, spread, severities):
    names = [f"midlayer.{name}" for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")]
    for seed, (name, mean) in enumerate(zip([*names, "norm"], means, strict=True)):
        trained.put(f"{name}.weight", (mean + spread * noise(seed, WIDTH)).bfloat16())
    assert [item.severity for item in trained.validate().findings] == severities
