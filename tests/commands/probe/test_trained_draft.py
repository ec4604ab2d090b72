"""Test the probe on drafts that were trained for SmolLM2 and GPT-2. `make test-slow` runs the slow tests."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_spec import CannotCheckError, InvalidCheckpointError, UsageError, probe_checkpoint
from testkit.drafts import GATE, IDS, UP, K, Q, V

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def trained(reference_data, tmp_path):
    torch.set_num_threads(2)
    yield shutil.copytree(reference_data / "golden/smollm2-draft", tmp_path / "draft", copy_function=shutil.copyfile)
    torch.set_num_threads(1)


def probe(draft, target=TARGET, **options):
    try:
        return probe_checkpoint(draft, target, device="cpu", **options)
    except (CannotCheckError, UsageError) as error:
        if "Hub" in str(error):
            pytest.skip(str(error))
        raise


def edit_config(draft, **settings):
    (draft / "config.json").write_text(json.dumps(json.loads((draft / "config.json").read_text()) | settings))
    return draft


def test_agreement_matches_the_recording_and_a_shifted_vocabulary_map_fails(trained, reference_data, tmp_path):
    recorded = json.loads((reference_data / "golden/smollm2-draft.eval.json").read_text("utf-8"))
    (prompts := tmp_path / "eval.jsonl").write_text("\n".join(map(json.dumps, recorded["sequences"])))
    report = probe(trained, prompts=prompts, min_accept_length=1.2)
    assert (report.ok, report.steps[0].rows, report.steps[0].top1 * 1008) == (True, 1008, pytest.approx(370, abs=3))
    tensors = {name: tensor.clone() for name, tensor in load_file(trained / "model.safetensors").items()}
    save_file(tensors | {"d2t": tensors["d2t"] + 1, "t2d": tensors["t2d"].roll(1)}, trained / "model.safetensors")
    with pytest.raises(InvalidCheckpointError, match="mapped to the wrong tokens"):
        probe(trained, prompts=prompts)
    assert not probe(trained, prompts=prompts, ignore=["head-mismatch"]).ok


@pytest.mark.slow
@pytest.mark.parametrize("ids", [[1, 14, 26], [0, 13, 25], [4, 9, 19], [6, 20, 23]], ids=str)
def test_diagnosis_recovers_the_trained_taps(trained, ids):
    diagnosis = probe(edit_config(trained, eagle_config={IDS: ids}), diagnose=True).diagnosis
    assert (diagnosis.taps, diagnosis.rope_theta, diagnosis.conclusive) == ([2, 15, 27], 100_000, True)
    assert diagnosis.tap_ranges == [[2], [15], [27]]
    assert [command.split()[-1] for command in diagnosis.mends] == ([] if ids == [1, 14, 26] else ["2,15,27"])


@pytest.mark.slow
def test_taps_that_are_one_layer_too_high_are_never_confirmed(trained):
    diagnosis = probe(edit_config(trained, eagle_config={IDS: [2, 15, 27]}), diagnose=True).diagnosis
    assert all(tap in layers for tap, layers in zip([2, 15, 27], diagnosis.tap_ranges, strict=True))
    assert diagnosis.taps == [2, 15, 27] or not diagnosis.conclusive
    assert diagnosis.mends == []


@pytest.mark.slow
@pytest.mark.parametrize("taps", [[3, 8, 10], [4, 9, 11], [2, 7, 9], [3, 5, 10]], ids=str)
def test_the_gpt2_diagnosis_is_not_conclusive_but_its_ranges_contain_the_taps(reference_data, trained, taps):
    folder = shutil.copytree(
        reference_data / "golden/gpt2-draft", trained.parent / "gpt2", copy_function=shutil.copyfile
    )
    answers = reference_data / "golden/gpt2-draft.answers.jsonl"
    diagnosis = probe(
        edit_config(folder, **{IDS: taps}), "openai-community/gpt2", prompts=answers, diagnose=True
    ).diagnosis
    assert (diagnosis.conclusive, diagnosis.norm_output, diagnosis.mends) == (False, True, [])
    assert all(tap in layers for tap, layers in zip((3, 8, 10), diagnosis.tap_ranges, strict=True))
    assert set(range(7)) <= set(diagnosis.tap_ranges[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: {"embed_tokens.weight": torch.randn(49152, 576).bfloat16() / 50}, "--drop-embedding"),
        (lambda t: {"fc.weight": torch.cat(t["fc.weight"].chunk(3, 1)[::-1], 1)}, "--reorder-fc --taps 27,15,2"),
        (lambda t: {"d2t": t["d2t"] + 1, "t2d": t["t2d"].roll(1)}, "vocabulary map"),
        (lambda t: {name: torch.randn_like(v) / 50 for name, v in t.items() if "_proj" in name}, "looks untrained"),
    ],
)
def test_the_cause_of_a_low_accept_length_is_named(trained, reference_data, change, cause):
    torch.manual_seed(0)
    tensors = {name: tensor.clone() for name, tensor in load_file(trained / "model.safetensors").items()}
    save_file(tensors | change(tensors), trained / "model.safetensors")
    report = probe(trained, prompts=reference_data / "served" / "answers-48.jsonl", ignore=["head-mismatch"])
    assert any(cause in note for note in report.notes)


def swap_gate_and_up(tensors):
    return {GATE: tensors[UP], UP: tensors[GATE]}


def swap_column_halves(tensors):
    return {name: torch.cat(tensors[name].chunk(2, 1)[::-1], 1) for name in (Q, K, V)}


@pytest.mark.slow
@pytest.mark.parametrize(("change", "part"), [(swap_gate_and_up, "MLP"), (swap_column_halves, "attention")])
def test_damaged_weights_are_named_and_no_setting_is_advised(trained, change, part):
    tensors = {name: tensor.clone() for name, tensor in load_file(trained / "model.safetensors").items()}
    save_file(tensors | change(tensors), trained / "model.safetensors")
    report = probe(trained, diagnose=True)
    diagnosis = report.diagnosis
    assert (diagnosis.taps, diagnosis.rope_theta, diagnosis.mends) == ([2, 15, 27], 100_000, [])
    assert (diagnosis.conclusive, f"weights of the {part} are damaged" in report.notes[-1]) == (False, True)


@pytest.mark.slow
def test_a_wrong_rope_theta_is_never_confirmed(trained):
    edit_config(trained, rope_theta=1e4, rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    diagnosis = probe(trained, diagnose=True).diagnosis
    assert diagnosis.taps == [2, 15, 27]
    assert diagnosis.rope_theta == 100_000 or not diagnosis.conclusive


def test_rounds_and_accepted_tokens_are_those_that_vllm_counted(trained, reference_data):
    report = probe(trained, prompts=reference_data / "served" / "answers-48.jsonl")
    assert (report.accepted, report.rounds) == (194, 374)
