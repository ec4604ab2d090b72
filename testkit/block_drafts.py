"""Build tiny DFlash and DSpark drafts for the 12-layer target in engine_cases.py, in each trainer's format.

The shapes are written out here, and do not come from the tensor table, so that the tests check that table.
"""

import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from eagle3_spec.runtime import load_draft
from eagle3_spec.spec.paths import ABSENT, replaced
from testkit import ROOT
from testkit.engine_cases import EMBEDDING, HEAD, TARGET, TARGET_TABLES

GOLDEN_BLOCKS = ROOT / "tests/data/golden-blocks"
TAPS = [2, 6, 10]
MASK_TOKEN = 255
LAYER = {
    **{"model_type": "qwen3", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 256},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "hidden_act": "silu", "rms_norm_eps": 1e-5},
    **{"layer_types": ["full_attention"] * 2, "max_position_embeddings": TARGET["max_position_embeddings"]},
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
}
HEADS = {
    "markov_rank": 16,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
_IDS = [tap - 1 for tap in TAPS]
_STANDARD = LAYER | {"dtype": "bfloat16", "block_size": 6, "num_target_layers": 12}
_OPTIONS = {"mask_token_id": MASK_TOKEN, "target_layer_ids": _IDS}


def _speculators(algorithm: str, architecture: str, tokens: int) -> dict:
    settings = {"algorithm": algorithm, "proposal_methods": [{"speculative_tokens": tokens}]}
    return {
        **{"architectures": [architecture], "speculators_model_type": algorithm, "speculators_version": "0.9.0"},
        "speculators_config": settings | {"verifier": {"name_or_path": "example/target"}},
        **{"aux_hidden_state_layer_ids": TAPS, "block_size": 6, "mask_token_id": MASK_TOKEN, "draft_vocab_size": 256},
        **{"sample_from_anchor": algorithm == "dspark", "sliding_window_non_causal": False, "dtype": "bfloat16"},
        "transformer_layer_config": LAYER | {"layer_types": ["sliding_attention"] * 2, **sliding_window(2048)},
    }


def sliding_window(size: int) -> dict:
    return {"use_sliding_window": True, "sliding_window": size}


_DEEPSPEC = _STANDARD | _OPTIONS | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}
CONFIGS = {
    "specforge-dflash": _STANDARD | {"architectures": ["DFlashDraftModel"], "dflash_config": _OPTIONS},
    "specforge-dspark": _STANDARD | {"architectures": ["DSparkDraftModel"], "dflash_config": _OPTIONS | HEADS},
    "speculators-dflash": _speculators("dflash", "DFlashDraftModel", 5),
    "speculators-dspark": _speculators("dspark", "DSparkDraftModel", 6) | HEADS,
    "deepspec-dflash": _DEEPSPEC | {"markov_rank": 0, "enable_confidence_head": False},
    "deepspec-dspark": _DEEPSPEC | HEADS,
    "transformers-dflash": {key: value for key, value in (_STANDARD | _OPTIONS).items() if key != "vocab_size"}
    | {"architectures": ["MuseGlimmerAssistantModel"], "model_type": "muse_glimmer_assistant"}
    | {"layer_types": ["sliding_attention"] * 2, "sliding_window": 2048},
}
"""The config that each trainer writes for each algorithm, with that trainer's usual settings."""


def _shapes(config: dict) -> dict[str, tuple[int, ...]]:
    keys = config.get("transformer_layer_config", {}) | config | (config.get("dflash_config") or {})
    hidden, inner, head = keys["hidden_size"], keys["intermediate_size"], keys["head_dim"]
    queries, kv = keys["num_attention_heads"] * head, keys["num_key_value_heads"] * head
    vocab = keys.get("vocab_size", 256)
    draft_vocab = keys.get("draft_vocab_size", vocab)
    taps = len(keys.get("target_layer_ids") or keys["aux_hidden_state_layer_ids"])
    shapes = {"fc.weight": (hidden, taps * hidden), "hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    attention = {"q": (queries, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, queries)}
    in_layer = {f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()}
    if keys.get("attention_bias"):
        in_layer |= {f"self_attn.{name}_proj.bias": shape[:1] for name, shape in attention.items()}
    in_layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    in_layer |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    in_layer |= {f"mlp.{name}_proj.weight": (inner, hidden) for name in ("gate", "up")}
    in_layer["mlp.down_proj.weight"] = (hidden, inner)
    for index in range(keys["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in in_layer.items()}
    linear = {}
    if rank := keys.get("markov_rank", 0):
        shapes |= {"markov_head.markov_w1.weight": (vocab, rank), "markov_head.markov_w2.weight": (draft_vocab, rank)}
        linear = {
            "gated": {"markov_head.gate_proj": (rank, hidden + rank)},
            "rnn": {"markov_head.joint_proj": (3 * rank, 2 * rank + hidden)},
        }.get(keys.get("markov_head_type"), {})
    if keys.get("enable_confidence_head"):
        linear["confidence_head.proj"] = (1, hidden + rank * keys.get("confidence_head_with_markov", False))
    for module, shape in linear.items():
        shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
    return shapes


def random_tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    return (1 + 0.2 * values if "norm" in name else values * shape[-1] ** -0.5).bfloat16()


def tensors_for(config: dict) -> dict[str, torch.Tensor]:
    """Return seeded random weights, under the names that the config's trainer saves."""
    tensors = {name: random_tensor(name, shape) for name, shape in _shapes(config).items()}
    if "num_anchors" in config:  # DeepSpec saves its frozen copies of the target's tables
        tensors |= {EMBEDDING: TARGET_TABLES[f"model.{EMBEDDING}"], HEAD: TARGET_TABLES[HEAD]}
    if (size := config.get("draft_vocab_size", 256)) < 256:
        tokens = 2 * torch.arange(size)
        tensors |= {HEAD: TARGET_TABLES[HEAD][tokens], "d2t": tokens - torch.arange(size)}
        tensors["t2d"] = torch.isin(torch.arange(256), tokens)
    if config.get("model_type") == "muse_glimmer_assistant":
        tensors["encoder.fc.weight"] = tensors.pop("fc.weight")
        tensors["encoder.output_norm_enc.weight"] = tensors.pop("hidden_norm.weight")
    return tensors


@dataclass(frozen=True)
class BlockDraft:
    """A draft in memory. Each method returns a changed copy."""

    config: dict
    tensors: dict

    @classmethod
    def of(cls, trainer_format: str, changes: dict | None = None) -> "BlockDraft":
        """Return a draft in one of `CONFIGS`, whose tensors fit the changed config."""
        config = cls(CONFIGS[trainer_format], {}).edited(changes or {}).config
        return cls(config, tensors_for(config))

    @classmethod
    def load(cls, folder: Path) -> "BlockDraft":
        return cls(json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors"))

    def edited(self, changes: dict) -> "BlockDraft":
        """Change only the config. A dot separates the parts of a key, and the value ABSENT removes the key."""
        config = self.config
        for key, value in changes.items():
            config = replaced(config, tuple(key.split(".")), value)
        return replace(self, config=config)

    def with_tensors(self, changes: dict) -> "BlockDraft":
        """Add, replace or remove (ABSENT) tensors. A tuple is the shape of a new random tensor."""
        new = {
            name: random_tensor(name, value) if isinstance(value, tuple) else value for name, value in changes.items()
        }
        return replace(
            self, tensors={name: value for name, value in (self.tensors | new).items() if value is not ABSENT}
        )

    def prefixed(self, prefix: str, only: str = "") -> "BlockDraft":
        """Put a prefix on each tensor name that contains the text `only`."""
        return replace(self, tensors={(prefix * (only in name)) + name: value for name, value in self.tensors.items()})

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        tensors = {name: value.contiguous().clone() for name, value in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder


def golden_outputs(name: str, folder: Path | None = None, device: str = "cpu") -> dict[str, torch.Tensor]:
    """Run a golden draft, or a copy of it in `folder`, on its recorded inputs. The keys are those of the recording."""
    recorded = load_file(GOLDEN_BLOCKS / f"{name}.io.safetensors", device=device)
    model = load_draft(folder or GOLDEN_BLOCKS / name, device=device)
    hidden = model(recorded["context_states"], recorded["embedding"][recorded["block_ids"]], recorded["position_ids"])
    outputs = {"hidden": hidden, "logits": model.logits(hidden, recorded["head"])}
    if "prev_ids" in recorded:
        outputs["markov_logits"] = model.markov_logits(hidden, recorded["prev_ids"], recorded["head"])
        outputs["confidence_logits"] = model.confidence_logits(hidden, recorded["prev_ids"])
    return {key: tensor.cpu() for key, tensor in outputs.items()}
