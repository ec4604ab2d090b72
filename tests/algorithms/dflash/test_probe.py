"""The probe counts the accepted tokens of a block draft as a server does. `make served` compares it with real vLLM."""

from dataclasses import replace

import pytest
import torch

from eagle3_spec.runtime import load_draft
from testkit.block_drafts import HEADS, MASK_TOKEN, BlockDraft
from testkit.tiny_target import PROMPT_LENGTH, TAPS, greedy_sequences, probe

BLOCK = {"dflash_config.target_layer_ids": [tap - 1 for tap in TAPS], "num_target_layers": 6, "block_size": 4}
BLOCK |= {"rope_parameters.rope_theta": 1e6, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
DRAFTS = {
    "dflash": BlockDraft.of("specforge-dflash", BLOCK),
    "dspark": BlockDraft.of("specforge-dspark", BLOCK | HEADS),
}


def block_hidden(model, target, tokens, anchor):
    """Return the hidden states of the rows that predict a token, for a block whose anchor is at this position."""
    states = target.model(tokens[:, :anchor], output_hidden_states=True).hidden_states
    block = torch.full((len(tokens), model.spec.block_size), MASK_TOKEN)
    block[:, 0] = tokens[:, anchor]
    hidden = model(torch.cat([states[tap] for tap in TAPS], -1), target.model.embed_tokens(block))
    return hidden[:, model.spec.first_predicting_row :]


@pytest.fixture(scope="module", params=DRAFTS)
def trained(request, tiny, tmp_path_factory):
    """The folder of a block draft that was trained briefly on the tiny target's answers."""
    draft = DRAFTS[request.param]
    model = load_draft(draft.save(tmp_path_factory.mktemp("start"))).float().requires_grad_(True)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    sequences = torch.cat([tiny.sequences, greedy_sequences(tiny.model, 8, 22, seed=3)])
    for step in range(90):
        anchor = PROMPT_LENGTH + step % 11
        tokens = sequences[step % 4 :: 4]
        hidden = block_hidden(model, tiny.model, tokens, anchor)
        previous, labels = (tokens[:, anchor + shift :][:, : hidden.shape[1]] for shift in (0, 1))
        logits = model.markov_logits(hidden, previous, tiny.model.lm_head.weight)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        optimiser.step()
    tensors = {name: value.bfloat16() for name, value in model.state_dict().items()}
    return replace(draft, tensors=tensors).save(tmp_path_factory.mktemp("trained"))


def serve(model, target, tokens, steps):
    """Draft and verify one round after another, and return the accepted tokens of each round."""
    rounds = []
    # The last round can also accept the token that would follow the text.
    continued = torch.cat([tokens, target(tokens[None]).logits[0, -1:].argmax(-1)])
    anchor = PROMPT_LENGTH
    while anchor + 1 < len(tokens):
        hidden = block_hidden(model, target, tokens[None], anchor)
        drafted = [int(tokens[anchor])]
        for row in range(steps):
            logits = model.markov_logits(hidden[:, : row + 1], torch.tensor([drafted]), target.lm_head.weight)
            drafted.append(int(logits[0, -1].argmax()))
        expected = continued[anchor + 1 : anchor + 1 + steps]
        matches = torch.tensor(drafted[1 : 1 + len(expected)]) == expected
        rounds.append(int(matches.cumprod(0).sum()))
        anchor += rounds[-1] + 1
    return rounds


def test_the_counts_equal_those_of_a_serving_loop(tiny, trained):
    model = load_draft(trained).float()
    steps = model.spec.default_draft_tokens
    rounds = [accepted for tokens in tiny.sequences for accepted in serve(model, tiny.model, tokens, steps)]
    assert set(rounds) >= set(range(1, steps + 1))
    report = probe(tiny, trained)
    assert (len(report.steps), report.rounds, report.accepted) == (steps, len(rounds), sum(rounds))


# DFlash is left out, because this target is so simple that even an untrained anchor row predicts its next token.
@pytest.mark.parametrize("trained", ["dspark"], indirect=True)
def test_the_diagnosis_finds_the_rows_that_were_trained(tiny, trained, tmp_path):
    sample_from_anchor = load_draft(trained).spec.sample_from_anchor
    wrong = BlockDraft.load(trained).edited({"sample_from_anchor": not sample_from_anchor}).save(tmp_path)
    report = probe(tiny, wrong, diagnose=True)
    assert f"--set sample_from_anchor={str(sample_from_anchor).lower()}" in report.diagnosis.mends[0]


def test_the_probe_does_not_suggest_estimate_which_declines_the_draft(tiny, trained, cli):
    _, out, _ = cli("probe", trained, "--target", tiny.target, "--prompts", tiny.prompts, "--device", "cpu")
    assert "Accept length" in out
    assert "eagle3-spec estimate" not in out
