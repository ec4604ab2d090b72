"""The same steps as newest_sglang.py, for older releases. They have these steps inside their model runner."""

import importlib
import inspect
import sys
from types import ModuleType, SimpleNamespace

import absent
import torch


def allow_import() -> None:
    """Stub the imports that these releases can satisfy only on a machine with a GPU."""
    from transformers.models.auto import image_processing_auto

    # Without torchvision, some versions of transformers refuse the image processors that SGLang registers.
    stand_in = SimpleNamespace(register=lambda *_, **__: None)
    image_processing_auto.AutoImageProcessor = sys.modules["transformers"].AutoImageProcessor = stand_in
    importlib.import_module("transformers.processing_utils")
    sys.modules["transformers"].AutoImageProcessor = stand_in
    absent.skip_module("sglang.srt.speculative.eagle_draft_extend_cuda_graph_runner")
    absent.skip_module("sglang.jit_kernel.dsa.cutedsl_paged_mqa_logits")
    absent.pretend("datasets")
    torch.library.register_fake = lambda *_, **__: lambda function: function
    # On a CPU the oldest releases borrow two layers from vLLM. Redirect those imports to SGLang's own layers.
    sys.modules["vllm"] = ModuleType("vllm")
    absent.skip_module("vllm._custom_ops")
    for name in ("layernorm", "activation"):
        module = sys.modules[f"vllm.model_executor.layers.{name}"] = ModuleType(name)
        module.__getattr__ = lambda member, name=name: getattr(sys.modules.get(f"sglang.srt.layers.{name}"), member)


def model_configs(arguments, job: dict):
    from sglang.srt import server_args
    from sglang.srt.configs.model_config import ModelConfig

    if ranks := getattr(sys.modules.get("sglang.srt.runtime_context"), "SpawnRanks", None):
        sys.modules["sglang.srt.runtime_context"].publish(arguments, role="scheduler", ranks=ranks(0, 0))
    else:
        server_args.set_global_server_args_for_scheduler(arguments)
    config = ModelConfig.from_server_args(arguments, model_path=job["target"])
    # The draft worker gives the draft the target's context, in one of these two ways.
    options = {"model_path": job["draft"], "is_draft_model": True}
    if "context_length" in inspect.signature(ModelConfig.from_server_args).parameters:
        options["context_length"] = config.context_len
    else:
        vars(arguments)["context_length"] = config.context_len
    return config, ModelConfig.from_server_args(arguments, **options)


def join_groups(arguments, config, store: str) -> None:
    from sglang.srt import distributed
    from sglang.srt.layers import dp_attention

    if hasattr(dp_attention, "initialize_dp_attention_flags"):
        bootstrap = importlib.import_module("sglang.srt.distributed.bootstrap")
        bootstrap._init_parallel_groups(backend="gloo", dist_init_method=store, server_args=arguments, gpu_id=0)
        bootstrap.init_layer_runtime(model_config=config)
        return
    distributed.init_distributed_environment(1, 0, store, 0, "gloo")
    distributed.initialize_model_parallel()
    dp_attention.initialize_dp_attention(arguments, config)


def aux_layer_ids(arguments, config, draft_config):
    return (getattr(draft_config.hf_config, "eagle_config", None) or {}).get("eagle_aux_hidden_state_layer_ids")
