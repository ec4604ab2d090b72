"""Run the benchmarks, print the tables for docs/performance.md, and exit with 1 if a limit is missed.

    python -m benchmarks.run [NAME ...]

BENCHMARKS says what each table shows. A command is measured only once, even if several tables use it.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import inputs
from benchmarks.inputs import CLI, TRAINED_DRAFT, TRAINED_DRAFT_TARGET, WEIGHTS
from testkit import ROOT
from testkit.hub_server import REPO, Hub

RSS_UNITS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10

# The commands

LIST_SHAPES_SCRIPT = f"""
import sys, torch
from safetensors import safe_open
with safe_open(sys.argv[1] + "/{WEIGHTS}", "pt") as file:
    print({{name: file.get_slice(name).get_shape() for name in file.keys()}})
"""
CHECK_FINITE_SCRIPT = f"""
import sys, torch
from safetensors.torch import load_file
print(all([bool(torch.isfinite(tensor).all()) for tensor in load_file(sys.argv[1] + "/{WEIGHTS}").values()]))
"""
# This reads the weights instead of mapping them, because mapped pages would count as memory that the check uses.
IN_MEMORY_SCRIPT = f"""
import json, resource, sys, time, torch
from safetensors import safe_open
folder, depth = sys.argv[1:]
with safe_open(folder + "/{WEIGHTS}", "pt") as file:
    slices = {{name: file.get_slice(name) for name in file.keys()}}
    weights = {{name: torch.empty(part.get_shape(), dtype=part[:1].dtype) for name, part in slices.items()}}
    del slices
with open(folder + "/{WEIGHTS}", "rb") as file:
    header_size = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(header_size))
    for name, tensor in weights.items():
        file.seek(8 + header_size + header[name]["data_offsets"][0])
        file.readinto(tensor.view(torch.uint8).numpy())
config = json.load(open(folder + "/config.json"))
peak_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
start = time.perf_counter()
from eagle3_spec import validate_checkpoint
validate_checkpoint(config, weights=weights, depth=depth, device="cpu", ignore=["untrained"]).raise_for_errors()
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_before)
"""
GENERATE_SCRIPT = f"""
import torch, transformers
from eagle3_spec.commands.probe.prompts import read_prompts
tokenizer = transformers.AutoTokenizer.from_pretrained("{TRAINED_DRAFT_TARGET}", padding_side="left")
model = transformers.AutoModelForCausalLM.from_pretrained("{TRAINED_DRAFT_TARGET}", dtype=torch.float32)
chats = [prompt.record.messages for prompt in read_prompts(None, 1).items]
for batch in (chats[:24], chats[24:]):
    inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=80, do_sample=False)
"""
# This prints the memory that is in use after loading, because the peak during loading would hide a part of the probe's.
LOAD_MODELS_SCRIPT = f"""
import sys, psutil, torch, transformers
from eagle3_spec.runtime import load_draft
target = transformers.AutoModelForCausalLM.from_pretrained("{TRAINED_DRAFT_TARGET}", dtype=torch.float32)
draft = load_draft(sys.argv[1]).float()
print(0, psutil.Process().memory_info().rss / 2**20 * {RSS_UNITS_PER_MIB})
"""
# This times only the tokenizer's fastest way from text to ids, and only on the answers.
TOKENISE_SCRIPT = f"""
import json, sys, time, tokenizers
tokenizer = tokenizers.Tokenizer.from_pretrained("{TRAINED_DRAFT_TARGET}")
answers = [message["content"] for line in open(sys.argv[1]) for message in json.loads(line)["messages"][1::2]]
start = time.perf_counter()
for first in range(0, len(answers), 1000):
    [item.ids for item in tokenizer.encode_batch_fast(answers[first : first + 1000], add_special_tokens=False)]
print(time.perf_counter() - start, 0)
"""


@dataclass(frozen=True, eq=False)
class Command:
    """A process to measure."""

    words: list[str | Path]
    """Its command line. A Path is either OUTPUT or the name of an input in `inputs.BUILDERS`."""
    status: int = 0
    prints_own_cost: bool = False
    """Whether it measures a part of its own run, and prints the seconds and the added peak memory."""
    must_report: str | None = None
    """A key that must not be empty in its JSON report, which shows that the measured check really ran."""


def python(script: str, *arguments: str | Path, **options) -> Command:
    return Command([sys.executable, "-c", script, *arguments], **options)


def validate(name: str, *flags: str | Path, **options) -> Command:
    return Command([*CLI, "validate", Path(name), *flags], **options)


def depth_commands(name: str) -> list[Command]:
    """Return the checks of one draft at each depth, each after the script that it is compared with."""
    return [
        python(LIST_SHAPES_SCRIPT, Path(name)),
        validate(name, "--depth", "structure"),
        python(CHECK_FINITE_SCRIPT, Path(name)),
        validate(name, "--depth", "values"),
        validate(name, "--depth", "forward", "--device", "cpu"),
    ]


DRAFT = Path("draft")
OUTPUT = Path("output")
DEPTH_COMMANDS = depth_commands("draft")
LIST_SHAPES, STRUCTURE, CHECK_FINITE, VALUES, FORWARD = DEPTH_COMMANDS
BLOCK_DEPTH_COMMANDS = depth_commands("block-draft")
STATE_STRUCTURE = validate("training-state", "--depth", "structure", must_report="training_state")
TENTH_STRUCTURE = validate("tenth-size", "--depth", "structure")
TENTH_VALUES = validate("tenth-size", "--depth", "values")
FEWER_TENSORS = validate("10,000 tensors")
MORE_TENSORS = validate("100,000 tensors")
NO_TARGET = validate("looks-trained")
LOCAL_TARGET = validate("looks-trained", "--target", Path("target"), must_report="head_evidence")
HUB_TARGET = validate("looks-trained", "--target", f"hf://{REPO}", must_report="head_evidence")
PACKED = {"safetensors, NVFP4": validate("nvfp4", "--ignore", "untrained")}
PACKED |= {f"GGUF, {name}": validate(f"{name}.gguf", "--ignore", "untrained") for name in ("BF16", "Q8_0", "Q4_K")}
OVERSIZED = {name: validate(name, status=1) for name in inputs.OVERSIZED}
COPY = Command(["cp", "-R", Path("to-fix"), OUTPUT])
FIX = Command([*CLI, "fix", Path("to-fix"), OUTPUT, "--taps", "2,30,58", "--engine", "sglang@0.5.4,vllm"])
DIFF = Command([*CLI, "diff", DRAFT, Path("other-weights")])
VALUES_IN_MEMORY = python(IN_MEMORY_SCRIPT, DRAFT, "values", prints_own_cost=True)
FORWARD_IN_MEMORY = python(IN_MEMORY_SCRIPT, DRAFT, "forward", prints_own_cost=True)
GENERATE = python(GENERATE_SCRIPT)
PROBE = Command([*CLI, "probe", Path("trained"), "--target", TRAINED_DRAFT_TARGET, "--device", "cpu"])
DIAGNOSE = Command([*PROBE.words, "--diagnose"])
RANK = Command([Path("ten checkpoints") if word == Path("trained") else word for word in PROBE.words])
LOAD_MODELS = python(LOAD_MODELS_SCRIPT, Path("trained"), prints_own_cost=True)
LONG_ANSWER = Command([*PROBE.words, "--prompts", Path("long-answer.jsonl")])
LONG_PROMPT = Command([*PROBE.words, "--prompts", Path("long-prompt.jsonl"), "--regenerate"])
TOKENISE = python(TOKENISE_SCRIPT, Path("100-mb.jsonl"), prints_own_cost=True)
VOCAB = Command([*CLI, "vocab", "--target", TRAINED_DRAFT_TARGET, "--text", Path("100-mb.jsonl")])
LARGE_VOCAB = Command([*VOCAB.words[:-1], Path("1000-mb.jsonl")])
ESTIMATE = Command(
    [*CLI, "estimate", DRAFT, "--target", Path("kimi-k2.5.json"), "--gpu=H200", "--engine=vllm", "--accept-length=2.6"]
)


class Group(NamedTuple):
    """Commands whose times are compared. They take turns, so that a change in the machine's speed affects them all."""

    commands: list[Command]
    rounds: int = 5
    warm_up_rounds: int = 1
    uses_mock_hub: bool = False


# A process that has freed gigabytes slows the next one down for a moment. So the shortest commands have their own
# group, and TENTH_VALUES, whose time no table shows, runs after FIX and before VALUES.
GROUPS = [
    Group([LIST_SHAPES, STRUCTURE, STATE_STRUCTURE, TENTH_STRUCTURE], rounds=9),
    Group([TENTH_VALUES, VALUES, *PACKED.values(), DIFF, CHECK_FINITE, FORWARD, COPY, FIX]),
    Group(BLOCK_DEPTH_COMMANDS[:2], rounds=9),
    Group(BLOCK_DEPTH_COMMANDS[2:]),
    Group([VALUES_IN_MEMORY, FORWARD_IN_MEMORY], rounds=1, warm_up_rounds=0),
    Group([NO_TARGET, LOCAL_TARGET, HUB_TARGET], uses_mock_hub=True),
    Group([FEWER_TENSORS, MORE_TENSORS], rounds=3),
    Group(list(OVERSIZED.values()), rounds=3),
    Group([ESTIMATE]),
    Group([GENERATE, PROBE, RANK, DIAGNOSE, LOAD_MODELS, LONG_ANSWER, LONG_PROMPT], rounds=1, warm_up_rounds=0),
    Group([TOKENISE, VOCAB], rounds=3, warm_up_rounds=0),
    Group([LARGE_VOCAB], rounds=1, warm_up_rounds=0),
]

# The tables


class Cost(NamedTuple):
    seconds: float
    peak_mib: float
    downloaded_mb: float
    draft_mib: float
    """The size of the weights in the command's first input, or 0 if that input has none."""


@dataclass(frozen=True)
class Figure:
    """A number in a table. `compute` gets the cost of each of the commands."""

    commands: Sequence[Command]
    compute: Callable[..., float]
    template: str
    limit: float | None = None

    def at_most(self, limit: float) -> "Figure":
        return replace(self, limit=limit)


def seconds(*commands: Command) -> Figure:
    return Figure(commands, lambda *costs: sum(cost.seconds for cost in costs), "{:.2f} s")


def memory(command: Command) -> Figure:
    return Figure([command], lambda cost: cost.peak_mib, "{:,.0f} MiB")


def ratio(command: Command, *baseline: Command) -> Figure:
    return Figure([command, *baseline], lambda cost, *base: cost.seconds / sum(b.seconds for b in base), "{:.2f} ×")


def row(label: str, command: Command, baseline: Sequence[Command] = (), max_ratio=None, max_mib=None) -> list:
    """Return a row with the command's time, its ratio to the baseline's time, and its peak memory."""
    ratio_cell = ratio(command, *baseline).at_most(max_ratio) if baseline else ""
    return [label, seconds(command), ratio_cell, memory(command).at_most(max_mib)]


def added_cost(command: Command) -> list[Figure]:
    return [
        Figure([command, NO_TARGET], lambda cost, base: cost.seconds - base.seconds, "{:.2f} s", 1),
        Figure([command, NO_TARGET], lambda cost, base: cost.peak_mib - base.peak_mib, "{:.0f} MiB", 150),
    ]


def memory_beyond_models(command: Command) -> Figure:
    return Figure([command, LOAD_MODELS], lambda cost, models: cost.peak_mib - models.peak_mib, "{:.0f} MiB", 500)


def memory_growth(large: Command, small: Command, limit: float) -> Figure:
    return Figure([large, small], lambda large, small: large.peak_mib / small.peak_mib, "{:.2f} ×", limit)


def depths_table(title: str, commands: list[Command]) -> list[list]:
    list_shapes, structure, check_finite, values, forward = commands
    forward_memory = Figure([forward], lambda cost: cost.peak_mib / cost.draft_mib, "{:.2f} × the file", 1.3)
    return [
        [title, "Time", "Time against the script above", "Peak memory"],
        row("a script that imports torch and lists the shapes", list_shapes),
        row("depth `structure`", structure, [list_shapes], max_ratio=0.2, max_mib=100),
        row("a script that calls `load_file` and `torch.isfinite`", check_finite),
        row("depth `values`", values, [check_finite], max_ratio=0.15, max_mib=150),
        ["depth `forward`", seconds(forward), ratio(forward, check_finite).at_most(0.8), forward_memory],
    ]


DOWNLOADED = Figure([HUB_TARGET], lambda cost: cost.downloaded_mb, "{:.1f} MB", 40)

# The first row of each table is its header.
BENCHMARKS = {
    "depths": depths_table("Check of the full-size draft", DEPTH_COMMANDS),
    "dflash": depths_table("Check of a full-size DFlash draft", BLOCK_DEPTH_COMMANDS),
    "states": [
        ["Depth `structure` on", "Time", "Time against the export", "Peak memory"],
        row("the export, 2.4 GB", STRUCTURE),
        row("SpecForge's training state, 16.7 GB", STATE_STRUCTURE, [STRUCTURE], max_ratio=1.5, max_mib=150),
    ],
    "heads": [
        ["Check of lm_head against a target", "Added time", "Added memory", "Downloaded"],
        ["in a folder", *added_cost(LOCAL_TARGET), ""],
        ["on a mock Hub on loopback", *added_cost(HUB_TARGET), DOWNLOADED],
    ],
    "packed": [
        ["Depth `values` on", "Time", "Time against bfloat16", "Peak memory"],
        row("safetensors, bfloat16", VALUES, max_mib=150),
        *(row(label, command, [VALUES], max_ratio=1.5, max_mib=150) for label, command in PACKED.items()),
    ],
    "scaling": [
        ["Growth with the input", "Smaller input", "Ten times larger", "Ratio"],
        [
            "time of depth `structure`, from 240 MB to 2.4 GB",
            seconds(TENTH_STRUCTURE),
            seconds(STRUCTURE),
            ratio(STRUCTURE, TENTH_STRUCTURE).at_most(1.25),
        ],
        [
            "memory of depth `values`, from 240 MB to 2.4 GB",
            memory(TENTH_VALUES),
            memory(VALUES),
            memory_growth(VALUES, TENTH_VALUES, 1.25),
        ],
        [
            "time of depth `values`, from 10,000 to 100,000 tensors",
            seconds(FEWER_TENSORS),
            seconds(MORE_TENSORS),
            ratio(MORE_TENSORS, FEWER_TENSORS).at_most(12),
        ],
    ],
    "limits": [
        ["Oversized input", "Time to reject it", "Peak memory"],
        *([label, seconds(command).at_most(2), memory(command).at_most(300)] for label, command in OVERSIZED.items()),
    ],
    "fixing": [
        ["Rewriting the full-size draft", "Time", "Time against the first row", "Peak memory"],
        ["`cp -R`, then depth `values`", seconds(COPY, VALUES), "", ""],
        row("`fix`", FIX, [COPY, VALUES], max_ratio=2, max_mib=200),
    ],
    "training": [
        ["Check during training", "Time", "Time against depth `values` on files", "Peak memory"],
        row("`diff` of two full-size drafts", DIFF, [VALUES], max_ratio=4, max_mib=150),
        row("depth `values` in memory, added to the process", VALUES_IN_MEMORY, [VALUES], max_mib=200),
        row("depth `forward` in memory, added to the process", FORWARD_IN_MEMORY, [VALUES]),
    ],
    "probing": [
        ["Run on the built-in prompts", "Time", "Time against the first row", "Peak memory"],
        row("transformers generates the answers", GENERATE),
        ["`probe`", seconds(PROBE).at_most(120), ratio(PROBE, GENERATE), memory(PROBE)],
        ["`probe --diagnose`", seconds(DIAGNOSE).at_most(300), ratio(DIAGNOSE, GENERATE), memory(DIAGNOSE)],
    ],
    "ranking": [
        ["`probe` on the built-in prompts", "Time", "Time against the first row", "Peak memory"],
        row("one draft", PROBE),
        row("a run folder of ten checkpoints", RANK, [PROBE], max_ratio=2),
    ],
    "long": [
        ["`probe` on one sequence of 8,000 tokens", "Time", "Peak memory beyond the two loaded models"],
        ["7,984 tokens of answer to score", seconds(LONG_ANSWER), memory_beyond_models(LONG_ANSWER)],
        ["7,920 tokens of prompt to answer", seconds(LONG_PROMPT), memory_beyond_models(LONG_PROMPT)],
    ],
    "vocab": [
        ["Run on chat logs", "Time", "Time against the first row", "Peak memory"],
        ["the tokenizer alone, on the answers of 100 MB", seconds(TOKENISE), "", ""],
        row("`vocab` on 100 MB", VOCAB, [TOKENISE], max_ratio=1.3, max_mib=500),
        row("`vocab` on 1,000 MB", LARGE_VOCAB, [TOKENISE], max_ratio=13, max_mib=500),
        ["its memory against that for 100 MB", "", "", memory_growth(LARGE_VOCAB, VOCAB, 1.1)],
    ],
    "estimate": [
        ["Command", "Time", "Peak memory"],
        ["`estimate` for Kimi-K2.5", seconds(ESTIMATE).at_most(1), memory(ESTIMATE)],
    ],
}

# Measuring and printing


def run_once(command: Command, scratch: Path, hub: Hub | None, *flags: str) -> tuple[Cost, bytes]:
    """Run the command, and return its cost and its output."""
    words = [scratch / word if isinstance(word, Path) else word for word in [*command.words, *flags]]
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(scratch / "hub-cache")} if hub else {}
    if hub:
        hub.sent = 0
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=os.environ | variables) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)  # unlike process.wait, this gives the peak memory
        elapsed = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != command.status:
        sys.exit(f"{output.decode()[-2000:]}\n{words} exited with {process.returncode}, not {command.status}.")
    shutil.rmtree(scratch / OUTPUT, ignore_errors=True)
    elapsed, peak = map(float, output.split()) if command.prints_own_cost else (elapsed, usage.ru_maxrss)
    weights = scratch / next((word for word in command.words if isinstance(word, Path)), DRAFT) / WEIGHTS
    draft_mib = weights.stat().st_size / 2**20 if weights.exists() else 0
    return Cost(elapsed, peak / RSS_UNITS_PER_MIB, hub.sent / 1e6 if hub else 0, draft_mib), output


def measure(group: Group, commands: list[Command], scratch: Path) -> dict[Command, Cost]:
    """Return the median time and the highest peak memory of these commands of the group."""
    for word in (word for command in commands for word in command.words):
        if isinstance(word, Path) and word != OUTPUT:
            inputs.build(scratch / word)
    runs = {command: [] for command in commands}
    with Hub(scratch / "target") if group.uses_mock_hub else nullcontext() as hub:
        for _ in range(group.warm_up_rounds + group.rounds):
            for command in commands:
                runs[command].append(run_once(command, scratch, hub)[0])
        for command in commands:
            key = command.must_report
            if key and not json.loads(run_once(command, scratch, hub, "--format=json")[1])[key]:
                sys.exit(f"{command.words} did not run the check to be measured: its report has no {key}.")
    costs = {}
    for command, all_runs in runs.items():
        timed = all_runs[group.warm_up_rounds :]
        # The download is that of the first run, when nothing is cached.
        costs[command] = all_runs[0]._replace(
            seconds=statistics.median(run.seconds for run in timed), peak_mib=max(run.peak_mib for run in timed)
        )
    return costs


def measure_all(needed: set[Command]) -> dict[Command, Cost]:
    # pip compiles what it installs, including torch, but a checkout may have no bytecode.
    compileall.compile_dir(ROOT / "src", quiet=1)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    costs = {}
    with tempfile.TemporaryDirectory(prefix="eagle3-spec-bench-") as folder:
        scratch = Path(folder)
        for group in GROUPS:
            if commands := [command for command in group.commands if command in needed]:
                print(f"Measuring {len(commands)} commands ({len(costs)} of {len(needed)} done)", file=sys.stderr)
                costs |= measure(group, commands, scratch)
            for path in set(scratch.iterdir()) - {scratch / DRAFT}:  # free the disk and the page cache
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
    return costs


def print_table(table: list[list], costs: dict[Command, Cost]) -> list[str]:
    """Print the table in Markdown, and return a description of each limit that was missed."""
    header, *rows = table
    missed = []
    for cells in (header, ["---"] * len(header), *rows):
        texts = []
        for cell in cells:
            if isinstance(cell, str):
                texts.append(cell)
                continue
            value = cell.compute(*(costs[command] for command in cell.commands))
            text = cell.template.format(value)
            if cell.limit is not None and value > cell.limit:
                text += f" (OVER the limit of {cell.limit:g})"
                missed.append(f"{cells[0]}: {text}")
            elif cell.limit is not None:
                text += f" (at most {cell.limit:g})"
            texts.append(text)
        print(f"| {' | '.join(texts)} |")
    print()
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)}; the default is all")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"There is no benchmark named {min(unknown)}. Choose from {', '.join(BENCHMARKS)}.")
    tables = {name: BENCHMARKS[name] for name in names}
    for name in ("probing", "ranking", "long"):
        if name in tables and not TRAINED_DRAFT.exists():
            print(f"Skipping {name}. Set EAGLE3_SPEC_TEST_DATA to the folder with the trained draft.", file=sys.stderr)
            del tables[name]
    figures = [cell for table in tables.values() for cells in table for cell in cells if isinstance(cell, Figure)]
    costs = measure_all({command for figure in figures for command in figure.commands})
    missed = [miss for table in tables.values() for miss in print_table(table, costs)]
    for miss in missed:
        print(f"Missed a limit: {miss}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
