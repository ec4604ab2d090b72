"""SGLang's config, loader and draft model, on a CPU."""

import argparse
import importlib
import sys
import tempfile
from types import SimpleNamespace

import absent
import offline
import plain
import torch
import worker
from inputs import LAYERS, POSITIONS, TOKENS, states

offline.stay_on_loopback()
sys.modules["vllm"] = None  # as where SGLang alone is installed
absent.pretend("sgl_kernel", "torchvision")
torch.ops.sgl_kernel = importlib.import_module("sgl_kernel")  # Gemma 4 looks its kernels up when it is imported

import sglang.srt.models.registry  # noqa: F401
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers import linear, parameter
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4LinearMethod
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.model_runner_components import spec_aux_hidden_state as aux
from sglang.srt.model_loader.loader import get_model_loader
from sglang.srt.models import gemma4_causal, qwen3_next
from sglang.srt.models.deepseek_common.attention_forward_methods import AttnForwardMethod, forward_mha
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.eagle_worker_v2 import EagleDraftWorker
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

linear._is_cpu = parameter._is_cpu = False  # slice the weights as a GPU does
gemma4_causal._is_cpu = qwen3_next._is_cpu = False  # and take the plain path through these layers
torch.cuda.synchronize = lambda: None
factory.get_rope_cpu = lambda *values: factory.get_rope(*values[:-1])  # the CPU's own has only YaRN
EAGLE3 = SpeculativeAlgorithm.from_string("EAGLE3")
PARSER = argparse.ArgumentParser()
ServerArgs.add_cli_args(PARSER)


def plain_attention(self, q, k, v, *_, **__):
    """Its kernels take the window as the number of earlier positions."""
    window = self.sliding_window_size + 1 if self.sliding_window_size > 0 else None
    return plain.attend(
        *plain.by_head(self.qk_head_dim, q, k), *plain.by_head(self.v_head_dim, v), self.scaling, window
    )


RadixAttention.forward = plain_attention
plain.dequantise_in_each_product(
    Fp8LinearMethod, ModelOptFp4LinearMethod, compressed_tensors.CompressedTensorsLinearMethod
)
compressed_tensors._is_cpu = False
compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
# MLA takes its path for a prefill, without a cache.
DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: AttnForwardMethod.MHA
DeepseekV2AttentionMLA._set_mla_kv_buffer = lambda *_: None
DeepseekV2AttentionMLA._concat_and_cast_mha_k = lambda self, k, rotary, _: torch.cat(
    [k, rotary.expand(-1, k.shape[1], -1)], -1
)
forward_mha.get_attn_backend = lambda: SimpleNamespace(resolve=lambda _: None)


def configure(job: dict, *flags: str) -> tuple[ServerArgs, ModelConfig, ModelConfig]:
    """The job's command goes through SGLang's own parser. The result has the target's config and the draft's."""
    default = ["--model-path", job["target"], "--speculative-algorithm", "EAGLE3"]
    words = job["command"][2:] if job["command"] else [*default, "--speculative-draft-model-path", job["draft"]]
    arguments = ServerArgs.from_cli_args(
        PARSER.parse_args([*words, "--skip-tokenizer-init", "--host=127.0.0.1", *flags])
    )
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=0, gpu_id=0))
    config = ModelConfig.from_server_args(arguments, model_path=job["target"])
    options = {"model_path": job["draft"], "is_draft_model": True, "context_length": config.context_len}
    return arguments, config, ModelConfig.from_server_args(arguments, **options)


def load(config: ModelConfig, load_format: str = "auto"):
    load_config = LoadConfig(load_format=load_format)
    loader = get_model_loader(load_config=load_config, model_config=config)
    model = loader.load_model(model_config=config, device_config=DeviceConfig("cpu", 0))
    return SimpleNamespace(model=model, model_config=config, load_config=load_config)


def load_target(arguments: ServerArgs, config: ModelConfig, load_format: str = "auto"):
    wanted = aux.SpecAuxHiddenStateConfig()
    aux._resolve_eagle_aux_hidden_state(
        config=wanted, server_args=arguments, model_config=config, spec_algorithm=EAGLE3, is_draft_worker=False
    )
    store = f"file://{tempfile.mkdtemp()}/store"
    bootstrap._init_parallel_groups(backend="gloo", dist_init_method=store, server_args=arguments, gpu_id=0)
    bootstrap.init_layer_runtime(model_config=config)
    target = load(config, load_format)
    target.model.set_eagle3_layers_to_capture(wanted.eagle_aux_hidden_state_layer_ids)
    return target


def share_tables(draft, target):
    """The draft worker's own set-up, on a worker whose constructor would need a scheduler."""
    drafter = object.__new__(EagleDraftWorker)
    drafter.speculative_algorithm, drafter.draft_runner = EAGLE3, draft
    drafter.target_worker = SimpleNamespace(model_config=target.model_config, model_runner=target)
    drafter._share_target_embed_and_head()
    return drafter.hot_token_id


def batch(**values) -> ForwardBatch:
    """One prefill of text."""
    lengths = torch.tensor([len(TOKENS)])
    given = {"forward_mode": ForwardMode.EXTEND, "batch_size": 1, "input_ids": TOKENS, "positions": POSITIONS}
    given |= {"seq_lens": lengths, "seq_lens_sum": len(TOKENS), "req_pool_indices": None, "out_cache_loc": None}
    return ForwardBatch(**given, mrope_positions=POSITIONS.expand(3, -1), **values)


def draft_step(job: dict) -> dict:
    arguments, config, draft_config = configure(job, "--device=cpu")
    target, draft = load_target(arguments, config), load(draft_config)
    # The Llama class captures a state as it enters a layer.
    taps = [tap for tap in range(LAYERS) if tap in target.model.model.layers_to_capture]
    tokens = share_tables(draft, target)
    inputs = SimpleNamespace(hidden_states=states(taps).to(config.dtype))
    normed, (carried,) = draft.model.model(TOKENS, POSITIONS, batch(spec_info=inputs))
    processor = draft.model.logits_processor
    logits = draft.model.lm_head.quant_method.apply(draft.model.lm_head, normed)[:, : processor.vocab_size] * (
        processor.logit_scale or 1
    )
    tokens = torch.arange(logits.shape[1]) if tokens is None else tokens
    return worker.judged({"logits": logits, "carried": carried, "tokens": tokens, "taps": taps}, job)


def captured_taps(job: dict) -> dict:
    arguments, config, _ = configure(job, "--device=cpu", "--disable-radix-cache")
    model = load_target(arguments, config, "dummy").model
    plain.count_layers(model)
    decoder = next(part for part in model.modules() if getattr(part, "layers_to_capture", None))
    _, captured = decoder(TOKENS, POSITIONS, batch())
    return plain.judged_capture(captured)


def resolve_command(job: dict) -> dict:
    """Resolve the command as on this GPU. No backend is built: which ones refuse a draft was read in their source."""
    facts = dict.fromkeys(runtime_context._PLATFORM_PROBES, False) | dict.fromkeys(job["gpu"]["facts"].split(), True)
    major, minor = job["gpu"]["capability"]
    torch.cuda.get_device_capability = lambda *_: (major, minor)
    runtime_context.override_platform(**facts, device_sm=10 * major + minor, device_capability=(major, minor)).install()
    _, config, draft_config = configure(job, "--device=cuda", "--mem-fraction-static=0.8")
    chosen = runtime_context.get_spec().speculative_draft_attention_backend
    backends = {chosen} if chosen else {*runtime_context.attention_backends()}
    is_mla = draft_config.attention_arch.name == "MLA"
    refuse = {"dsa", "dsv4", "trtllm_mha" if is_mla else "trtllm_mla"}
    return {
        "verdict": "fails" if config.dtype != draft_config.dtype or backends & refuse else "ok",
        "backends": [*backends],
    }


if __name__ == "__main__":
    worker.serve(drafts=draft_step, families=captured_taps, commands=resolve_command)
