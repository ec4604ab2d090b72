"""Let SpecForge and speculators build and save a draft from the config of `init` and the map of `vocab`, and check it.

python -m conformance.trainers [specforge] [speculators]
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from specforge.algorithms.model_providers import resolve_eagle_capture_layers
from specforge.export.to_sglang import export_to_sglang
from specforge.modeling.auto import AutoDraftModel, AutoDraftModelConfig
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.train.cli import _build_from_config_only, parse_vocab_mappings
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from eagle3_spec import compare_checkpoints, draft_config, fix_checkpoint, validate_checkpoint, vocab_coverage
from eagle3_spec.runtime import load_draft
from eagle3_spec.spec.rope import amplitude, frequencies

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 12, "vocab_size": 512, "max_position_embeddings": 2048, "dtype": "bfloat16"}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 50000.0}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


class Case(NamedTuple):
    """A target, and the taps that its draft must end up with."""

    model_type: str
    settings: dict
    taps: list[int]
    pass_taps: bool = False
    """Whether to pass the taps to `init`. Otherwise they must be its default."""


CASES = {
    "llama": Case("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, [2, 6, 9]),
    "llama, 5 layers": Case("llama", {"num_hidden_layers": 5, "tie_word_embeddings": True}, [2, 3, 4]),
    "llama3 scaling": Case("llama", {"rope_parameters": LLAMA3}, [1, 4, 11], pass_taps=True),
    "linear scaling": Case("llama", {"rope_parameters": LINEAR}, [2, 6, 9]),
    "qwen3, YaRN": Case("qwen3", {"head_dim": 32, "rope_parameters": YARN}, [3, 5, 8], pass_taps=True),
    "qwen3, experts": Case("qwen3_moe", EXPERTS | {"head_dim": 16, "num_hidden_layers": 16}, [2, 8, 13]),
}
DRAFT_VOCAB_SIZE = 300
# The values for `init --set` that change a tensor. The drafts in tests/data/golden cover the other settings.
_SIZES_TO_SET = [{"intermediate_size": 80}, {"num_attention_heads": 8, "num_key_value_heads": 1}, {"head_dim": 32}]
SETTINGS = {
    "specforge": [*_SIZES_TO_SET, {"fc_norm": True}],
    "speculators": [
        *_SIZES_TO_SET,
        {"num_hidden_layers": 2, "sliding_window": 16},
        *({flag: True} for flag in ("fc_norm", "norm_before_fc", "qk_norm", "attention_bias", "mlp_bias")),
    ],
}
# The tokens of the text that `vocab` chooses a map from. With the 256 bytes, they fill the draft vocabulary.
WORDS = {f"word{token}": token for token in range(300, 476, 4)}


def write_map(target: Path, folder: Path) -> Path:
    """Give the target a tokenizer, and let `vocab` choose a map. Return the path of SpecForge's file."""
    names = {f"unused{token}": token for token in range(SIZES["vocab_size"]) if token not in WORDS.values()}
    names = {f"<0x{token - 3:02X}>" if 3 <= token < 259 else name: token for name, token in names.items()}
    tokenizer = Tokenizer(models.WordLevel(names | WORDS, "unused0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(target / "tokenizer.json"))
    (folder / "text.txt").write_text("\n".join(WORDS))
    vocab_coverage(target=target, texts=folder / "text.txt", sizes=DRAFT_VOCAB_SIZE, output=folder / "map.pt")
    return folder / "map.pt"


def with_specforge(config: Path, vocab_map: Path, target: Path, out: Path):
    """Build a draft and export it to `out`. Return the module, its taps and its RoPE cosines."""
    parsed = AutoDraftModelConfig.from_file(str(config))
    module = AutoDraftModel.from_config(parsed, torch_dtype=torch.bfloat16)
    module.load_embedding(str(target))
    module.load_vocab_mapping(str(vocab_map))
    state = out.with_suffix(".pt")
    torch.save({"strategy": "eagle3", "draft_state_dict": module.state_dict()}, state)
    export_to_sglang(str(state), str(config), str(out))
    run = SimpleNamespace(model=SimpleNamespace(aux_hidden_state_layer_ids=None))
    ids = resolve_eagle_capture_layers(run, parsed, AutoConfig.from_pretrained(target))
    cosines = module.midlayer.self_attn.rotary_emb(torch.zeros(1), seq_len=64)[0]
    return module, [index + 1 for index in ids], cosines  # SGLang 0.5.14 adds one for each of these targets


def with_speculators(config: Path, vocab_map: Path, target: Path, out: Path):
    """Do the same as `with_specforge`. speculators has no export command, so `fix` writes `out`."""
    paths = {f"{name}_path": str(vocab_map.with_suffix(f".{name}.npy")) for name in ("d2t", "t2d")}
    d2t, t2d, _ = parse_vocab_mappings(SimpleNamespace(**paths, draft_vocab_size=DRAFT_VOCAB_SIZE))
    module = _build_from_config_only(Eagle3DraftModel, str(config.parent), t2d, d2t, str(target))
    cosines = module.rotary_emb(torch.zeros(1), torch.arange(64)[None])[0]
    in_float32 = out.with_name("float32")
    module.save_pretrained(in_float32)  # this also writes the dtype float32 into the module's config
    validate_checkpoint(in_float32).raise_for_errors()
    checkpoint = out.with_name("checkpoint")
    module.to(torch.bfloat16).save_pretrained(checkpoint)
    torch.save({}, checkpoint / "optimizer_state_dict.pt")
    fix_checkpoint(checkpoint, out, target)
    assert compare_checkpoints(checkpoint, out).same
    return module, module.target_layer_ids, cosines


TRAINERS = {"specforge": with_specforge, "speculators": with_speculators}


def check(trainer: str, target: Path, case: Case, folder: Path) -> None:
    """Check that the trainer's draft is valid, and has the taps and the RoPE that the config from `init` sets."""
    config = folder / "init" / "config.json"
    config.parent.mkdir(parents=True)
    taps = case.taps if case.pass_taps else None
    config.write_text(json.dumps(draft_config(target, trainer=trainer, draft_vocab_size=DRAFT_VOCAB_SIZE, taps=taps)))
    out = folder / "release"
    module, trained_taps, cosines = TRAINERS[trainer](config, write_map(target, folder), target, out)
    options = {"target": target, "depth": "forward", "device": "cpu"}
    validate_checkpoint(module.config, weights=module, **options).raise_for_errors()
    report = validate_checkpoint(out, engines=["sglang", "vllm"], fail_on="warning", **options)
    report.raise_for_errors()
    assert [trained_taps, *(verdict.taps for verdict in report.engines.values())] == [case.taps] * 3
    assert compare_checkpoints(config, out).config == []
    released = load_draft(out)
    assert released.target_ids(torch.arange(DRAFT_VOCAB_SIZE)).tolist() == [*range(3, 259), *WORDS.values()]
    spec = released.spec
    angles = torch.arange(64)[:, None] * torch.tensor(frequencies(spec.rope, spec.head_dim, 64)).repeat(2)
    torch.testing.assert_close(cosines.float().squeeze(), angles.cos() * amplitude(spec.rope), atol=0.01, rtol=0)


def check_setting(trainer: str, target: Path, setting: dict, folder: Path) -> None:
    """Check that the trainer builds the tensors that a config with this `--set` value describes."""
    config = folder / "config.json"
    folder.mkdir()
    config.write_text(json.dumps(draft_config(target, trainer=trainer, draft_vocab_size=512, settings=setting)))
    if trainer == "specforge":
        module = AutoDraftModel.from_config(AutoDraftModelConfig.from_file(str(config)))
    else:
        module = _build_from_config_only(Eagle3DraftModel, str(folder), None, None, str(target))
    validate_checkpoint(config, weights=module, depth="structure").raise_for_errors()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", category=UserWarning, module="__main__")  # the cautions of draft_config
    torch.manual_seed(0)
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(case.model_type, **SIZES | case.settings))
            target = Path(scratch, "target")
            model.save_pretrained(target)
            for trainer in [name for name in TRAINERS if name in sys.argv] or TRAINERS:
                check(trainer, target, case, Path(scratch, trainer))
                print(f"{name}: {trainer} agrees", flush=True)
                if name == "llama":
                    for number, setting in enumerate(SETTINGS[trainer]):
                        check_setting(trainer, target, setting, Path(scratch, f"{trainer}-{number}"))
                    print(f"{trainer} builds each of {len(SETTINGS[trainer])} settings", flush=True)
