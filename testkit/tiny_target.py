"""Build a tiny Llama target with a tokenizer, and train a draft for it, so that the probe's tests need no download."""

import json
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from eagle3_spec import probe_checkpoint
from eagle3_spec.runtime import load_draft
from eagle3_spec.runtime.attention import Cache
from testkit.drafts import CONFIG, Draft

TAPS = (1, 3, 5)
PROMPT_LENGTH = 6


def write_tiny_target(folder):
    """Save a random six-layer Llama with a byte-level tokenizer, and return the model."""
    torch.manual_seed(0)
    settings = {key: CONFIG[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")}
    config = LlamaConfig(num_hidden_layers=6, initializer_range=0.1, rope_theta=1e6, eos_token_id=None, **settings)
    model = LlamaForCausalLM(config).eval()
    with torch.no_grad():
        # Make the target confident and mostly dependent on the last token, so that a draft can learn it in seconds.
        model.lm_head.weight *= 6
        model.model.embed_tokens.weight *= 40
    model.save_pretrained(folder)
    tokenizer = Tokenizer(
        models.BPE({char: n for n, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}<{{ m.content }}>{% endfor %}{% if add_generation_prompt %}!{% endif %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)
    return model.requires_grad_(False)


def greedy_sequences(model, number, length, seed):
    """Return random prompts, each followed by the model's greedy answer."""
    prompts = torch.randint(256, (number, PROMPT_LENGTH), generator=torch.Generator().manual_seed(seed))
    return model.generate(prompts, attention_mask=torch.ones_like(prompts), max_length=length, do_sample=False)


def write_sequences(path, sequences):
    """Save the sequences as a file for --prompts."""
    path.write_text(
        "".join(json.dumps({"token_ids": row, "prompt_length": PROMPT_LENGTH}) + "\n" for row in sequences.tolist())
    )
    return path


def write_fitted_draft(folder, model):
    """Train and save a draft with a vocabulary of 200 tokens. The loss covers two draft steps."""
    tokens = greedy_sequences(model, 192, 20, seed=1)
    output = model(tokens, output_hidden_states=True)
    vocabulary = torch.bincount(tokens[:, PROMPT_LENGTH:].flatten(), minlength=256).topk(200).indices.sort().values
    files = (
        Draft(folder)
        .set(draft_vocab_size=200)
        .put("lm_head.weight", 200, 64)
        .keep(vocabulary)
        .ids([tap - 1 for tap in TAPS])
    )
    draft = load_draft(files.cast(torch.float32).save()).requires_grad_(True)
    aux = torch.cat([output.hidden_states[tap] for tap in TAPS], -1)
    embeds = model.model.embed_tokens(tokens)
    target_probabilities = output.logits[..., vocabulary].softmax(-1)
    optimiser = torch.optim.Adam(draft.parameters(), 1e-2)
    for batch in torch.arange(192).view(6, 32).repeat(25, 1):
        hidden = draft.fuse(aux[batch])
        loss = 0
        for step in (1, 2):
            normed, hidden = draft.step(embeds[batch, step:], hidden[:, :-1], Cache())
            loss -= (target_probabilities[batch, step:] * draft.logits(normed).log_softmax(-1)).sum(-1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    trained = {name.replace("layers.0", "midlayer"): tensor.clone() for name, tensor in draft.state_dict().items()}
    del draft
    (folder / "model.safetensors").unlink()
    save_file(trained, folder / "model.safetensors")
    return folder


def tiny_pair(folder):
    """Write the target, its draft and 24 greedy sequences, and return them in one namespace."""
    model = write_tiny_target(folder / "target")
    sequences = greedy_sequences(model, 24, 22, seed=2)
    return SimpleNamespace(
        model=model,
        target=folder / "target",
        draft=write_fitted_draft(folder / "draft", model),
        sequences=sequences,
        prompts=write_sequences(folder / "prompts.jsonl", sequences),
    )


def probe(tiny, draft=None, **options):
    """Run the probe on a CPU. The draft, the target and the prompts default to those of the tiny pair."""
    prompts = {} if "hidden_states" in options else {"prompts": tiny.prompts}
    return probe_checkpoint(draft or tiny.draft, options.pop("target", tiny.target), device="cpu", **prompts | options)


def changed(tiny, tmp_path, **settings):
    """Return a copy of the tiny draft with these values set in its config."""
    folder = shutil.copytree(tiny.draft, tmp_path / "draft")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder
