"""The steps of the newest SGLang's start-up that come before it loads a model, and its stand-ins for kernels."""

import plain
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4LinearMethod
from sglang.srt.model_executor.model_runner_components import spec_aux_hidden_state as aux
from sglang.srt.models import gemma4_causal, qwen3_5, qwen3_next
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

for module in (gemma4_causal, qwen3_5, qwen3_next, compressed_tensors):  # take the plain path through these
    module._is_cpu = False
qwen3_5._fused_sigmoid_mul_cpu = lambda states, gate: states.mul_(gate.sigmoid().reshape_as(states))
compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
plain.dequantise_in_each_product(
    Fp8LinearMethod, ModelOptFp4LinearMethod, compressed_tensors.CompressedTensorsLinearMethod
)


def model_configs(arguments, job: dict):
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0))
    config = ModelConfig.from_server_args(arguments, model_path=job["target"])
    options = {"model_path": job["draft"], "is_draft_model": True, "context_length": config.context_len}
    return config, ModelConfig.from_server_args(arguments, **options)


def join_groups(arguments, config, store: str) -> None:
    bootstrap._init_parallel_groups(backend="gloo", dist_init_method=store, server_args=arguments, gpu_id=0)
    bootstrap.init_layer_runtime(model_config=config)


def aux_layer_ids(arguments, config, _):
    wanted, algorithm = aux.SpecAuxHiddenStateConfig(), SpeculativeAlgorithm.from_string("EAGLE3")
    aux._resolve_eagle_aux_hidden_state(
        config=wanted, server_args=arguments, model_config=config, spec_algorithm=algorithm, is_draft_worker=False
    )
    return wanted.eagle_aux_hidden_state_layer_ids
