"""SGLang's config, loader and draft model, on a CPU, for any known release."""

import argparse
import importlib
import inspect
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import absent
import offline
import older_sglang
import plain
import torch
import worker
from absent import replace_if_present
from inputs import LAYERS, POSITIONS, TOKENS, states

offline.stay_on_loopback()
sys.modules["vllm"] = None  # as where SGLang alone is installed
absent.pretend("sgl_kernel", "torchvision")
torch.ops.sgl_kernel = importlib.import_module("sgl_kernel")  # Gemma 4 looks its kernels up when it is imported
IS_OLDER = "OLDER_RELEASE" in os.environ
if IS_OLDER:
    older_sglang.allow_import()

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

for module in ("layers.linear", "layers.parameter"):  # slice the weights as a GPU does
    replace_if_present(f"sglang.srt.{module}:_is_cpu", False)
torch.cuda.synchronize = lambda: None
# The model runner, which does not run here, decides whether the draft gets the aux states or the final state.
_RUNNER_FILES = Path(inspect.getfile(ForwardBatch)).parent.glob("**/*.py")
RUNNER_READS_SWITCH = any('"use_aux_hidden_state"' in path.read_text() for path in _RUNNER_FILES)
EAGLE3 = SpeculativeAlgorithm.from_string("EAGLE3")
PARSER = argparse.ArgumentParser()
ServerArgs.add_cli_args(PARSER)


def plain_attention(self, q, k, v, *_, **__):
    """Its kernels take the window as the number of earlier positions."""
    window = self.sliding_window_size + 1 if self.sliding_window_size > 0 else None
    return plain.attend(
        *plain.by_head(self.qk_head_dim, q, k), *plain.by_head(self.v_head_dim, v), self.scaling, window
    )


def plain_rope(*values):
    """The CPU's own function has only YaRN."""
    return importlib.import_module("sglang.srt.layers.rotary_embedding").get_rope(*values[:-1])


RadixAttention.forward = plain_attention
for module in ("layers.rotary_embedding", "layers.rotary_embedding.factory"):
    replace_if_present(f"sglang.srt.{module}:get_rope_cpu", plain_rope)
# MLA takes its path for a prefill, without a cache.
_MLA = "sglang.srt.models.deepseek_v2:DeepseekV2AttentionMLA"
replace_if_present(f"{_MLA}.dispatch_attn_forward_method", lambda *_: deepseek_v2.AttnForwardMethod.MHA)
replace_if_present(f"{_MLA}._set_mla_kv_buffer", lambda *_: None)
replace_if_present(
    f"{_MLA}._concat_and_cast_mha_k", lambda self, k, rotary, _: torch.cat([k, rotary.expand(-1, k.shape[1], -1)], -1)
)
replace_if_present(
    "sglang.srt.models.deepseek_common.attention_forward_methods.forward_mha:get_attn_backend",
    lambda: SimpleNamespace(resolve=lambda _: None),
)
if IS_OLDER:
    start_up = older_sglang
else:
    import newest_sglang as start_up


def configure(job: dict, *flags: str) -> tuple[ServerArgs, ModelConfig, ModelConfig]:
    """The job's command goes through SGLang's own parser. The result has the target's config and the draft's."""
    default = ["--model-path", job["target"], "--speculative-algorithm", "EAGLE3"]
    words = job["command"][2:] if job["command"] else [*default, "--speculative-draft-model-path", job["draft"]]
    arguments = ServerArgs.from_cli_args(
        PARSER.parse_args([*words, "--skip-tokenizer-init", "--host=127.0.0.1", *flags])
    )
    return arguments, *start_up.model_configs(arguments, job)


def load(config: ModelConfig, load_format: str = "auto"):
    load_config = LoadConfig(load_format=load_format)
    loader = get_model_loader(load_config=load_config, model_config=config)
    model = loader.load_model(model_config=config, device_config=DeviceConfig("cpu", 0))
    return SimpleNamespace(model=model, model_config=config, load_config=load_config)


def load_target(arguments: ServerArgs, config: ModelConfig, draft_config: ModelConfig, load_format: str = "auto"):
    start_up.join_groups(arguments, config, f"file://{tempfile.mkdtemp()}/store")
    target = load(config, load_format)
    target.model.set_eagle3_layers_to_capture(start_up.aux_layer_ids(arguments, config, draft_config))
    return target


def share_tables(draft, target):
    """The draft worker's own set-up, on a worker whose constructor would need a scheduler."""
    drafter = object.__new__(EagleDraftWorker)
    drafter.speculative_algorithm, drafter.draft_runner, drafter.hot_token_id = EAGLE3, draft, None
    drafter.target_worker = SimpleNamespace(model_config=target.model_config, model_runner=target)
    (getattr(drafter, "_share_target_embed_and_head", None) or drafter.init_lm_head)()
    return drafter.hot_token_id


def batch(**values) -> ForwardBatch:
    """One prefill of text."""
    lengths = torch.tensor([len(TOKENS)])
    given = {"forward_mode": ForwardMode.EXTEND, "batch_size": 1, "input_ids": TOKENS, "positions": POSITIONS}
    given |= {"seq_lens": lengths, "seq_lens_sum": len(TOKENS), "req_pool_indices": None, "out_cache_loc": None}
    return ForwardBatch(**given, mrope_positions=POSITIONS.expand(3, -1), **values)


def draft_step(job: dict) -> dict:
    arguments, config, draft_config = configure(job, "--device=cpu")
    target, draft = load_target(arguments, config, draft_config), load(draft_config)
    # The Llama class captures a state as it enters a layer.
    taps = [tap for tap in range(LAYERS) if tap in target.model.model.layers_to_capture]
    tokens = share_tables(draft, target)
    has_states = (getattr(draft_config.hf_config, "eagle_config", None) or {}).get("use_aux_hidden_state", True)
    has_states |= not RUNNER_READS_SWITCH
    inputs = SimpleNamespace(hidden_states=states(taps if has_states else taps[-1:]).to(config.dtype))
    normed, (carried,) = draft.model.model(TOKENS, POSITIONS, batch(spec_info=inputs))
    processor = draft.model.logits_processor
    rows = getattr(processor, "vocab_size", processor.config.vocab_size)
    logits = draft.model.lm_head.quant_method.apply(draft.model.lm_head, normed)[:, :rows]
    logits *= processor.logit_scale or 1
    tokens = torch.arange(logits.shape[1]) if tokens is None else tokens
    return worker.judged({"logits": logits, "carried": carried, "tokens": tokens, "taps": taps}, job)


def captured_taps(job: dict) -> dict:
    model = load_target(*configure(job, "--device=cpu", "--disable-radix-cache"), "dummy").model
    plain.count_layers(model)
    decoder = next(part for part in model.modules() if getattr(part, "layers_to_capture", None))
    _, captured = decoder(TOKENS, POSITIONS, batch())
    return plain.judged_capture(captured)


def resolve_command(job: dict) -> dict:
    """Resolve the command as on this GPU. No backend is built: which ones refuse a draft was read in their source."""
    from sglang.srt import runtime_context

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
