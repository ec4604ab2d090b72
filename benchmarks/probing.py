"""The probe on the trained SmolLM2 draft, against transformers answering the same prompts."""

import os
import sys
from pathlib import Path

from measure import CLI, against, run_once, table

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
FETCH = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained('{TARGET}')"
ANSWER = f"""
import torch, transformers
from eagle3_spec.commands.probe.prompts import read_prompts
tokenizer = transformers.AutoTokenizer.from_pretrained("{TARGET}", padding_side="left")
model = transformers.AutoModelForCausalLM.from_pretrained("{TARGET}", dtype=torch.float32)
chats = [prompt.messages for prompt in read_prompts(None, 1)]
for batch in (chats[:24], chats[24:]):
    inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=80, do_sample=False)
"""


def main(scratch: Path) -> None:
    draft = Path(os.environ.get("EAGLE3_SPEC_TEST_DATA", scratch), "golden", "smollm2-draft")
    if not draft.exists():
        print("The probe was not measured: EAGLE3_SPEC_TEST_DATA does not name the folder with the trained draft.\n")
        return
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    run_once([sys.executable, "-c", FETCH])
    answering = run_once([sys.executable, "-c", ANSWER])
    rows = [["transformers answers the prompts", f"{answering.seconds:.0f} s", "", f"{answering.mebibytes:,.0f} MiB"]]
    for flags, limit in (([], 120), (["--diagnose"], 300)):
        cost = run_once([*CLI, "probe", draft, "--target", TARGET, "--device", "cpu", *flags])
        ratio = f"{cost.seconds / answering.seconds:.1f} ×"
        rows.append(
            [
                f"`{' '.join(['probe', *flags])}`",
                against(cost.seconds, limit, "s", 0),
                ratio,
                f"{cost.mebibytes:,.0f} MiB",
            ]
        )
    table(["Process", "Wall time", "Ratio", "Peak memory"], rows)
