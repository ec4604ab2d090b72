"""A small Llama with a tokenizer, and a draft that is fitted to it, all made here."""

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

TAPS, PROMPT_LENGTH = (1, 3, 5), 6


def write_tiny_target(folder):
    torch.manual_seed(0)
    settings = {key: CONFIG[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")}
    config = LlamaConfig(num_hidden_layers=6, initializer_range=0.1, rope_theta=1e6, eos_token_id=None, **settings)
    model = LlamaForCausalLM(config).eval()
    with torch.no_grad():
        # Confident, and led by the last token, so that a draft can learn it in seconds.
        model.lm_head.weight *= 6
        model.model.embed_tokens.weight *= 40
    model.save_pretrained(folder)
    tokenizer = Tokenizer(
        models.BPE({char: n for n, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}<{{ m.content }}>{% endfor %}{% if add_generation_prompt %}!{% endif %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(folder)
    return model.requires_grad_(False)


def greedy_sequences(model, number, length, seed):
    prompts = torch.randint(256, (number, PROMPT_LENGTH), generator=torch.Generator().manual_seed(seed))
    return model.generate(prompts, attention_mask=torch.ones_like(prompts), max_length=length, do_sample=False)


def write_sequences(path, sequences):
    path.write_text(
        "".join(json.dumps({"token_ids": row, "prompt_length": PROMPT_LENGTH}) + "\n" for row in sequences.tolist())
    )
    return path


def write_fitted_draft(folder, model):
    """Two steps of the usual training, on 200 of the target's tokens."""
    tokens = greedy_sequences(model, 192, 20, seed=1)
    output = model(tokens, output_hidden_states=True)
    kept = torch.bincount(tokens[:, PROMPT_LENGTH:].flatten(), minlength=256).topk(200).indices.sort().values
    files = (
        Draft(folder).set(draft_vocab_size=200).put("lm_head.weight", 200, 64).keep(kept).ids([tap - 1 for tap in TAPS])
    )
    draft = load_draft(files.cast(torch.float32).save()).requires_grad_(True)
    aux, embeds = torch.cat([output.hidden_states[tap] for tap in TAPS], -1), model.model.embed_tokens(tokens)
    wanted, optimiser = output.logits[..., kept].softmax(-1), torch.optim.Adam(draft.parameters(), 1e-2)
    for batch in torch.arange(192).view(6, 32).repeat(25, 1):
        hidden, loss = draft.fuse(aux[batch]), 0
        for step in (1, 2):
            normed, hidden = draft.step(embeds[batch, step:], hidden[:, :-1], Cache())
            loss -= (wanted[batch, step:] * draft.logits(normed).log_softmax(-1)).sum(-1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    trained = {name.replace("layers.0", "midlayer"): tensor.clone() for name, tensor in draft.state_dict().items()}
    del draft
    (folder / "model.safetensors").unlink()
    save_file(trained, folder / "model.safetensors")
    return folder


def tiny_pair(folder):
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
    prompts = {} if "hidden_states" in options else {"prompts": tiny.prompts}
    return probe_checkpoint(draft or tiny.draft, options.pop("target", tiny.target), device="cpu", **prompts | options)


def changed(tiny, tmp_path, **settings):
    folder = shutil.copytree(tiny.draft, tmp_path / "draft")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder
