"""vLLM's config, loader and draft model, on a CPU."""

import tempfile
from unittest import mock

import torch
import worker
from inputs import POSITIONS, TOKENS, states

worker.stay_on_loopback()

import vllm.model_executor.models.llama_eagle3
import vllm.model_executor.models.transformers  # noqa: F401
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.model_loader import get_model
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model


def keep_weights_unpacked(layer, remove_weight) -> None:
    layer.cpu_linear = torch.nn.functional.linear


layer_utils.dispatch_cpu_unquantized_gemm = keep_weights_unpacked
torch.accelerator.empty_cache = lambda: None
PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())


def configure(target: str, draft: str, command: list | None):
    if command:
        arguments = EngineArgs.from_cli_args(PARSER.parse_args(["--model", *command[2:]]))
        settings = arguments.speculative_config
    else:
        settings = {"method": "eagle3", "model": draft, "num_speculative_tokens": 3}
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # the CPU platform asks for it, though no kernel runs
        return EngineArgs(model=target, speculative_config=settings, **options).create_engine_config()


def step(target_path: str, draft_path: str, command: list | None) -> dict:
    config = configure(target_path, draft_path, command)
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        target = get_model(vllm_config=config)
        set_eagle3_aux_hidden_state_layers(target, config.speculative_config)
        draft = load_eagle_model(target, config)
        worker.use_plain_attention(draft)
        taps = sorted(set(target.aux_hidden_state_layers))
        normed, carried = draft(TOKENS, POSITIONS, draft.combine_hidden_states(states(taps)))
        draft.compute_logits(normed)  # it raises on a map that leaves the vocabulary
        logits, offsets = draft.logits_processor(draft.lm_head, normed), draft.draft_id_to_target_id
        tokens = torch.arange(logits.shape[1]) + (0 if offsets is None else offsets)
        return {"logits": logits, "carried": carried, "tokens": tokens, "taps": taps}


if __name__ == "__main__":
    worker.serve(step)
