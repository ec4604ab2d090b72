"""vLLM's config, loader and draft model, on a CPU, for any known release."""

import copy
import importlib.util
import json
import os
import tempfile
from contextlib import contextmanager
from unittest import mock

import absent
import offline
import plain
import torch
import worker
from absent import replace_if_present
from inputs import POSITIONS, TOKENS, states

offline.stay_on_loopback()
absent.pretend("torchvision", "torchaudio", "cv2", "openai_harmony", "outlines_core", "diskcache")
absent.skip_module("vllm.v1.spec_decode.ngram_proposer")

torch._C._cpu._is_avx512_supported = lambda: False  # one release asks this, and this version of torch lacks it

import vllm.platforms

vllm.platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}
vllm.platforms._current_platform = None
replace_if_present("vllm.utils.torch_utils:PIN_MEMORY", False)

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine import arg_utils
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import llama, llama_eagle3, registry  # noqa: F401

# The V1 model runner loads a draft through its proposer. The releases without one have only the V2 runner.
HAS_PROPOSER = importlib.util.find_spec("vllm.v1.spec_decode.eagle") is not None


def keep_weights_unpacked(layer, remove_weight) -> None:
    layer.cpu_linear = torch.nn.functional.linear


def plain_attention(self, q, k, v, **_):
    return plain.attend(*plain.by_head(self.head_size, q, k, v), window=self.sliding_window)


def plain_mla(self, q, latent, rotary_key, **_):
    both = self.kv_b_proj(latent)[0].view(len(q), self.num_heads, -1)
    k, v = both.split([self.qk_nope_head_dim, self.v_head_dim], -1)
    return plain.attend(q, torch.cat([k, rotary_key.expand(-1, self.num_heads, -1)], -1), v, self.scale)


_LAYERS = "vllm.model_executor.layers"
replace_if_present(f"{_LAYERS}.utils:dispatch_cpu_unquantized_gemm", keep_weights_unpacked)
replace_if_present(f"{_LAYERS}.fused_moe.experts.cpu_moe:cpu_prepack_moe_weight", lambda weight, *_: weight)
replace_if_present(f"{_LAYERS}.attention:MLAAttention.forward", plain_mla)
# It prepares the kernel's form of kv_b_proj.
replace_if_present(f"{_LAYERS}.attention:MLAAttention.process_weights_after_loading", lambda *_: None)
replace_if_present("vllm.config.vllm:HAS_TRITON", True)  # so that it chooses the model runner as on a GPU
llama.Attention.forward = plain_attention
registry._run_in_subprocess = lambda inspect: inspect()  # a new interpreter would lack the stand-ins
torch.accelerator.empty_cache = lambda: None
torch.ops._C.silu_and_mul = None  # older releases look this kernel up, and never call it
PARSER = arg_utils.EngineArgs.add_cli_args(arg_utils.FlexibleArgumentParser())
SHARED_TARGETS = {}
if HAS_PROPOSER:
    import older_vllm

    older_vllm.PlainMLA.forward = plain_mla
    replace_if_present(f"{_LAYERS}.mla:MLAAttention", older_vllm.PlainMLA)
else:
    import vllm.model_executor.models.transformers
    from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model
if "OLDER_RELEASE" not in os.environ:
    import vllm_quantisation  # noqa: F401


def configure(job: dict, **options):
    """The job's command goes through vLLM's own parser."""
    settings = {"method": "eagle3", "model": job.get("draft"), "num_speculative_tokens": 3}
    words = job["command"][2:] if job["command"] else [job["target"], "--speculative-config", json.dumps(settings)]
    arguments = arg_utils.EngineArgs.from_cli_args(
        PARSER.parse_args(["--model", *words, "--skip-tokenizer-init", "--enforce-eager"])
    )
    arguments.compilation_config = copy.deepcopy(arguments.compilation_config)  # the parser may give one to all jobs
    arguments.compilation_config.custom_ops = ["none"]
    vars(arguments).update(options)
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):  # the CPU platform asks for it, though no kernel runs
        return arguments.create_engine_config()


def load_target(config):
    if not distributed.model_parallel_is_initialized():
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
    return get_model(vllm_config=config)


def is_plain_draft(job: dict) -> bool:
    return job["kind"] == "drafts" and not job["command"]


def load_shared_target(jobs: list[dict]) -> None:
    """Loading the target takes most of a job's time, so the jobs without a command of their own share one."""
    for target in {job["target"] for job in jobs if is_plain_draft(job)}:
        with set_current_vllm_config(config := configure({"command": ["vllm", "serve", target]})):
            SHARED_TARGETS[target] = load_target(config)


@contextmanager
def loaded_target(config, shared=None):
    with set_current_vllm_config(config):
        target = shared or load_target(config)
        choose_taps = older_vllm.choose_taps if HAS_PROPOSER else set_eagle3_aux_hidden_state_layers
        choose_taps(target, config.speculative_config)
        yield target


def draft_step(job: dict) -> dict:
    rotary_embedding._ROPE_DICT.clear()  # a table from an earlier job may have been made for another context
    shared = None if job["command"] else SHARED_TARGETS[job["target"]]
    with loaded_target(config := configure(job), shared) as target:
        draft = (older_vllm.load_draft if HAS_PROPOSER else load_eagle_model)(target, config)
        taps = next(sorted({*ids}) for part in target.modules() if (ids := vars(part).get("aux_hidden_state_layers")))
        has_states = getattr(draft.model, "use_aux_hidden_state", True)
        hidden = draft.combine_hidden_states(states(taps if has_states else taps[-1:]))
        normed, carried = draft(TOKENS, POSITIONS, hidden)
        draft.compute_logits(normed)  # it raises on a map that leaves the vocabulary
        logits, offsets = draft.logits_processor(draft.lm_head, normed), draft.draft_id_to_target_id
        tokens = torch.arange(logits.shape[1]) + (0 if offsets is None else offsets)
        result = worker.judged({"logits": logits, "carried": carried, "tokens": tokens, "taps": taps}, job)
        return result if _drafts_to_the_end(draft, config) else result | {"verdict": "degrades", "long requests": True}


def _drafts_to_the_end(draft, config) -> bool:
    """Whether the draft's RoPE table and the model runner reach to the end of the longest request."""
    lengths = [len(table) for name, table in draft.named_buffers() if name.endswith("cos_sin_cache")]
    if HAS_PROPOSER and not getattr(config, "use_v2_model_runner", False):
        # The V1 model runner stops drafting for a whole batch as soon as one request is longer than this.
        lengths.append(config.speculative_config.draft_model_config.max_model_len)
    return min(lengths) >= config.model_config.max_model_len


def captured_taps(job: dict) -> dict:
    config = configure(job, load_format="dummy", language_model_only=True, max_model_len=64)
    with loaded_target(config) as target, set_forward_context(None, config):
        plain.count_layers(target)
        _, captured = target(input_ids=TOKENS, positions=POSITIONS, intermediate_tensors=None)
        return plain.judged_capture(captured)


def resolve_command(job: dict) -> dict:
    # A CPU has no prefix caching for some hybrids. It has no chunked prefill for MLA, so a step must hold any prompt.
    config = configure(job, enable_prefix_caching=False, max_num_batched_tokens=2**24).speculative_config
    return {"verdict": "ok" if (config.method, config.model) == ("eagle3", job["draft"]) else "degrades"}


if __name__ == "__main__":
    worker.serve(
        load_shared_target, is_plain_draft, drafts=draft_step, families=captured_taps, commands=resolve_command
    )
