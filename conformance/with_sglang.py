"""SGLang's config, loader and draft model, on a CPU."""

import argparse
import sys
import tempfile
from types import SimpleNamespace

import absent
import torch
import worker
from inputs import LAYERS, POSITIONS, TOKENS, states
from transformers.utils import import_utils

worker.stay_on_loopback()
sys.modules["vllm"] = None  # as where SGLang alone is installed
# transformers remembers these answers, and so never takes the stand-in for the real thing.
import_utils.is_torchvision_available(), import_utils.is_torchvision_v2_available()
absent.pretend("sgl_kernel", "torchvision")

import sglang.srt.models.registry  # noqa: F401
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers import linear, parameter
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.model_runner_components import spec_aux_hidden_state as aux
from sglang.srt.model_loader.loader import get_model_loader
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

linear._is_cpu = parameter._is_cpu = False  # slice the weights as a GPU does
EAGLE3 = SpeculativeAlgorithm.from_string("EAGLE3")
PARSER = argparse.ArgumentParser()
ServerArgs.add_cli_args(PARSER)


def server_arguments(target: str, draft: str, command: list | None) -> ServerArgs:
    default = ["--model-path", target, "--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", draft]
    here = ["--device", "cpu", "--skip-tokenizer-init", "--host", "127.0.0.1"]
    arguments = ServerArgs.from_cli_args(PARSER.parse_args([*(command[2:] if command else default), *here]))
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0))
    return arguments


def load(config: ModelConfig):
    loader = get_model_loader(load_config=LoadConfig(), model_config=config)
    return SimpleNamespace(
        model=loader.load_model(model_config=config, device_config=DeviceConfig("cpu", 0)),
        model_config=config,
        load_config=LoadConfig(),
    )


def share_tables(draft, target):
    """The draft worker's own set-up, on a worker whose constructor would need a scheduler."""
    drafter = object.__new__(EagleDraftWorker)
    drafter.speculative_algorithm, drafter.draft_runner = EAGLE3, draft
    drafter.target_worker = SimpleNamespace(model_config=target.model_config, model_runner=target)
    drafter._share_target_embed_and_head()
    return drafter.hot_token_id


def step(target_path: str, draft_path: str, command: list | None) -> dict:
    arguments = server_arguments(target_path, draft_path, command)
    config = ModelConfig.from_server_args(arguments, model_path=target_path)
    draft_config = ModelConfig.from_server_args(
        arguments, model_path=draft_path, is_draft_model=True, context_length=config.context_len
    )
    wanted = aux.SpecAuxHiddenStateConfig()
    aux._resolve_eagle_aux_hidden_state(
        config=wanted, server_args=arguments, model_config=config, spec_algorithm=EAGLE3, is_draft_worker=False
    )
    store = f"file://{tempfile.mkdtemp()}/store"
    bootstrap._init_parallel_groups(backend="gloo", dist_init_method=store, server_args=arguments, gpu_id=0)
    bootstrap.init_layer_runtime(model_config=config)
    target, draft = load(config), load(draft_config)
    target.model.set_eagle3_layers_to_capture(wanted.eagle_aux_hidden_state_layer_ids)
    # The Llama class captures a state as it enters a layer.
    taps = [tap for tap in range(LAYERS) if tap in target.model.model.layers_to_capture]
    tokens = share_tables(draft, target)
    worker.use_plain_attention(draft.model)
    batch = SimpleNamespace(
        forward_mode=ForwardMode.EXTEND,
        spec_info=SimpleNamespace(hidden_states=states(taps).to(config.dtype)),
        mm_input_embeds=None,
        contains_mm_inputs=lambda: False,
        mrope_positions=POSITIONS.expand(3, -1),  # as SGLang gives them for text
    )
    normed, (carried,) = draft.model.model(TOKENS, POSITIONS, batch)
    logits = (normed @ draft.model.lm_head.weight.T)[:, : draft.model.logits_processor.vocab_size]
    return {
        "logits": logits,
        "carried": carried,
        "tokens": torch.arange(logits.shape[1]) if tokens is None else tokens,
        "taps": taps,
    }


if __name__ == "__main__":
    worker.serve(step)
