"""The DFlash and DSpark model gives the outputs that each trainer's own forward pass gave."""

import pytest
import torch
from safetensors.torch import load_file

from eagle3_spec import UsageError, inspect_checkpoint
from eagle3_spec.runtime import load_draft
from testkit.block_drafts import GOLDEN_BLOCKS, golden_outputs
from testkit.drafts import found, validate

# The trainers' own parameter counts, without d2t and t2d.
PARAMETERS = {
    "specforge-dflash": 70_080,
    "specforge-dflash-window": 74_176,
    "specforge-dspark-rnn": 87_105,
    "speculators-dflash": 74_176,
    "speculators-dspark": 90_641,
    "speculators-dspark-gated": 87_313,
    "deepspec-dspark": 123_409,
    "transformers-dflash-window": 74_176,
}


def recorded_for(name):
    return load_file(GOLDEN_BLOCKS / f"{name}.io.safetensors")


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_outputs_equal_the_trainers(name):
    recorded = recorded_for(name)
    outputs = golden_outputs(name)
    assert ("markov_logits" in outputs) == ("dspark" in name)
    torch.testing.assert_close(outputs, {key: recorded[key] for key in outputs}, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_trainers_draft_passes_with_the_exact_parameter_count(name):
    report = validate(GOLDEN_BLOCKS / name, depth="forward")
    assert found(report, "error") == []
    assert report.algorithm == name.split("-")[1]
    assert report.parameters.weights == report.forward.weights == PARAMETERS[name]


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_taps_and_the_predicting_rows_are_the_trainers(name):
    recorded = recorded_for(name)
    assert inspect_checkpoint(GOLDEN_BLOCKS / name).taps == recorded["state_after_layers"].tolist()
    anchor = recorded["context_ids"].shape[1]
    predicted_positions = [position for position in recorded["label_positions"][0].tolist() if position > anchor]
    assert load_draft(GOLDEN_BLOCKS / name).spec.default_draft_tokens == len(predicted_positions)


def test_positions_for_only_the_block_are_refused():
    recorded = recorded_for("specforge-dflash")
    model = load_draft(GOLDEN_BLOCKS / "specforge-dflash")
    with pytest.raises(UsageError, match="position_ids needs 28 positions"):
        model(recorded["context_states"], recorded["embedding"][recorded["block_ids"]], torch.arange(16)[None])
