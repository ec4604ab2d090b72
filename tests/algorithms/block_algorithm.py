"""A second algorithm in one file. It has DFlash's layers, and reads only the config that SpecForge writes."""

from dataclasses import dataclass

import torch
from torch import nn

from eagle3_spec.algorithms.base import Algorithm
from eagle3_spec.rules.families import config as config_rules
from eagle3_spec.rules.registry import Problem, Rule
from eagle3_spec.runtime.attention import Cache, Context, GroupedAttention, Rotation
from eagle3_spec.runtime.layers import MLP, RMSNorm
from eagle3_spec.runtime.proposer import Proposer
from eagle3_spec.spec.config import fields
from eagle3_spec.spec.config.formats import TrainerFormat
from eagle3_spec.spec.config.models import DraftConfig
from eagle3_spec.spec.config.parse import parse_config
from eagle3_spec.spec.draft import DraftSpec, shifted
from eagle3_spec.spec.normalise import decoder_fields
from eagle3_spec.spec.paths import lookup
from eagle3_spec.spec.settings import setting
from eagle3_spec.spec.tensor_names import TensorNames
from eagle3_spec.spec.tensors import table

IDS = ("dflash_config", "target_layer_ids")


class BlockConfig(DraftConfig):
    block_size: fields.Size


@dataclass(frozen=True, kw_only=True)
class BlockSpec(DraftSpec):
    tap_count_field = "target_states"

    target_states: int
    block_size: int = setting(16, "block_size")


class BlockNames(TensorNames):
    own_roots = own_modules = ("hidden_norm",)


class BlockLayer(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.self_attn = GroupedAttention(spec, spec.hidden_size, False)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.mlp = MLP(spec)

    def forward(self, context, block, attention):
        rows = torch.cat([context, self.input_layernorm(block)], 1)
        block = block + self.self_attn(rows, attention)[:, context.shape[1] :]
        return block + self.mlp(self.post_attention_layernorm(block))


class BlockDraft(Proposer):
    def __init__(self, spec, stored):
        super().__init__(spec, stored)
        self.fc = nn.Linear(spec.input_width, spec.hidden_size, bias=False)
        self.hidden_norm = RMSNorm(spec.hidden_size, spec.rms_norm_eps)
        self.layers = nn.ModuleList(BlockLayer(spec) for _ in range(spec.num_hidden_layers))

    def propose(self, embed, tokens, target_states, head, steps):
        context = self.hidden_norm(self.fc(target_states))
        block = embed([tokens[-1]] + [0] * steps)
        length = context.shape[1] + block.shape[1]
        rotation = Rotation(self.spec.rope, self.spec.rotary_width, torch.arange(length), length)
        for index, layer in enumerate(self.layers):
            block = layer(
                context, block, Context(index, Cache(), rotation, torch.ones(length, length, dtype=torch.bool))
            )
        yield self.logits(self.norm(block), head)[0].float(), block


@Rule("block-size", config_rules.FAMILY, "error", "config")
def block_size(run):
    """A block has room for the anchor and one draft token."""
    if run.draft.from_config.block_size < 2:
        yield Problem("block_size is 1.", "Set block_size to at least 2.", ("block_size",))


class Block(Algorithm):
    name = "block"
    title = "block-drafting"
    spec_class = BlockSpec
    formats = (TrainerFormat("block", "Block", lambda config: True, BlockConfig, IDS),)
    names = BlockNames()
    classes = {"qwen3": "DFlashDraftModel"}  # noqa: RUF012
    taps_key = IDS
    rules = (block_size,)

    def matches(self, config, tensors):
        return "dflash_config" in config

    def read_config(self, config):
        return parse_config(config, self.formats[0], {"architectures": ["DFlashDraftModel"], "block_size": 16})

    def build_spec(self, parsed, target):
        ids = tuple(lookup(parsed.data, IDS))
        shared = decoder_fields(parsed, BlockSpec, qk_norm=True, mla=False)
        return BlockSpec(**shared, algorithm=self, ids={IDS: ids}, taps=shifted(ids), target_states=len(ids))

    def tensors(self, spec, stored):
        hidden = table.dim_of(spec, "hidden_size")
        joined = table.dim_of(spec, "target_states") * table.dim_of(spec, "target_hidden_size")
        yield table.embedding_row(spec)
        yield table.Row(table.FC, (hidden, joined), "matrix", "fc", has_tap_blocks=True)
        yield table.norm_row("hidden_norm", hidden)
        for layer in (f"layers.{index}" for index in range(spec.num_hidden_layers)):
            yield table.norm_row(f"{layer}.input_layernorm", hidden)
            yield from table.attention_rows(spec, f"{layer}.self_attn", hidden, stored)
            yield table.norm_row(f"{layer}.post_attention_layernorm", hidden)
            yield from table.mlp_rows(spec, f"{layer}.mlp", stored)
        yield from table.output_rows(spec)

    def model(self, spec, stored):
        return BlockDraft(spec, stored)
