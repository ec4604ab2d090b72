"""The part of vLLM's worker that runs one block of a DFlash or DSpark draft.

The config classes, the loader and the model are vLLM's own. Plain torch replaces the KV cache and attention.
"""

from functools import partial
from unittest import mock

import torch
from vllm import _custom_ops
from vllm.v1.worker.gpu.spec_decode.dflash.utils import load_dflash_model
from vllm.v1.worker.gpu.spec_decode.dspark.utils import load_dspark_model
from vllm.v1.worker.gpu.spec_decode.utils import get_parallel_drafting_token_id

from conformance import worker
from conformance.torch_kernels import attend, replace_context_kernels, split_heads
from conformance.worker import CONTEXT_LENGTH, POSITIONS, aux_hidden_states

_LOADERS = {"dflash": load_dflash_model, "dspark": load_dspark_model}


def _store_context(attention, keys, values, *_) -> None:
    attention.context = keys, values


def _attend_to_context_and_block(attention, causal: bool, q, k, v):
    q, k, v = split_heads(attention.head_size, q, k, v)
    keys, values = (torch.cat(parts) for parts in zip(attention.context, (k, v), strict=True))
    return attend(q, keys, values, window=attention.sliding_window, causal=causal)


def run_block(configure, target_with_taps, job: dict) -> dict:
    replace_context_kernels(_custom_ops)
    config = configure(job)
    speculative = config.speculative_config
    # The loaders check the config again. The CPU platform requires Triton for that, although no kernel runs.
    with target_with_taps(config) as target, mock.patch("vllm.triton_utils.HAS_TRITON", True):
        draft = _LOADERS[speculative.method](target, config)
        for layer, causal in zip(draft.model.layers, draft.get_draft_attn_causal(), strict=True):
            attention = layer.self_attn.attn
            attention.impl.do_kv_cache_update = _store_context
            attention.forward = partial(_attend_to_context_and_block, attention, causal)
        requested = next(filter(None, (vars(module).get("aux_hidden_state_layers") for module in target.modules())))
        taps = sorted(tap for tap in set(requested) if tap <= worker.TARGET_LAYERS)
        context = draft.combine_hidden_states(aux_hidden_states(taps)[:CONTEXT_LENGTH].to(config.model_config.dtype))
        draft.precompute_and_store_context_kv(context, POSITIONS[:CONTEXT_LENGTH], POSITIONS[:CONTEXT_LENGTH])

        mask_token_id = get_parallel_drafting_token_id(speculative.draft_model_config.hf_config)
        count = speculative.num_speculative_tokens
        hidden = draft(*worker.block_inputs(mask_token_id, speculative.speculator_config.num_query_tokens))[-count:]
        logits = draft.logits_processor(draft.lm_head, hidden)
        if speculative.method == "dspark":
            logits = logits + draft.markov_bias(draft.markov_embed(worker.previous_tokens(count)))
        else:
            draft.compute_logits(hidden)  # this crashes if the vocabulary map does not fit the head
        d2t = draft.draft_id_to_target_id
        tokens = torch.arange(logits.shape[1]) + (0 if d2t is None else d2t)
        return worker.step_verdict({"logits": logits, "tokens": tokens, "taps": taps}, job)
