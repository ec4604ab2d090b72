"""Write a draft as SpecForge 0.2.0 saves it during training. `make trainers` checks the real trainer's files."""

import hashlib
import json
import os
from pathlib import Path

import torch


def state_of(tensors: dict, config_path: Path, step: int = 10, **provenance) -> dict:
    """Return the content of training_state.pt, with an optimiser state and a record of the config file."""
    raw = config_path.read_bytes()
    config_identity = ("file-stat-v2", str(config_path), ("sha256", "", len(raw), hashlib.sha256(raw).hexdigest()))
    record = {
        "capture_layers": None,
        "draft_config": config_identity,
        "source_identity_format": "stat-v2",
        "target_model": ("reference", "org/target"),
        "torch_dtype": "bfloat16",
    }
    weights = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
    moments = {
        index: {
            "step": torch.tensor(float(step)),
            "exp_avg": torch.empty(weight.shape),
            "exp_avg_sq": torch.empty(weight.shape),
        }
        for index, weight in enumerate(weights)
    }
    return {
        "draft_state_dict": tensors,
        "global_step": step,
        "strategy": "eagle3",
        "specforge_model_provenance": tuple(sorted((record | provenance).items())),
        "replicated_optimizer_state": {
            "optimizer_state_dict": {"state": moments, "param_groups": [{"lr": 1e-4, "betas": (0.9, 0.999)}]},
            "fp32_params": [torch.empty(weight.shape) for weight in weights],
        },
    }


def write_step(draft, run: Path, step: int = 10, edit=lambda state: state, **provenance) -> Path:
    """Save one checkpoint of a run, and return its folder. The config is saved next to the run, as draft.json."""
    config_path = run.with_name("draft.json")
    folder = run / f"demo-step{step}"
    folder.mkdir(parents=True)
    config_path.write_text(json.dumps(draft.config, indent=2) + "\n")
    torch.save(edit(state_of(draft.tensors, config_path, step, **provenance)), folder / "training_state.pt")
    torch.save({"optimizer": None, "rng": {"torch": torch.get_rng_state()}}, folder / "training_state_rank0.pt")
    latest = run / "demo-latest"
    if os.path.lexists(latest):
        latest.unlink()
    latest.symlink_to(folder.name)
    return folder
