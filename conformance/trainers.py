"""Let SpecForge and speculators build and save a draft from each config of `init`, and check what they made."""

import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from specforge.algorithms.model_providers import resolve_eagle_capture_layers
from specforge.export.to_sglang import export_to_sglang
from specforge.modeling.auto import AutoDraftModel, AutoDraftModelConfig
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.train.cli import _build_from_config_only
from transformers import AutoConfig, AutoModelForCausalLM

from eagle3_spec import compare_checkpoints, draft_config, fix_checkpoint, validate_checkpoint
from eagle3_spec.runtime import load_draft
from eagle3_spec.spec.rope import amplitude, frequencies

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 12, "vocab_size": 512, "max_position_embeddings": 2048, "dtype": "bfloat16"}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 50000.0}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# The target's type and settings, the taps that are asked for, and those that the draft must have.
CASES = {
    "llama": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, None, [2, 6, 9]),
    "llama, 5 layers": ("llama", {"num_hidden_layers": 5, "tie_word_embeddings": True}, None, [2, 3, 4]),
    "llama3 scaling": ("llama", {"rope_parameters": LLAMA3}, [1, 4, 11], [1, 4, 11]),
    "linear scaling": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
        None,
        [2, 6, 9],
    ),
    "qwen3, YaRN": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}, [3, 5, 8], [3, 5, 8]),
    "qwen3, experts": ("qwen3_moe", EXPERTS | {"head_dim": 16, "num_hidden_layers": 16}, None, [2, 8, 13]),
}
KEPT = torch.cat([torch.arange(64), torch.arange(64) * 5 + 70])
MAPS = {"d2t": KEPT - torch.arange(len(KEPT)), "t2d": torch.zeros(512, dtype=torch.bool).index_fill(0, KEPT, True)}


def with_specforge(config: Path, target: Path, out: Path):
    """The module, its taps, and its RoPE's cosines."""
    parsed = AutoDraftModelConfig.from_file(str(config))
    module = AutoDraftModel.from_config(parsed, torch_dtype=torch.bfloat16)
    module.load_embedding(str(target))
    module.load_state_dict(MAPS, strict=False)
    torch.save({"strategy": "eagle3", "draft_state_dict": module.state_dict()}, state := out.with_suffix(".pt"))
    export_to_sglang(str(state), str(config), str(out))
    run = SimpleNamespace(model=SimpleNamespace(aux_hidden_state_layer_ids=None))
    ids = resolve_eagle_capture_layers(run, parsed, AutoConfig.from_pretrained(target))
    cosines = module.midlayer.self_attn.rotary_emb(torch.zeros(1), seq_len=64)[0]
    return module, [index + 1 for index in ids], cosines  # SGLang 0.5.14 adds one for each of these targets


def with_speculators(config: Path, target: Path, out: Path):
    module = _build_from_config_only(Eagle3DraftModel, str(config.parent), MAPS["t2d"], MAPS["d2t"], str(target))
    cosines = module.rotary_emb(torch.zeros(1), torch.arange(64)[None])[0]
    module.save_pretrained(out.with_name("master"))  # in float32, which it then writes into the module's config
    validate_checkpoint(out.with_name("master")).raise_for_errors()
    module.to(torch.bfloat16).save_pretrained(out.with_name("saved"))
    torch.save({}, out.with_name("saved") / "optimizer_state_dict.pt")
    fix_checkpoint(out.with_name("saved"), out, target)
    assert compare_checkpoints(out.with_name("saved"), out).same
    return module, module.target_layer_ids, cosines


TRAINERS = {"specforge": with_specforge, "speculators": with_speculators}


def check(trainer: str, target: Path, asked, taps: list[int], folder: Path) -> None:
    (config := folder / "init" / "config.json").parent.mkdir(parents=True)
    config.write_text(json.dumps(draft_config(target, trainer=trainer, draft_vocab_size=len(KEPT), taps=asked)))
    module, trained_on, cosines = TRAINERS[trainer](config, target, out := folder / "release")
    options = {"target": target, "depth": "forward", "device": "cpu"}
    validate_checkpoint(module.config, weights=module, **options).raise_for_errors()
    report = validate_checkpoint(out, engines=["sglang", "vllm"], fail_on="warning", **options)
    report.raise_for_errors()
    assert [trained_on, *(verdict.taps for verdict in report.engines.values())] == [taps] * 3
    assert compare_checkpoints(config, out).config == []
    spec = load_draft(out).spec
    angles = torch.arange(64)[:, None] * torch.tensor(frequencies(spec.rope, spec.head_dim, 64)).repeat(2)
    torch.testing.assert_close(cosines.float().squeeze(), angles.cos() * amplitude(spec.rope), atol=0.01, rtol=0)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, (kind, settings, asked, taps) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | settings))
            model.save_pretrained(target := Path(scratch, "target"))
            for trainer in sys.argv[1:] or TRAINERS:
                check(trainer, target, asked, taps, Path(scratch, trainer))
                print(f"{name}: {trainer} agrees", flush=True)
