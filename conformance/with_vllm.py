"""vLLM's config, loader and draft model, on a CPU."""

import json
import tempfile
from contextlib import contextmanager
from unittest import mock

import absent
import offline
import plain
import torch
import worker
from inputs import POSITIONS, TOKENS, states

offline.stay_on_loopback()
absent.pretend("torchvision")

import vllm.model_executor.models.llama_eagle3
import vllm.model_executor.models.transformers  # noqa: F401
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.quantization import fp8, modelopt
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model


def keep_weights_unpacked(layer, remove_weight) -> None:
    layer.cpu_linear = torch.nn.functional.linear


layer_utils.dispatch_cpu_unquantized_gemm = keep_weights_unpacked
cpu_moe.cpu_prepack_moe_weight = lambda weight, *_: weight
registry._run_in_subprocess = lambda inspect: inspect()  # a new interpreter would lack the stand-ins
torch.accelerator.empty_cache = lambda: None
PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())


def configure(job: dict, **options):
    """The job's command goes through vLLM's own parser."""
    settings = {"method": "eagle3", "model": job["draft"], "num_speculative_tokens": 3}
    words = job["command"][2:] if job["command"] else [job["target"], "--speculative-config", json.dumps(settings)]
    arguments = EngineArgs.from_cli_args(
        PARSER.parse_args(["--model", *words, "--skip-tokenizer-init", "--enforce-eager"])
    )
    arguments.compilation_config.custom_ops = ["none"]
    vars(arguments).update(options)
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # the CPU platform asks for it, though no kernel runs
        return arguments.create_engine_config()


@contextmanager
def loaded_target(config):
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        target = get_model(vllm_config=config)
        set_eagle3_aux_hidden_state_layers(target, config.speculative_config)
        yield target


def plain_attention(self, q, k, v, **_):
    return plain.attend(*plain.by_head(self.head_size, q, k, v), window=self.sliding_window)


def plain_mla(self, q, latent, rotary_key, **_):
    both = self.kv_b_proj(latent)[0].view(len(q), self.num_heads, -1)
    k, v = both.split([self.qk_nope_head_dim, self.v_head_dim], -1)
    return plain.attend(q, torch.cat([k, rotary_key.expand(-1, self.num_heads, -1)], -1), v, self.scale)


Attention.forward, MLAAttention.forward = plain_attention, plain_mla
MLAAttention.process_weights_after_loading = lambda *_: None  # it prepares the kernel's form of kv_b_proj
plain.dequantise_in_each_product(
    fp8.Fp8LinearMethod, modelopt.ModelOptLinearMethod, compressed_tensors.CompressedTensorsLinearMethod
)
fp8.init_fp8_linear_kernel = modelopt.init_nvfp4_linear_kernel = modelopt.expose_input_quant_key = lambda *_, **__: None
compressed_tensors_wNa16.choose_mp_linear_kernel = lambda *_: lambda *_, **__: None


def draft_step(job: dict) -> dict:
    with loaded_target(config := configure(job)) as target:
        draft = load_eagle_model(target, config)
        taps = sorted(set(target.aux_hidden_state_layers))
        normed, carried = draft(TOKENS, POSITIONS, draft.combine_hidden_states(states(taps)))
        draft.compute_logits(normed)  # it raises on a map that leaves the vocabulary
        logits, offsets = draft.logits_processor(draft.lm_head, normed), draft.draft_id_to_target_id
        tokens = torch.arange(logits.shape[1]) + (0 if offsets is None else offsets)
        return worker.judged({"logits": logits, "carried": carried, "tokens": tokens, "taps": taps}, job)


def captured_taps(job: dict) -> dict:
    config = configure(job, load_format="dummy", language_model_only=True)
    with loaded_target(config) as target, set_forward_context(None, config):
        plain.count_layers(target)
        _, captured = target(input_ids=TOKENS, positions=POSITIONS, intermediate_tensors=None)
        return plain.judged_capture(captured)


def resolve_command(job: dict) -> dict:
    config = configure(job, enable_prefix_caching=False).speculative_config  # a CPU lacks it for some hybrids
    return {"verdict": "ok" if (config.method, config.model) == ("eagle3", job["draft"]) else "degrades"}


if __name__ == "__main__":
    worker.serve(drafts=draft_step, families=captured_taps, commands=resolve_command)
