"""Train a small draft on a CPU, on text sampled from its target. Such drafts test the value rules' thresholds.

python -m scripts.train_draft HuggingFaceTB/SmolLM2-360M-Instruct wide --taps 3,14,28 --new-head
python -m scripts.train_draft HuggingFaceTB/SmolLM2-135M-Instruct slow --taps 4,12,25 --rate 5e-5 --bfloat16
python -m scripts.train_draft HuggingFaceTB/SmolLM2-135M-Instruct muon --taps 2,15,27 --muon --rate 1e-3 --steps 300
"""

import argparse
import json
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from eagle3_spec.algorithms.eagle3.algorithm import EAGLE3
from eagle3_spec.algorithms.eagle3.model import Eagle3Draft

SEQUENCE_LENGTH = 96
SAMPLING_BATCH_SIZE = 64
TRAINING_BATCH_SIZE = 4
DRAFT_VOCAB_SIZE = 3072
KEYS_FROM_TARGET = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
KEYS_FROM_TARGET += ("rms_norm_eps", "max_position_embeddings", "bos_token_id", "eos_token_id")


def sample_text(target, tokenizer, sequences):
    """Return token sequences sampled from the target. It writes the user's turn too, so no data set is needed."""
    start = torch.tensor([tokenizer("<|im_start|>user\n")["input_ids"]] * SAMPLING_BATCH_SIZE)
    options = {
        "do_sample": True,
        "temperature": 0.8,
        "min_new_tokens": SEQUENCE_LENGTH,
        "max_new_tokens": SEQUENCE_LENGTH,
    }
    batches = range(sequences // SAMPLING_BATCH_SIZE)
    return torch.cat([target.generate(start, attention_mask=torch.ones_like(start), **options) for _ in batches])


def training_batches(target, tokens, taps, draft_tokens):
    """Yield each batch's embeddings and aux hidden states, and the target's probabilities for the draft's tokens."""
    for rows in tokens.split(TRAINING_BATCH_SIZE):
        states = target.model(rows, output_hidden_states=True)
        aux = torch.cat([states.hidden_states[tap] for tap in taps], -1)
        target_probs = (states.last_hidden_state[:, 1:] @ target.lm_head.weight[draft_tokens].T).softmax(-1)
        yield target.model.embed_tokens(rows[:, 1:]), aux[:, :-1], target_probs


def draft_config(target, taps):
    config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    config |= {key: getattr(target.config, key) for key in KEYS_FROM_TARGET}
    config |= {"rope_theta": target.config.rope_parameters["rope_theta"], "dtype": "bfloat16"}
    config |= {"draft_vocab_size": DRAFT_VOCAB_SIZE, "eagle_aux_hidden_state_layer_ids": taps}
    return config | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in taps]}}


def new_draft(config, head):
    """Return a draft with random weights. If `head` is not None, lm_head starts as a copy of it."""
    draft = Eagle3Draft(EAGLE3.parse(config), ["lm_head.weight"])
    for parameter in draft.parameters():
        parameter.data = torch.ones_like(parameter) if parameter.dim() == 1 else 0.02 * torch.randn_like(parameter)
    if head is not None:
        draft.lm_head.weight.data = head.clone()
    return draft.requires_grad_()


def new_optimisers(draft, arguments):
    """Return AdamW, or with --muon the speculators default: Muon for matrices, AdamW for norms, a frozen lm_head."""
    if not arguments.muon:
        return [torch.optim.AdamW(draft.parameters(), arguments.rate, weight_decay=0)]
    draft.lm_head.requires_grad_(arguments.new_head)
    matrices = [value for name, value in draft.named_parameters() if value.dim() == 2 and name != "lm_head.weight"]
    norms_and_head = [value for name, value in draft.named_parameters() if value.dim() == 1 or name == "lm_head.weight"]
    return [
        torch.optim.Muon(matrices, arguments.rate, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(norms_and_head, arguments.rate / 10, weight_decay=0.01),
    ]


def train(draft, batches, arguments):
    """Train the draft, and yield the number of finished steps after each one."""
    optimisers = new_optimisers(draft, arguments)
    for step in range(arguments.steps):
        embeds, aux, target_probs = batches[step % len(batches)]
        loss = -(target_probs * draft(embeds, aux)[0].log_softmax(-1)).sum(-1).mean()
        draft.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(draft.parameters(), 0.5)
        # Muon orthogonalises its updates in bfloat16, which is 30 times slower than float32 on many CPUs.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            for optimiser in optimisers:
                optimiser.step()
        if arguments.bfloat16:  # without a float32 copy of the weights, small updates are rounded away
            for parameter in draft.parameters():
                parameter.data = parameter.data.bfloat16().float()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.2f}", flush=True)
        yield step + 1


def save(folder, config, draft, draft_tokens):
    tensors = {name.replace("layers.0", "midlayer"): value.bfloat16() for name, value in draft.state_dict().items()}
    tensors["d2t"] = draft_tokens - torch.arange(len(draft_tokens))
    tensors["t2d"] = torch.zeros(config["vocab_size"], dtype=torch.bool).index_fill(0, draft_tokens, True)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", help="a SmolLM2 model")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--taps", required=True, type=lambda text: [int(tap) for tap in text.split(",")])
    parser.add_argument("--new-head", action="store_true", help="start with a random lm_head, not the target's")
    parser.add_argument("--bfloat16", action="store_true", help="round the weights to bfloat16 after each step")
    parser.add_argument("--muon", action="store_true", help="train the matrices with Muon instead of AdamW")
    parser.add_argument("--save-at", type=int, nargs="*", default=[], metavar="STEP", help="also write OUT-step-STEP")
    parser.add_argument("--rate", type=float, default=5e-4, help="the learning rate")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--sequences", type=int, default=192)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} already exists. Name a new folder.")
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(arguments.target, dtype=torch.float32).requires_grad_(False)
    tokens = sample_text(target, AutoTokenizer.from_pretrained(arguments.target), arguments.sequences)
    counts = tokens.flatten().bincount(minlength=target.config.vocab_size)
    # The draft's vocabulary is the most frequent tokens, in the order of their ids.
    draft_tokens = counts.sort(descending=True, stable=True).indices[:DRAFT_VOCAB_SIZE].sort().values
    config = draft_config(target, arguments.taps)
    draft = new_draft(config, None if arguments.new_head else target.lm_head.weight[draft_tokens])
    for step in train(draft, list(training_batches(target, tokens, arguments.taps, draft_tokens)), arguments):
        if step in arguments.save_at:
            save(Path(f"{arguments.out}-step-{step}"), config, draft, draft_tokens)
    save(arguments.out, config, draft, draft_tokens)


if __name__ == "__main__":
    main()
