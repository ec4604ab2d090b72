"""The probe's causes, advice and engine readings. Each fault is made here, so the right answer is known."""

import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_spec import CannotCheckError, InvalidCheckpointError, UsageError
from eagle3_spec.commands.probe.causes import unproven_gain
from eagle3_spec.commands.probe.estimates import Estimate
from eagle3_spec.commands.probe.live import LiveTarget
from eagle3_spec.commands.probe.recommend import Recommendation, _confirmed_changes
from eagle3_spec.commands.probe.score import calibrated
from eagle3_spec.commands.probe.search import Space
from eagle3_spec.commands.probe.settings import Settings
from eagle3_spec.commands.probe.trials import Trials
from testkit.drafts import DOWN, IDS, weight
from testkit.tiny_target import TAPS, changed, probe, write_sequences


@pytest.fixture
def layered(tiny, tmp_path, monkeypatch):
    return with_distinct_layers(tiny, tmp_path, monkeypatch, largest_exponent=1)


def with_distinct_layers(tiny, tmp_path, monkeypatch, largest_exponent):
    """The tiny pair, with target layers that differ so much that reading a wrong one clearly harms the draft.

    Each layer multiplies its channels by factors of its own, and the draft's fc undoes those of its taps. The factors
    are powers of two, so the right layers give exactly the figures of the tiny pair.
    """
    generator = torch.Generator().manual_seed(0)
    factors = torch.randn(7, 64, generator=generator).sign() * 2.0 ** torch.randint(
        -2, largest_exponent + 1, (7, 64), generator=generator
    )
    trace = LiveTarget._trace

    def scaled(*arguments):
        plain = trace(*arguments)
        return replace(plain, states=plain.states * factors[plain.taps, None])

    monkeypatch.setattr(LiveTarget, "_trace", scaled)
    undone = 1 / factors[list(TAPS)].flatten()
    draft = with_tensors(tiny, tmp_path / "layered", lambda t: {"fc.weight": t["fc.weight"] * undone}, **{IDS: TAPS})
    return SimpleNamespace(**vars(tiny) | {"draft": draft})


def with_tensors(tiny, tmp_path, change, **settings):
    folder, tensors = changed(tiny, tmp_path, **settings), load_file(tiny.draft / "model.safetensors")
    save_file(tensors | change(tensors), folder / "model.safetensors")
    return folder


def blocks(order):
    return lambda tensors: {"fc.weight": torch.cat([tensors["fc.weight"].chunk(3, 1)[n] for n in order], 1)}


FAULTS = {
    "embedding": (lambda _: {"embed_tokens.weight": weight("table", 256, 64).float()}, {}, "the embedding table"),
    "reversed": (blocks([2, 1, 0]), {}, "the order of the aux states"),
    "rotated": (blocks([1, 2, 0]), {}, "the order of the aux states"),
    "flag": (lambda _: {}, {"norm_before_residual": True}, "norm_before_residual"),
}


@pytest.mark.parametrize(("fault", "diagnose"), [*((fault, False) for fault in FAULTS), ("reversed", True)])
def test_the_cause_is_named_and_its_command_restores_the_figure(tiny, tmp_path, cli, monkeypatch, fault, diagnose):
    tiny = with_distinct_layers(tiny, tmp_path, monkeypatch, largest_exponent=2)
    monkeypatch.chdir(tmp_path)
    change, settings, cause = FAULTS[fault]
    report = probe(tiny, with_tensors(tiny, tmp_path, change, **settings).name, diagnose=diagnose)
    assert f"A likely cause is {cause}:" in report.notes[-1]
    (command,) = report.diagnosis.mends if diagnose else report.notes[-1].split("To mend it: ")[1:]
    assert shlex.split(command)[:4] == ["eagle3-spec", "fix", "draft", "draft-fixed"]
    assert cli(*shlex.split(command)[1:])[0] == 0
    # The fitted draft differs a little from one CPU to another, so each fault must cost far more than the advice needs.
    assert report.accept_length + 0.6 < probe(tiny, "draft-fixed").accept_length == probe(tiny).accept_length


def test_a_sound_draft_gets_no_cause_and_no_advice(tiny):
    report = probe(tiny, diagnose=True)
    diagnosis = report.diagnosis
    assert (diagnosis.taps, diagnosis.rope_theta, diagnosis.mends, report.notes[1:]) == (list(TAPS), 1e6, [], [])
    assert (diagnosis.searched_sequences, diagnosis.held_out_sequences) == (12, 12)


@pytest.mark.parametrize("taps", [(1, 2, 3), (3, 4, 5)])
def test_layers_that_are_alike_share_a_set_and_get_no_advice(tiny, tmp_path, taps):
    diagnosis = probe(tiny, changed(tiny, tmp_path, eagle_config={}, **{IDS: taps}), diagnose=True).diagnosis
    assert all(tap in layers for tap, layers in zip(TAPS, diagnosis.tap_ranges, strict=True))
    assert (diagnosis.conclusive, diagnosis.mends) == (False, [])


def test_a_tap_passes_its_neighbour_on_the_way_to_its_layer(layered, tmp_path):
    diagnosis = probe(layered, changed(layered, tmp_path, eagle_config={}, **{IDS: [1, 2, 3]}), diagnose=True).diagnosis
    assert (diagnosis.taps, diagnosis.tap_ranges) == (list(TAPS), [[tap] for tap in TAPS])


@pytest.mark.parametrize("taps", [(2, 4, 6), (0, 2, 4)])
def test_distinct_layers_are_recovered(layered, tmp_path, cli, taps):
    folder = changed(layered, tmp_path, eagle_config={}, **{IDS: taps})
    diagnosis = probe(layered, folder, diagnose=True).diagnosis
    assert (diagnosis.taps, diagnosis.tap_ranges) == (list(TAPS), [[tap] for tap in TAPS])
    assert 0 < diagnosis.gain_interval[0] < diagnosis.accept_length - diagnosis.present_accept_length
    assert cli(*shlex.split(diagnosis.mends[0])[1:])[0] == 0
    assert probe(layered, tmp_path / "draft-fixed", engine="sglang").steps == probe(layered).steps


def test_a_draft_that_nothing_revives_gets_a_cause_and_no_advice(tiny, tmp_path):
    report = probe(
        tiny, with_tensors(tiny, tmp_path, lambda t: {"lm_head.weight": t["lm_head.weight"].roll(7, 0)}), diagnose=True
    )
    assert (report.diagnosis.mends, report.diagnosis.conclusive, report.diagnosis.tap_ranges) == ([], False, [])
    assert "predicts almost nothing" in report.notes[-1]
    assert (report.ok, str(report).splitlines()[-1].startswith("FAILED: the draft predicts almost")) == (False, True)


def test_a_draft_that_predicts_almost_nothing_exits_1_and_hears_of_no_flag_that_it_did_not_give(tiny, tmp_path, cli):
    folder = with_tensors(tiny, tmp_path, lambda t: {"lm_head.weight": t["lm_head.weight"].roll(7, 0)})
    status, out, _ = cli("probe", folder, "--target", tiny.target, "--prompts", tiny.prompts, "--device=cpu")
    assert (status, "run --diagnose." in out, "--hidden-states" in out) == (1, True, False)


def test_a_harmful_mlp_is_named_and_no_setting_is_advised(layered, tmp_path):
    folder = with_tensors(layered, tmp_path, lambda t: {DOWN: -t[DOWN]})
    report = probe(layered, folder, diagnose=True)
    assert (report.diagnosis.taps, report.diagnosis.mends, report.diagnosis.conclusive) == (list(TAPS), [], False)
    assert "the weights of the MLP are damaged" in report.notes[-1]


class KnownFits(Trials):
    """Trials in which rope_theta 1e6 gains `searched` on the searched sequences, and `held_out` on the others."""

    def __init__(self, searched, held_out):
        super().__init__(None, range(24), 3, None)
        self.gains = searched, held_out

    def _fit(self, settings, step, index):
        return 0.3 + (self.gains[index % 2] + 0.0001 * (index % 3)) * (settings.rope_theta == 1e6)


@pytest.mark.parametrize(("held_out", "theta"), [(0, 1e4), (0.05, 1e6)])
def test_a_change_is_kept_only_if_the_held_out_sequences_confirm_it(held_out, theta):
    present = Settings(taps=TAPS, rope_theta=1e4, own_embedding=False)
    space, found = Space(None, [], {"rope_theta": [1e4, 1e6]}), present.with_value("rope_theta", 1e6)
    assert _confirmed_changes(KnownFits(0.05, held_out), present, found, space).rope_theta == theta


def test_a_gain_that_is_not_sure_is_mentioned_without_a_command():
    present = Settings(taps=TAPS, rope_theta=1e4, own_embedding=False)
    other = present.with_value("taps", TAPS[::-1])
    (note,) = unproven_gain(Recommendation(present, other, other, False, Estimate(0.3, 0.35, 12), False))
    assert ("fits better with taps [5, 3, 1]" in note, "eagle3-spec fix" in note) == (True, False)


@pytest.mark.parametrize("diagnose", [[], ["--diagnose"]])
def test_the_markdown_of_a_probe_holds_no_local_path(tiny, tmp_path, cli, diagnose):
    folder = with_tensors(tiny, tmp_path / "private place", FAULTS["embedding"][0])
    flags = ("--target", tiny.target, "--prompts", tiny.prompts, "--device=cpu", "--format=markdown", *diagnose)
    out = cli("probe", folder, *flags)[1]
    assert "eagle3-spec fix draft draft-fixed --target target" in out
    assert [part for part in ("private", tmp_path.parent.name, tiny.target.parent.name) if part in out] == []


def test_a_map_without_the_answers_tokens_is_named(tiny, draft):
    rare = torch.bincount(tiny.sequences.flatten(), minlength=256).argsort()[:64].sort().values
    assert "the vocabulary map, which covers only" in probe(tiny, draft.ids([0, 2, 4]).keep(rare).save()).notes[-1]


def test_with_few_sequences_no_test_is_claimed(layered, tmp_path):
    folder, prompts = with_tensors(layered, tmp_path, blocks([2, 1, 0])), tmp_path / "few.jsonl"
    report = probe(layered, folder, prompts=write_sequences(prompts, layered.sequences[:5]), min_accept_length=3.9)
    assert "too few sequences" in report.notes[-1]


def test_advice_under_an_engine_keeps_the_taps_that_it_misreads(tiny, tmp_path, cli):
    folder = changed(tiny, tmp_path, norm_before_residual=True, **{IDS: [2, 4, 5]})
    refusal, caveat, cause = probe(tiny, folder, engine="vllm").notes[-3:]
    assert "will refuse" in refusal and "--taps" in refusal
    assert "Those taps were not tested" in caveat
    assert cause.endswith("--engine vllm --set norm_before_residual=false")


def test_advice_says_when_it_is_for_another_engine(tiny, tmp_path):
    """The stored table is the trained one here: it flips signs that the first norm flips back."""
    signs, norm = weight("signs", 64).float().sign(), "midlayer.input_layernorm.weight"
    table = tiny.model.model.embed_tokens.weight * signs
    folder = with_tensors(
        tiny, tmp_path, lambda t: {"embed_tokens.weight": table, norm: t[norm] * signs}, **{IDS: TAPS}
    )
    caveat, cause = probe(tiny, folder, engine="sglang").notes[-2:]
    assert "cannot serve this draft as it was trained. Serve it with vLLM" in caveat
    assert "with the draft's embedding table" in cause
    assert "eagle3-spec fix" not in cause


def test_repeated_sequences_are_not_held_out(tiny, tmp_path):
    report = probe(tiny, prompts=write_sequences(tmp_path / "same.jsonl", tiny.sequences[[0] * 20]), diagnose=True)
    assert (report.diagnosis.conclusive, report.diagnosis.held_out_sequences) == (False, 0)


@pytest.mark.parametrize("factor", [0.3, 1, 3])
def test_calibration_undoes_a_temperature(factor):
    logits = 3 * torch.randn(20, 100, generator=torch.Generator().manual_seed(0))
    wanted = 0.8 * logits.softmax(-1)  # a part of the target's mass lies outside the draft's vocabulary
    torch.testing.assert_close(calibrated(factor * logits, wanted), logits.softmax(-1), atol=0.003, rtol=0)


def test_each_engine_is_measured_with_the_taps_that_it_captures(tiny, tmp_path):
    folder = changed(tiny, tmp_path, **{IDS: [2, 4, 5]})
    obedient = changed(tiny, tmp_path / "other", eagle_config={IDS: [1, 3, 4]})
    plain, sglang, vllm = (probe(tiny, folder, engine=name) for name in (None, "sglang", "vllm"))
    assert (plain.engine, sglang.taps, vllm.taps) == (None, list(TAPS), [2, 4, 5])
    assert (sglang.steps, vllm.steps) == (probe(tiny).steps, probe(tiny, obedient).steps)
    assert vllm.engine.startswith("vLLM ")
    assert any("do not hold for vLLM" in note and "--engine vllm" in note for note in plain.notes)


@pytest.mark.parametrize("fault", ["flag", "embedding"])
def test_sglang_ignores_the_residual_flag_and_a_stored_table(tiny, tmp_path, fault):
    folder = with_tensors(tiny, tmp_path, FAULTS[fault][0], **FAULTS[fault][1], **{IDS: TAPS})
    assert probe(tiny, folder, engine="sglang").steps == probe(tiny).steps
    assert probe(tiny, folder, engine="vllm").steps == probe(tiny, folder).steps != probe(tiny).steps


def test_a_bias_that_an_engine_drops_is_left_out(tiny, tmp_path):
    sizes = {"gate": 96, "up": 96, "down": 64}
    biases = {f"midlayer.mlp.{name}_proj.bias": torch.ones(size) for name, size in sizes.items()}
    folder = with_tensors(tiny, tmp_path, lambda _: biases, mlp_bias=True)
    assert probe(tiny, folder, engine="sglang").steps == probe(tiny).steps != probe(tiny, folder).steps


@pytest.mark.parametrize(
    ("settings", "engine", "error", "words"),
    [
        ({"architectures": ["Eagle3LlamaForCausalLM"]}, "sglang", InvalidCheckpointError, "would not serve"),
        ({"tie_word_embeddings": True}, "sglang", CannotCheckError, "cannot reproduce"),
        ({}, "vlm", UsageError, "not known"),
    ],
)
def test_a_reading_that_cannot_be_measured_gives_no_figure(tiny, tmp_path, settings, engine, error, words):
    with pytest.raises(error, match=words):
        probe(tiny, changed(tiny, tmp_path, **settings), engine=engine)
