"""The worker for vLLM. It runs the config, loader and model code of any known release on a CPU."""

import copy
import importlib.util
import json
import os
import tempfile
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from conformance import offline, stubs, worker
from conformance.stubs import replace_if_present
from conformance.torch_kernels import attend, replace_quantised_matmul, split_heads
from conformance.worker import POSITIONS, TOKENS, aux_hidden_states

offline.stay_on_loopback()
torch._C._cpu._is_avx512_supported = lambda: False  # one release calls this, and our version of torch lacks it
stubs.stub_module("vllm.v1.spec_decode.ngram_proposer")
stubs.prepare_vllm()
replace_if_present("vllm.utils.torch_utils:PIN_MEMORY", False)

from vllm import distributed
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.engine import arg_utils
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import llama, llama_eagle3, registry  # noqa: F401

# Older releases load a draft through the V1 model runner. The newest ones have only the V2 runner.
HAS_V1_RUNNER = importlib.util.find_spec("vllm.v1.spec_decode.eagle") is not None


def keep_weights_unpacked(layer, remove_weight) -> None:
    layer.cpu_linear = torch.nn.functional.linear


def torch_attention(self, q, k, v, **_):
    return attend(*split_heads(self.head_size, q, k, v), window=self.sliding_window)


class TorchMLA(torch.nn.Module):
    """A replacement for vLLM's MLAAttention, which the releases with the V1 runner cannot build on a CPU."""

    def __init__(self, num_heads, scale, qk_nope_head_dim, v_head_dim, kv_b_proj, **_) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.scale = scale
        self.qk_nope_head_dim = qk_nope_head_dim
        self.v_head_dim = v_head_dim
        self.kv_b_proj = kv_b_proj

    def forward(self, q, latent, rotary_key, **_):
        keys_and_values = self.kv_b_proj(latent)[0].view(len(q), self.num_heads, -1)
        k, v = keys_and_values.split([self.qk_nope_head_dim, self.v_head_dim], -1)
        return attend(q, torch.cat([k, rotary_key.expand(-1, self.num_heads, -1)], -1), v, self.scale)


def replace_quantisation_kernels() -> None:
    """Make the newest release multiply quantised matrices in plain torch."""
    from vllm.model_executor.layers.quantization import fp8, modelopt
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16

    def do_nothing(*_, **__):
        pass

    replace_quantised_matmul(
        fp8.Fp8LinearMethod, modelopt.ModelOptLinearMethod, compressed_tensors.CompressedTensorsLinearMethod
    )
    fp8.init_fp8_linear_kernel = modelopt.init_nvfp4_linear_kernel = modelopt.expose_input_quant_key = do_nothing
    compressed_tensors_wNa16.choose_mp_linear_kernel = lambda *_: do_nothing


_LAYERS = "vllm.model_executor.layers"
replace_if_present(f"{_LAYERS}.utils:dispatch_cpu_unquantized_gemm", keep_weights_unpacked)
replace_if_present(f"{_LAYERS}.fused_moe.experts.cpu_moe:cpu_prepack_moe_weight", lambda weight, *_: weight)
replace_if_present(f"{_LAYERS}.attention:MLAAttention.forward", TorchMLA.forward)
# This method converts kv_b_proj to the layout of the native kernel, which does not run here.
replace_if_present(f"{_LAYERS}.attention:MLAAttention.process_weights_after_loading", lambda *_: None)
replace_if_present("vllm.config.vllm:HAS_TRITON", True)  # so that vLLM chooses the same model runner as on a GPU
llama.Attention.forward = torch_attention
registry._run_in_subprocess = lambda inspect: inspect()  # a new interpreter would not have the stubs
torch.accelerator.empty_cache = lambda: None
torch.ops._C.silu_and_mul = None  # older releases look up this kernel, but never call it
PARSER = arg_utils.EngineArgs.add_cli_args(arg_utils.FlexibleArgumentParser())
SHARED_TARGETS = {}
if HAS_V1_RUNNER:
    from vllm.v1.spec_decode.eagle import EagleProposer
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    replace_if_present(f"{_LAYERS}.mla:MLAAttention", TorchMLA)
else:
    import vllm.model_executor.models.transformers  # noqa: F401
    from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model
if "OLDER_RELEASE" not in os.environ:
    replace_quantisation_kernels()


def configure(job: dict, **overrides):
    """Parse the job's command with vLLM's own parser, and return the engine's config."""
    if job["command"]:
        words = job["command"][2:]  # without `vllm serve`
    else:
        settings = {"method": "eagle3", "model": job["draft"], "num_speculative_tokens": 3}
        words = [job["target"], "--speculative-config", json.dumps(settings)]
    parsed = PARSER.parse_args(["--model", *words, "--skip-tokenizer-init", "--enforce-eager"])
    arguments = arg_utils.EngineArgs.from_cli_args(parsed)
    arguments.compilation_config = copy.deepcopy(arguments.compilation_config)  # all jobs may share the default object
    arguments.compilation_config.custom_ops = ["none"]
    vars(arguments).update(overrides)
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # the CPU platform requires Triton, although no kernel runs
        return arguments.create_engine_config()


def load_target(config, is_random=False):
    if not distributed.model_parallel_is_initialized():
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
    return get_model(vllm_config=config, **({"load_config": LoadConfig(load_format="dummy")} if is_random else {}))


def uses_shared_target(job: dict) -> bool:
    return job["kind"] == "drafts" and not job["command"]


def load_shared_targets(jobs: list[dict]) -> None:
    """Load the target once for all draft jobs that use the default flags. Loading takes most of a job's time."""
    for target in {job["target"] for job in jobs if uses_shared_target(job)}:
        config = configure({"command": ["vllm", "serve", target]})
        with set_current_vllm_config(config):
            SHARED_TARGETS[target] = load_target(config)


@contextmanager
def target_with_taps(config, shared_target=None, is_random=False):
    """Yield the target, after telling it which hidden states to capture in the way that the model runner does."""
    with set_current_vllm_config(config):
        target = shared_target or load_target(config, is_random)
        set_taps = set_taps_as_v1_runner if HAS_V1_RUNNER else set_eagle3_aux_hidden_state_layers
        set_taps(target, config.speculative_config)
        yield target


def set_taps_as_v1_runner(target, speculative_config) -> None:
    runner = SimpleNamespace(speculative_config=speculative_config)
    taps_from_config = getattr(GPUModelRunner, "_get_eagle3_aux_layers_from_config", lambda _: None)
    taps = taps_from_config(runner)
    if not taps:
        default_taps = getattr(target, "get_eagle3_default_aux_hidden_state_layers", None)
        taps = (default_taps or target.get_eagle3_aux_hidden_state_layers)()
    target.set_aux_hidden_state_layers(taps)


def load_draft(target, config):
    if not HAS_V1_RUNNER:
        return load_eagle_model(target, config)
    proposer = EagleProposer(config, torch.device("cpu"))
    proposer.load_model(target)
    return proposer.model


def run_draft_step(job: dict) -> dict:
    rotary_embedding._ROPE_DICT.clear()  # an earlier job may have cached a RoPE table for another context length
    is_random = worker.has_random_target(job)
    # Such a target is Kimi-K2.5. On a CPU, vLLM has no chunked prefill for MLA, so one batch must fit any prompt.
    config = configure(job, **({"language_model_only": True, "max_num_batched_tokens": 2**15} if is_random else {}))
    with target_with_taps(
        config, SHARED_TARGETS[job["target"]] if uses_shared_target(job) else None, is_random
    ) as target:
        if is_random:
            worker.set_embedding(target, job)
        draft = load_draft(target, config)
        ids_by_module = (vars(module).get("aux_hidden_state_layers") for module in target.modules())
        taps = sorted(set(next(filter(None, ids_by_module))))
        uses_aux_states = getattr(draft.model, "use_aux_hidden_state", True)
        hidden = draft.combine_hidden_states(aux_hidden_states(taps if uses_aux_states else taps[-1:]))
        normed, next_hidden = draft(TOKENS, POSITIONS, hidden)
        draft.compute_logits(normed)  # this crashes if d2t points outside the target's vocabulary
        logits = draft.logits_processor(draft.lm_head, normed)
        d2t = draft.draft_id_to_target_id
        tokens = torch.arange(logits.shape[1]) + (0 if d2t is None else d2t)
        outputs = {"logits": logits, "next_hidden": next_hidden, "tokens": tokens, "taps": taps}
        result = worker.step_verdict(outputs, job)
        if not covers_longest_request(draft, config):
            result |= {"verdict": "degrades", "long requests": True}
        return result


def covers_longest_request(draft, config) -> bool:
    """Return whether the draft's RoPE table and the model runner both reach the end of the longest request."""
    lengths = [len(table) for name, table in draft.named_buffers() if name.endswith("cos_sin_cache")]
    if HAS_V1_RUNNER and not getattr(config, "use_v2_model_runner", False):
        # The V1 model runner stops drafting for a whole batch as soon as one request is longer than this.
        lengths.append(config.speculative_config.draft_model_config.max_model_len)
    return min(lengths) >= config.model_config.max_model_len


def find_captured_taps(job: dict) -> dict:
    config = configure(job, load_format="dummy", language_model_only=True, max_model_len=64)
    with target_with_taps(config) as target, set_forward_context(None, config):
        worker.make_layers_count(target)
        _, captured = target(input_ids=TOKENS, positions=POSITIONS, intermediate_tensors=None)
        return worker.capture_verdict(captured)


def resolve_command(job: dict) -> dict:
    """Check that vLLM accepts the job's command, and that it would serve the draft with EAGLE-3."""
    # On a CPU, vLLM has no prefix caching for some hybrid models. It also has no chunked prefill for MLA, so one batch
    # must be large enough for any prompt.
    config = configure(job, enable_prefix_caching=False, max_num_batched_tokens=2**24).speculative_config
    return {"verdict": "ok" if (config.method, config.model) == ("eagle3", job["draft"]) else "degrades"}


if __name__ == "__main__":
    tasks = {"drafts": run_draft_step, "families": find_captured_taps, "commands": resolve_command}
    tasks["init"] = run_draft_step
    if "OLDER_RELEASE" not in os.environ:
        from conformance.vllm_blocks import run_block

        tasks["blocks"] = tasks["block-commands"] = partial(run_block, configure, target_with_taps)
        tasks["block-keys"] = worker.with_traced_keys(tasks["blocks"])
        tasks["block-families"] = find_captured_taps
    worker.main(tasks, prepare=load_shared_targets, can_share=uses_shared_target)
