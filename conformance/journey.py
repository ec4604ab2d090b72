"""Go from a target to a release with each real trainer, by running the commands that `init` prints.

    python -m conformance.journey PATH_OF_EAGLE3_SPEC [TRAINER | ALGORITHM ...] [--keep FOLDER]

The target is SmolLM2-135M-Instruct. transformers replaces the engines that capture its hidden states, and each train
command gets the options for a short run on a CPU. Every other command runs as it is printed.
With --keep, each release is copied to FOLDER/TRAINER-ALGORITHM, for `make served`.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from specforge.algorithms.model_providers import resolve_dflash_capture_layers, resolve_eagle_capture_layers
from specforge.modeling.auto import AutoDraftModelConfig

from conformance.capture import Target

ROOT = Path(__file__).parent.parent
BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPO_ID = "example/SmolLM2-135M-Instruct-eagle3"
DRAFT_VOCAB_SIZE = "768"
HELD_OUT = 8
CPU_OPTIONS = {
    "specforge": "training.attention_backend=sdpa training.fsdp_sharding=NO_SHARD data.dataloader_num_workers=0 "
    "training.num_epochs=2 training.save_interval=40 training.learning_rate=0.001",
    "speculators": "--draft-attn-impl sdpa --loss-implementation eager --num-workers 0 --epochs 2 "
    "--total-seq-len 128 --lr 0.001 --optimizer adamw --hidden-states-dtype float32",
}
ALGORITHMS = ("eagle3", "dflash", "dspark")
EAGLE3_OPTIONS = {"specforge": "training.ttt_length=2", "speculators": "--ttt-steps 2"}
# SpecForge's run overrides these settings of the config, as its own examples do. It refuses a block size for DSpark.
RUN_SETTINGS = {"dflash": {"mask_token_id": 16, "block_size": 5}, "dspark": {"mask_token_id": 16}}
RUN_OPTIONS = {"mask_token_id": "model.mask_token_id", "block_size": "model.draft_block_size"}
BLOCK_OPTIONS = {
    "specforge": "training.num_epochs=8 training.save_interval=160 training.num_anchors=16",
    "speculators": "--epochs 8 --max-anchors 24",
}


class Journey:
    def __init__(self, program: Path, trainer: str, algorithm: str, target: Target, folder: Path) -> None:
        self.program = program
        self.trainer = trainer
        self.algorithm = algorithm
        self.target = target
        self.folder = folder
        self.taps: list[int] = []

    def run(self, *words, statuses=(0,)) -> subprocess.CompletedProcess:
        """Run a command in the journey's folder, and stop the journey unless it exits with one of these statuses."""
        words = list(map(str, words))
        print(f"{self.trainer}, {self.algorithm}: {shlex.join(words)}", flush=True)
        if words[0] == "eagle3-spec":
            words[0] = str(self.program)
        elif words[0] in CPU_OPTIONS:
            words = [sys.executable, "-m", "conformance.cpu_trainer", *words]
        variables = os.environ | {"PYTHONPATH": str(ROOT), "TORCHDYNAMO_DISABLE": "1"}
        done = subprocess.run(words, cwd=self.folder, env=variables, capture_output=True, text=True, check=False)
        if done.returncode not in statuses:
            sys.exit(f"The command exited with {done.returncode}:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
        return done

    def run_printed(self, line: str) -> None:
        """Run one of the commands that `init` printed."""
        words = shlex.split(line)

        def value(flag: str) -> Path:
            return self.folder / words[words.index(flag) + 1]

        if "scripts/prepare_hidden_states.py" in words:
            config = AutoDraftModelConfig.from_file(value("--draft-model-config"))
            settings = SimpleNamespace(model=SimpleNamespace(aux_hidden_state_layer_ids=None))
            resolve = resolve_eagle_capture_layers if self.algorithm == "eagle3" else resolve_dflash_capture_layers
            ids = resolve(settings, config, self.target.model.config)
            self.taps = [index + 1 for index in ids]  # SGLang adds one for a Llama target
            self.target.capture_for_specforge(value("--data-path"), self.taps, value("--output-path"), self.algorithm)
        elif "scripts/launch_vllm.py" in words:
            self.taps = list(map(int, words[words.index("--target-layer-ids") + 1 :]))
        elif "generate-offline-data" in words:
            self.target.capture_for_speculators(value("--preprocessed-data"), self.taps)
        elif words[1] == "train":
            own_options = EAGLE3_OPTIONS if self.algorithm == "eagle3" else BLOCK_OPTIONS
            if self.trainer == "specforge":
                words += [f"{RUN_OPTIONS[key]}={value}" for key, value in RUN_SETTINGS.get(self.algorithm, {}).items()]
            self.run(*words, *CPU_OPTIONS[self.trainer].split(), *own_options[self.trainer].split())
        elif words[0] in ("eagle3-spec", *CPU_OPTIONS):
            self.run(*words)
        else:
            self.run("sh", "-c", line)

    def train(self) -> tuple[list[str], int]:
        """Run every step up to the validation of the run. Return init's `fix` command and its parameter count."""
        sizes = ("--size", "512", "--size", DRAFT_VOCAB_SIZE)
        self.run("eagle3-spec", "vocab", "--target", "target", "--text", "train.jsonl", *sizes)
        options = ["--algorithm", self.algorithm, "--trainer", self.trainer, "--output", "draft/config.json"]
        if self.algorithm == "eagle3":
            options += ["--draft-vocab-size", DRAFT_VOCAB_SIZE]
        else:
            options += ["--set", "num_hidden_layers=2", "--set", "block_size=4"]
        options += ["--set", "markov_rank=32"] if self.algorithm == "dspark" else []
        printed = self.run("eagle3-spec", "init", "--target", "target", *options).stderr
        *commands, fix = re.findall(r"(?m)^   (\S.*)", printed)
        for command in commands:
            self.run_printed(command)
        return shlex.split(fix), int(re.search(r"([\d,]+) parameters", printed)[1].replace(",", ""))

    def publish(self, fix: list[str], parameters: int) -> None:
        draft_config = ["--draft-config", "draft/config.json"] if "--draft-config" in fix else []
        self.target.capture_for_specforge(
            self.folder / "held-out.jsonl", self.taps, self.folder / "held-out", self.algorithm
        )
        states = ("--hidden-states", "held-out", "--captured-taps", ",".join(map(str, self.taps)))
        probe = ("eagle3-spec", "probe", "run", *draft_config, "--target", "target", *states, "--format", "json")
        ranking = self.run(*probe, statuses=(0, 1)).stdout  # an early checkpoint may predict almost nothing
        (self.folder / "ranking.json").write_text(ranking)
        best, *others = map(json.loads, ranking.splitlines())
        assert best["ok"], best
        assert others

        self.run(*fix, "--dry-run")  # the printed command exports the checkpoint that the trainer marks
        self.run(*fix[:2], best["source"], *fix[3:])
        released = load_file(self.folder / "release/model.safetensors")
        assert sum(tensor.numel() for tensor in released.values()) == parameters
        if self.trainer == "specforge":
            compare = self.compare_with_specforge_export if self.algorithm == "eagle3" else self.compare_block_export
            compare(best["source"], released)

        names = ("--base-model", BASE_MODEL, "--repo-id", REPO_ID, "--probe", "ranking.json")
        card = self.run("eagle3-spec", "inspect", "release", "--target", "target", "--format", "card", *names).stdout
        (self.folder / "release/README.md").write_text(card)
        assert ModelCard(card).data.base_model == BASE_MODEL
        assert f"The accept length is {best['accept_length']:.2f}." in card
        assert self.folder.name not in card
        gate = ("eagle3-spec", "validate", "release", "--target", "target", "--depth", "forward", "--format", "json")
        report = json.loads(self.run(*gate, "--engine", "sglang,vllm").stdout)
        assert {"card-syntax", "card-command"} <= set(report["passed"])
        assert [verdict["taps"] for verdict in report["engines"].values()] == [self.taps] * 2
        for engine in ("sglang", "vllm"):
            command = self.run("eagle3-spec", "launch", "release", "--target", "target", "--engine", engine).stdout
            self.run("eagle3-spec", "validate", "--command", command.strip())
        findings = ", ".join(f"{finding['severity']} {finding['rule']}" for finding in report["findings"])
        result = f"released {best['source']}, accept length {best['accept_length']:.2f}"
        print(f"{self.trainer}, {self.algorithm}: {result}. {findings}")

    def compare_block_export(self, checkpoint: str, released: dict) -> None:
        """Check that SpecForge's export loses the run's own settings, and that the release has them."""
        export = ("specforge", "export", "--to", "hf", "--checkpoint", checkpoint)
        self.run(*export, "--draft-config", "draft/config.json", "--output-dir", "export")
        torch.testing.assert_close(released, load_file(self.folder / "export/model.safetensors"), rtol=0, atol=0)
        comparison = json.loads(self.run("eagle3-spec", "diff", "export", "release", "--format", "json").stdout)
        assert {change["setting"]: change["b"] for change in comparison["config"]} == RUN_SETTINGS[self.algorithm]

    def compare_with_specforge_export(self, checkpoint: str, released: dict) -> None:
        export = ("specforge", "export", "--to", "sglang", "--checkpoint", checkpoint)
        self.run(*export, "--draft-config", "draft/config.json", "--output-dir", "export")
        exported = load_file(self.folder / "export/model.safetensors")
        torch.testing.assert_close(released, exported, rtol=0, atol=0)
        assert json.loads(self.run("eagle3-spec", "diff", "export", "release", "--format", "json").stdout)["same"]

        # SpecForge exports with other taps without complaint. Only the training state shows the mistake.
        config = json.loads((self.folder / "draft/config.json").read_text())
        key = "eagle_aux_hidden_state_layer_ids"
        config[key][1] += 1
        config["eagle_config"][key][1] += 1
        (self.folder / "other-taps.json").write_text(json.dumps(config, indent=2) + "\n")
        self.run(*export, "--draft-config", "other-taps.json", "--output-dir", "wrong")
        self.run("eagle3-spec", "diff", checkpoint, "wrong", "--draft-config", "draft/config.json", statuses=(1,))
        refused = self.run("eagle3-spec", "fix", checkpoint, "x", "--draft-config", "other-taps.json", statuses=(1,))
        assert "not the config that the draft was trained with" in refused.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    trainers, algorithms = (
        [name for name in names if name in arguments.names] or names for names in (CPU_OPTIONS, ALGORITHMS)
    )
    prompts = (ROOT / "src/eagle3_spec/commands/probe/prompts.txt").read_text().splitlines()
    with tempfile.TemporaryDirectory(prefix="eagle3-spec-journey-") as scratch:
        target = Target(BASE_MODEL, Path(scratch, "target"))
        chats = [json.dumps(chat) + "\n" for chat in target.chats(prompts)]
        held_out = chats[:: len(chats) // HELD_OUT]
        for algorithm, trainer in product(algorithms, trainers):
            folder = Path(tempfile.mkdtemp(dir=scratch))
            (folder / "target").symlink_to(Path(scratch, "target"))
            (folder / "held-out.jsonl").write_text("".join(held_out))
            # A block draft learns too little from so few chats to predict others, so it also trains on the probe's.
            training = [chat for chat in chats if chat not in held_out or algorithm != "eagle3"]
            (folder / "train.jsonl").write_text("".join(training))
            journey = Journey(arguments.program.absolute(), trainer, algorithm, target, folder)
            journey.publish(*journey.train())
            if arguments.keep:
                shutil.copytree(folder / "release", arguments.keep / f"{trainer}-{algorithm}")


if __name__ == "__main__":
    main()
