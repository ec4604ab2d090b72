"""How the releases of vLLM that have the V1 model runner choose the taps and load the draft."""

from types import SimpleNamespace

import torch
from vllm.v1.spec_decode.eagle import EagleProposer
from vllm.v1.worker.gpu_model_runner import GPUModelRunner


def choose_taps(target, speculative_config) -> None:
    runner = SimpleNamespace(speculative_config=speculative_config)
    from_config = getattr(GPUModelRunner, "_get_eagle3_aux_layers_from_config", lambda _: None)
    default = getattr(target, "get_eagle3_default_aux_hidden_state_layers", None)
    target.set_aux_hidden_state_layers(from_config(runner) or (default or target.get_eagle3_aux_hidden_state_layers)())


def load_draft(target, config):
    proposer = EagleProposer(config, torch.device("cpu"))
    proposer.load_model(target)
    return proposer.model


class PlainMLA(torch.nn.Module):
    """In place of vLLM's MLAAttention, which these releases refuse to build on a CPU. Its `forward` is set later."""

    def __init__(self, num_heads, scale, qk_nope_head_dim, v_head_dim, kv_b_proj, **_) -> None:
        super().__init__()
        self.num_heads, self.scale = num_heads, scale
        self.qk_nope_head_dim, self.v_head_dim, self.kv_b_proj = qk_nope_head_dim, v_head_dim, kv_b_proj
