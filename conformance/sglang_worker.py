"""The worker for SGLang. It runs the config, loader and model code of any known release on a CPU."""

import argparse
import importlib
import inspect
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from conformance import offline, stubs, worker
from conformance.stubs import replace_if_present
from conformance.torch_kernels import attend, replace_quantised_matmul, split_heads
from conformance.worker import POSITIONS, TARGET_LAYERS, TOKENS, aux_hidden_states

IS_OLDER_RELEASE = "OLDER_RELEASE" in os.environ


def stub_imports_of_older_releases() -> None:
    """Stub the imports that work in older releases only on a machine with a GPU."""
    from transformers.models.auto import image_processing_auto

    # Without torchvision, some versions of transformers reject the image processors that SGLang registers.
    processors = SimpleNamespace(register=lambda *_, **__: None)
    image_processing_auto.AutoImageProcessor = sys.modules["transformers"].AutoImageProcessor = processors
    importlib.import_module("transformers.processing_utils")  # this import can undo the line above
    sys.modules["transformers"].AutoImageProcessor = processors
    stubs.stub_module("sglang.srt.speculative.eagle_draft_extend_cuda_graph_runner")
    stubs.stub_module("sglang.jit_kernel.dsa.cutedsl_paged_mqa_logits")
    stubs.stub_packages("datasets")
    torch.library.register_fake = lambda *_, **__: lambda function: function
    # On a CPU, the oldest releases import two layers from vLLM. Redirect those imports to SGLang's own layers.
    sys.modules["vllm"] = ModuleType("vllm")
    stubs.stub_module("vllm._custom_ops")
    for name in ("layernorm", "activation"):
        module = sys.modules[f"vllm.model_executor.layers.{name}"] = ModuleType(name)
        module.__getattr__ = lambda member, name=name: getattr(sys.modules.get(f"sglang.srt.layers.{name}"), member)


offline.stay_on_loopback()
stubs.prepare_sglang()
if IS_OLDER_RELEASE:
    stub_imports_of_older_releases()

from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_loader.loader import get_model_loader
from sglang.srt.models import deepseek_v2, registry  # noqa: F401
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

# The model runner decides whether the draft gets the aux hidden states or only the final state. The runner does not run
# here, so search its source for the config key.
_RUNNER_FILES = Path(inspect.getfile(ForwardBatch)).parent.glob("**/*.py")
RUNNER_READS_USE_AUX = any('"use_aux_hidden_state"' in path.read_text() for path in _RUNNER_FILES)
EAGLE3 = SpeculativeAlgorithm.from_string("EAGLE3")
PARSER = argparse.ArgumentParser()
ServerArgs.add_cli_args(PARSER)


def torch_attention(self, q, k, v, *_, **__):
    # SGLang's window counts only the earlier positions, and ours includes the current one.
    window = self.sliding_window_size + 1 if self.sliding_window_size > 0 else None
    return attend(*split_heads(self.qk_head_dim, q, k), *split_heads(self.v_head_dim, v), self.scaling, window)


def get_rope_as_on_gpu(*arguments):
    """Call SGLang's general RoPE factory, because the one for CPUs supports only YaRN."""
    return importlib.import_module("sglang.srt.layers.rotary_embedding").get_rope(*arguments[:-1])


def join_mla_keys(self, k, rotary_key, _):
    return torch.cat([k, rotary_key.expand(-1, k.shape[1], -1)], -1)


def replace_kernels() -> None:
    """Replace the kernels that every release needs with plain torch."""
    for module in ("linear", "parameter"):  # slice the weights in the same way as on a GPU
        replace_if_present(f"sglang.srt.layers.{module}:_is_cpu", False)
    torch.cuda.synchronize = lambda: None
    RadixAttention.forward = torch_attention
    for module in ("rotary_embedding", "rotary_embedding.factory"):
        replace_if_present(f"sglang.srt.layers.{module}:get_rope_cpu", get_rope_as_on_gpu)
    # Make MLA use its code for a prefill, without a KV cache.
    mla = "sglang.srt.models.deepseek_v2:DeepseekV2AttentionMLA"
    replace_if_present(f"{mla}.dispatch_attn_forward_method", lambda *_: deepseek_v2.AttnForwardMethod.MHA)
    replace_if_present(f"{mla}._set_mla_kv_buffer", lambda *_: None)
    replace_if_present(f"{mla}._concat_and_cast_mha_k", join_mla_keys)
    replace_if_present(
        "sglang.srt.models.deepseek_common.attention_forward_methods.forward_mha:get_attn_backend",
        lambda: SimpleNamespace(resolve=lambda _: None),
    )


def replace_kernels_of_newest_release() -> None:
    """Replace the kernels for quantised drafts and for other target families. Only the newest release runs those."""
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
    from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4LinearMethod
    from sglang.srt.models import gemma4_causal, qwen3_5, qwen3_next

    for module in (gemma4_causal, qwen3_5, qwen3_next, compressed_tensors):  # avoid their native CPU kernels
        module._is_cpu = False
    qwen3_5._fused_sigmoid_mul_cpu = lambda states, gate: states.mul_(gate.sigmoid().reshape_as(states))
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    replace_quantised_matmul(Fp8LinearMethod, ModelOptFp4LinearMethod, compressed_tensors.CompressedTensorsLinearMethod)


def configure(job: dict, *flags: str) -> tuple[ServerArgs, ModelConfig, ModelConfig]:
    """Parse the job's command with SGLang's own parser. Return the arguments, the target's config and the draft's."""
    from sglang.srt import server_args

    if job["command"]:
        words = job["command"][2:]  # without `sglang serve`
    else:
        words = ["--model-path", job["target"], "--speculative-algorithm", "EAGLE3"]
        words += ["--speculative-draft-model-path", job["draft"]]
    parsed = PARSER.parse_args([*words, "--skip-tokenizer-init", "--host=127.0.0.1", *flags])
    arguments = ServerArgs.from_cli_args(parsed)
    context = sys.modules.get("sglang.srt.runtime_context")
    if hasattr(context, "SpawnRanks"):
        context.publish(arguments, role="scheduler", ranks=context.SpawnRanks(world_rank=0, gpu_id=0))
    else:
        server_args.set_global_server_args_for_scheduler(arguments)
    target_config = ModelConfig.from_server_args(arguments, model_path=job["target"])
    # SGLang gives the draft the target's context length. How it does that depends on the release.
    draft_options = {"model_path": job["draft"], "is_draft_model": True}
    if "context_length" in inspect.signature(ModelConfig.from_server_args).parameters:
        draft_options["context_length"] = target_config.context_len
    else:
        vars(arguments)["context_length"] = target_config.context_len
    return arguments, target_config, ModelConfig.from_server_args(arguments, **draft_options)


def init_process_groups(arguments: ServerArgs, config: ModelConfig) -> None:
    """Set up SGLang's distributed state for a single process."""
    from sglang.srt import distributed
    from sglang.srt.layers import dp_attention

    store = f"file://{tempfile.mkdtemp()}/store"
    if hasattr(dp_attention, "initialize_dp_attention_flags"):
        from sglang.srt.distributed import bootstrap

        bootstrap._init_parallel_groups(backend="gloo", dist_init_method=store, server_args=arguments, gpu_id=0)
        bootstrap.init_layer_runtime(model_config=config)
    else:
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel()
        dp_attention.initialize_dp_attention(arguments, config)


def eagle_config_of(draft_config: ModelConfig) -> dict:
    return getattr(draft_config.hf_config, "eagle_config", None) or {}


def aux_layer_ids(arguments: ServerArgs, target_config: ModelConfig, draft_config: ModelConfig):
    """Return the aux layer ids that SGLang passes to the target."""
    if IS_OLDER_RELEASE:  # these read the ids inside the model runner, which cannot run here
        return eagle_config_of(draft_config).get("eagle_aux_hidden_state_layer_ids")
    from sglang.srt.model_executor.model_runner_components import spec_aux_hidden_state

    resolved = spec_aux_hidden_state.SpecAuxHiddenStateConfig()
    spec_aux_hidden_state._resolve_eagle_aux_hidden_state(
        config=resolved, server_args=arguments, model_config=target_config, spec_algorithm=EAGLE3, is_draft_worker=False
    )
    return resolved.eagle_aux_hidden_state_layer_ids


def load_model(config: ModelConfig, load_format: str = "auto") -> SimpleNamespace:
    """Load a model, and return it in an object that can replace a model runner."""
    load_config = LoadConfig(load_format=load_format)
    loader = get_model_loader(load_config=load_config, model_config=config)
    model = loader.load_model(model_config=config, device_config=DeviceConfig("cpu", 0))
    return SimpleNamespace(model=model, model_config=config, load_config=load_config)


def load_target(arguments: ServerArgs, config: ModelConfig, draft_config: ModelConfig, load_format: str = "auto"):
    init_process_groups(arguments, config)
    target = load_model(config, load_format)
    target.model.set_eagle3_layers_to_capture(aux_layer_ids(arguments, config, draft_config))
    return target


def share_embedding_and_head(draft, target):
    """Let SGLang give the draft the target's embedding and lm_head. Return the target id of each draft token."""
    draft_worker = object.__new__(EagleDraftWorker)  # its constructor would need a scheduler
    draft_worker.speculative_algorithm = EAGLE3
    draft_worker.draft_runner = draft
    draft_worker.hot_token_id = None
    draft_worker.target_worker = SimpleNamespace(model_config=target.model_config, model_runner=target)
    share = getattr(draft_worker, "_share_target_embed_and_head", None) or draft_worker.init_lm_head
    share()
    return draft_worker.hot_token_id


def prefill_batch(**fields) -> ForwardBatch:
    """Return a batch with one text-only request."""
    return ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=1,
        input_ids=TOKENS,
        positions=POSITIONS,
        mrope_positions=POSITIONS.expand(3, -1),
        seq_lens=torch.tensor([len(TOKENS)]),
        seq_lens_sum=len(TOKENS),
        req_pool_indices=None,
        out_cache_loc=None,
        **fields,
    )


def run_draft_step(job: dict) -> dict:
    arguments, target_config, draft_config = configure(job, "--device=cpu")
    target = load_target(arguments, target_config, draft_config, "dummy" if worker.has_random_target(job) else "auto")
    if worker.has_random_target(job):
        worker.set_embedding(target.model, job)
    draft = load_model(draft_config)
    # The Llama and DeepSeek classes capture the input of each listed layer, so a layer's index is its tap.
    decoder = next(module for module in target.model.modules() if hasattr(module, "layers_to_capture"))
    taps = [tap for tap in range(TARGET_LAYERS) if tap in decoder.layers_to_capture]
    tokens = share_embedding_and_head(draft, target)
    uses_aux_states = not RUNNER_READS_USE_AUX or eagle_config_of(draft_config).get("use_aux_hidden_state", True)
    states = aux_hidden_states(taps if uses_aux_states else taps[-1:]).to(target_config.dtype)
    batch = prefill_batch(spec_info=SimpleNamespace(hidden_states=states))
    normed, (next_hidden,) = draft.model.model(TOKENS, POSITIONS, batch)
    processor = draft.model.logits_processor
    vocab_size = getattr(processor, "vocab_size", processor.config.vocab_size)
    logits = draft.model.lm_head.quant_method.apply(draft.model.lm_head, normed)[:, :vocab_size]
    logits *= processor.logit_scale or 1
    if tokens is None:
        tokens = torch.arange(logits.shape[1])
    return worker.step_verdict({"logits": logits, "next_hidden": next_hidden, "tokens": tokens, "taps": taps}, job)


def find_captured_taps(job: dict) -> dict:
    target = load_target(*configure(job, "--device=cpu", "--disable-radix-cache"), load_format="dummy").model
    worker.make_layers_count(target)
    decoder = next(module for module in target.modules() if getattr(module, "layers_to_capture", None))
    _, captured = decoder(TOKENS, POSITIONS, prefill_batch())
    return worker.capture_verdict(captured)


def pretend_gpu(gpu: dict) -> None:
    """Make SGLang's checks of the platform answer as on this GPU."""
    from sglang.srt import runtime_context

    true_checks = gpu["checks"].split()
    platform = dict.fromkeys(runtime_context._PLATFORM_PROBES, False) | dict.fromkeys(true_checks, True)
    major, minor = gpu["capability"]
    platform |= {"device_sm": 10 * major + minor, "device_capability": (major, minor)}
    torch.cuda.get_device_capability = lambda *_: (major, minor)
    runtime_context.override_platform(**platform).install()


def resolve_command(job: dict) -> dict:
    """Check that SGLang accepts the job's command on the job's GPU, and picks a usable dtype and attention backend."""
    from sglang.srt import runtime_context

    pretend_gpu(job["gpu"])
    _, target_config, draft_config = configure(job, "--device=cuda", "--mem-fraction-static=0.8")
    draft_backend = runtime_context.get_spec().speculative_draft_attention_backend
    backends = {draft_backend} if draft_backend else set(runtime_context.attention_backends())
    # No backend can be built on a CPU. The list of those that reject the draft comes from reading their source.
    is_mla = draft_config.attention_arch.name == "MLA"
    rejecting_backends = {"dsa", "dsv4", "trtllm_mha" if is_mla else "trtllm_mla"}
    fails = target_config.dtype != draft_config.dtype or backends & rejecting_backends
    return {"verdict": "fails" if fails else "ok", "backends": list(backends)}


if __name__ == "__main__":
    replace_kernels()
    if not IS_OLDER_RELEASE:
        replace_kernels_of_newest_release()
    tasks = {"drafts": run_draft_step, "families": find_captured_taps, "commands": resolve_command}
    if not IS_OLDER_RELEASE:
        from conformance import sglang_blocks

        this_worker = sys.modules[__name__]
        tasks["blocks"] = tasks["block-commands"] = partial(sglang_blocks.run_block, this_worker)
        tasks["block-keys"] = worker.with_traced_keys(tasks["blocks"])
        tasks["block-families"] = partial(sglang_blocks.find_captured_taps, this_worker)
    worker.main(tasks | {"init": run_draft_step})
