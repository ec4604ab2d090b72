"""The rule head-mismatch finds an lm_head that was made for another vocabulary map or another target."""

import pytest
import torch

from testkit.drafts import Draft, found, only
from tests.rules.trained_drafts import HEAD, KEPT, VOCABULARY, WIDTH, noise, skip_reason, structured, table, target_with


def remapped(draft, tokens):
    return draft.put("d2t", tokens - torch.arange(len(KEPT))).put("t2d", torch.isin(torch.arange(VOCABULARY), tokens))


def rotated(head):
    """Imitate an lm_head trained from scratch, which has the same relations between tokens in another basis."""
    return (head.float() @ torch.linalg.qr(noise(7, WIDTH, WIDTH)).Q + noise(8, *head.shape) / 100).bfloat16()


def rotated_fc(fc):
    return (torch.linalg.qr(noise(7, WIDTH, WIDTH)).Q.T @ fc.float()).bfloat16().contiguous()


def stale(draft):
    """Shift the vocabulary map by two tokens, so that it no longer matches lm_head."""
    return remapped(draft, torch.cat([KEPT[2:], torch.tensor([2000, 2001])]))


@pytest.mark.parametrize(
    "change", [lambda d: d, lambda d: d.change(HEAD, rotated).change("fc.weight", rotated_fc), Draft.as_bin]
)
def test_a_copied_lm_head_and_one_trained_from_scratch_both_match(trained, matching_target, change, cli):
    report = change(trained).validate(target=matching_target)
    assert found(report) == []
    assert {"untrained", "head-mismatch"} <= set(report.passed)
    assert report.head_evidence > 6
    verbose = cli("validate", trained.folder, "--target", matching_target, "--verbose")[1]
    assert f"{report.head_evidence:g} standard errors" in " ".join(verbose.split())


@pytest.mark.parametrize("scratch", [False, True])
@pytest.mark.parametrize("change", [stale, lambda d: d.change(HEAD, lambda head: head.flip(0))])
def test_a_stale_map_and_shuffled_rows_are_found(trained, matching_target, change, scratch):
    report = change(trained.change(HEAD, rotated) if scratch else trained).validate(target=matching_target)
    assert (only(report).rule, only(report).tensors) == ("head-mismatch", [HEAD])


def test_a_stale_map_is_found_although_its_first_tenth_is_right(trained, matching_target):
    remapped(trained, torch.cat([KEPT[:51], KEPT[53:], torch.tensor([2000, 2001])]))
    assert found(trained.validate(target=matching_target)) == ["head-mismatch"]


def test_another_target_of_the_same_shape_is_found(trained, tmp_path):
    assert found(trained.validate(target=target_with(tmp_path / "other", {HEAD: table(50)}))) == ["head-mismatch"]


@pytest.mark.parametrize("value", [torch.nan, 0])
def test_a_damaged_target_skips_the_rule(trained, tmp_path, value):
    report = trained.validate(target=target_with(tmp_path / "broken", {HEAD: table(0).fill_(value)}))
    assert found(report) == []
    assert "the target's lm_head contains" in skip_reason(report, "head-mismatch")


@pytest.mark.parametrize("order", [[2, 1, 0], [1, 2, 0]])
def test_reordered_blocks_of_fc_are_found(trained, matching_target, order):
    trained.change("fc.weight", lambda fc: torch.cat([fc.chunk(3, 1)[index] for index in order], 1))
    report = trained.validate(target=matching_target)
    assert (only(report).rule, only(report).tensors) == ("head-mismatch", ["fc.weight"])


def test_a_target_without_lm_head_counts_as_tied_unless_its_config_says_otherwise(trained, tmp_path):
    tensors = {"model.embed_tokens.weight": table(0)}
    untied = target_with(tmp_path / "untied", tensors, tie_word_embeddings=False)
    assert "not available" in skip_reason(trained.validate(target=untied), "head-mismatch")
    config = untied / "config.json"
    config.write_text(config.read_text().replace('"tie_word_embeddings"', '"unknown"'))
    assert trained.validate(target=untied).head_evidence > 6


def test_a_quantised_lm_head_in_the_target_skips_the_rule(trained, tmp_path):
    report = stale(trained).validate(target=target_with(tmp_path / "fp8", {HEAD: table(0).to(torch.float8_e4m3fn)}))
    assert (found(report), report.head_evidence) == ([], None)
    assert "quantised" in skip_reason(report, "head-mismatch")


def test_the_rule_is_skipped_if_the_weights_do_not_show_the_order_of_fc(trained, matching_target):
    report = trained.change(HEAD, rotated).validate(target=matching_target)
    assert (found(report), report.head_evidence > 6) == ([], True)
    assert "order of fc's inputs could not be determined" in skip_reason(report, "head-mismatch")


def test_a_barely_trained_lm_head_is_inconclusive(trained, matching_target):
    report = trained.put(HEAD, structured(900, len(KEPT), WIDTH, update_size=0.1).bfloat16()).validate(
        target=matching_target
    )
    assert found(report) == []
    assert "was inconclusive" in skip_reason(report, "head-mismatch")


@pytest.mark.parametrize(
    "change",
    [
        stale,
        lambda d: d.change(HEAD, lambda head: head[torch.randperm(512, generator=torch.Generator().manual_seed(0))]),
        lambda d: remapped(d, torch.cat([KEPT[:400], KEPT[401:], torch.tensor([2000])])),
    ],
)
def test_the_targets_rows_mapped_to_the_wrong_tokens_are_an_error(trained, matching_target, change):
    report = change(trained).validate(target=matching_target)
    assert (only(report).rule, only(report).severity) == ("head-mismatch", "error")
    assert {engine.verdict for engine in report.engines.values()} == {"degrades"}


def test_a_mismatch_in_an_lm_head_trained_from_scratch_is_a_warning(trained, matching_target):
    assert only(stale(trained.change(HEAD, rotated)).validate(target=matching_target)).severity == "warning"


def test_rows_that_changed_a_lot_in_training_pass(trained, matching_target):
    trained.tensors[HEAD][:200] += structured(70, 200, WIDTH).bfloat16() * 2
    assert found(trained.validate(target=matching_target)) == []
