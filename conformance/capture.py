"""Write chats and hidden states for the trainers with transformers. Their own capture scripts need a GPU engine."""

import json
from pathlib import Path

import torch
from datasets import load_from_disk
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

_ANSWER_TOKENS = 64
# SpecForge's names for the aux hidden states and for the last hidden state, which it does not capture for DFlash.
_SPECFORGE_KEYS = {
    "eagle3": ("aux_hidden_state", "hidden_state"),
    "dflash": ("hidden_states",),
    "dspark": ("hidden_states", "target_last_hidden_states"),
}


class Target:
    """A small chat model, and a copy of it in two shards, because SpecForge needs a shard index."""

    def __init__(self, name: str, folder: Path) -> None:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        model.save_pretrained(folder, max_shard_size="200MB")
        self.model = model.float().requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.save_pretrained(folder)

    def chats(self, prompts: list[str]) -> list[dict]:
        """Let the target answer the prompts. Each record has the messages, and also their tokens for the trainers."""
        questions = [[{"role": "user", "content": prompt}] for prompt in prompts]
        batch = self.tokenizer.apply_chat_template(
            questions, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
        outputs = self.model.generate(**batch, min_new_tokens=_ANSWER_TOKENS, max_new_tokens=_ANSWER_TOKENS)
        records = []
        for question, output, attention_mask in zip(questions, outputs, batch["attention_mask"], strict=True):
            prompt_length = int(attention_mask.sum())
            answer = {"role": "assistant", "content": self.tokenizer.decode(output[-_ANSWER_TOKENS:])}
            tokens = output[-prompt_length - _ANSWER_TOKENS :].tolist()
            mask = [0] * prompt_length + [1] * _ANSWER_TOKENS
            records.append({"messages": [*question, answer], "input_ids": tokens, "loss_mask": mask})
        return records

    def hidden_states(self, tokens: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Return the state after each number of layers, and the last state after the final norm."""
        before_norm = []
        with self.model.model.norm.register_forward_pre_hook(lambda _, inputs: before_norm.append(inputs[0])):
            output = self.model.model(tokens[None], output_hidden_states=True)
        states = [*output.hidden_states[:-1], *before_norm]
        return [state[0].bfloat16() for state in states], output.last_hidden_state[0].bfloat16()

    def capture_for_specforge(self, chats: Path, taps: list[int], out: Path, algorithm: str = "eagle3") -> None:
        out.mkdir()
        for index, line in enumerate(chats.read_text().splitlines()):
            record = {key: torch.tensor(json.loads(line)[key]) for key in ("input_ids", "loss_mask")}
            states, final_state = self.hidden_states(record["input_ids"])
            aux_states = torch.cat([states[tap] for tap in taps], -1)
            tensors = dict(zip(_SPECFORGE_KEYS[algorithm], (aux_states[None], final_state[None]), strict=False))
            torch.save(record | tensors, out / f"data_{index}.ckpt")

    def capture_for_speculators(self, dataset: Path, taps: list[int]) -> None:
        (dataset / "hidden_states").mkdir()
        for index, row in enumerate(load_from_disk(dataset)):
            tokens = torch.as_tensor(row["input_ids"])
            states, _ = self.hidden_states(tokens)
            tensors = {"token_ids": tokens, "hidden_states": torch.stack([states[tap] for tap in [*taps, -1]], 1)}
            save_file(tensors, dataset / "hidden_states" / f"hs_{index}.safetensors")
