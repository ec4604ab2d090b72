"""The part of SGLang's worker that runs one block of a DFlash or DSpark draft.

SGLang serves these drafts only on a GPU, so its arguments are resolved as on one. The config classes, the loader and
the model are SGLang's own. Plain torch replaces the KV cache and attention. `main_worker` is sglang_worker.py.
"""

from functools import partial
from types import SimpleNamespace

import torch
from sglang.srt import runtime_context
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.model_executor.model_runner_components import spec_aux_hidden_state
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import configure_aux_hidden_state_capture
from sglang.srt.models import dflash
from sglang.srt.speculative import dflash_worker_v2
from sglang.srt.speculative.dflash_utils import parse_dflash_draft_config
from sglang.srt.speculative.dspark_components.dspark_config import resolve_runtime_config
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from conformance import worker
from conformance.torch_kernels import attend, split_heads
from conformance.worker import CONTEXT_LENGTH, POSITIONS, TARGET_LAYERS, TOKENS, aux_hidden_states

_TOKENIZER_SIZE = 250  # as in real targets, the embedding table has a few more rows than the tokenizer has tokens


def _load_target(main_worker, job: dict, *flags: str, load_format: str = "auto"):
    """Return the target, set up to capture hidden states, and the draft's config."""
    main_worker.pretend_gpu(job["gpu"])
    arguments, target_config, draft_config = main_worker.configure(
        job, "--device=cuda", "--mem-fraction-static=0.8", *flags
    )
    algorithm = SpeculativeAlgorithm.from_string(runtime_context.get_spec().speculative_algorithm)
    resolved = spec_aux_hidden_state.SpecAuxHiddenStateConfig()
    spec_aux_hidden_state._resolve_dflash_aux_hidden_state(
        config=resolved,
        server_args=arguments,
        model_config=target_config,
        spec_algorithm=algorithm,
        is_draft_worker=False,
    )
    main_worker.init_process_groups(arguments, target_config)
    target = main_worker.load_model(target_config, load_format)
    configure_aux_hidden_state_capture(
        model=target.model,
        eagle_use_aux_hidden_state=False,
        eagle_aux_hidden_state_layer_ids=None,
        dflash_use_aux_hidden_state=resolved.dflash_use_aux_hidden_state,
        dflash_target_layer_ids=resolved.dflash_target_layer_ids,
        is_dspark=algorithm.is_dspark(),
    )
    return target, draft_config, algorithm


def _attend_to_context_and_block(attention, context, q, k, v, *_, **__):
    keys, values = (torch.cat(parts) for parts in zip(context, (k, v), strict=True))
    # SGLang's window counts only the earlier positions, and ours includes the current one.
    window = attention.sliding_window_size + 1 if attention.sliding_window_size > 0 else None
    causal = attention.attn_type is AttentionType.DECODER
    return attend(*split_heads(attention.qk_head_dim, q, keys, values), attention.scaling, window, causal)


def _normalise_heads(q, k, q_norm, k_norm, head_dim, **_):
    return tuple(norm(part.reshape(-1, head_dim)).view(part.shape) for part, norm in ((q, q_norm), (k, k_norm)))


def _store_context(draft, states) -> None:
    dflash.apply_qk_norm = _normalise_heads  # this is a native kernel
    context = draft.project_target_hidden(states)
    for layer in draft.layers:
        attention = layer.self_attn
        attention.use_table_qk_norm_rope = False  # this is a fused GPU kernel
        keys, values = attention.kv_proj_only(draft.prepare_context_hidden_for_kv(layer, context))
        keys = attention.apply_k_rope(POSITIONS[:CONTEXT_LENGTH], attention.apply_k_norm(keys))
        attention.attn.forward = partial(_attend_to_context_and_block, attention.attn, (keys, values))


def _run_layers(main_worker, draft, target, mask_token_id: int, rows: int):
    tokens, positions = worker.block_inputs(mask_token_id, rows)
    embedding = target.get_input_embeddings()
    draft.configure_embed_dtype(embedding)
    return draft(tokens, positions, main_worker.prefill_batch(), input_embeds=embedding(tokens)).hidden_states


def _dflash_logits(main_worker, draft, target, config):
    settings = parse_dflash_draft_config(draft_hf_config=config.hf_config)
    vocabulary = models.WordLevel({str(token): token for token in range(_TOKENIZER_SIZE)}, "0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary))
    owner = SimpleNamespace(target_worker=SimpleNamespace(model_runner=target, tokenizer=tokenizer))
    mask_token_id = dflash_worker_v2.DFlashWorkerV2._resolve_mask_token_id(
        owner, mask_token=settings.mask_token, mask_token_id=settings.mask_token_id
    )
    head = dflash_worker_v2._resolve_dflash_sampling_head(
        draft, target.model, has_own_lm_head=settings.has_own_lm_head, draft_tp_size=1
    )
    rows = runtime_context.get_spec().speculative_num_draft_tokens
    hidden = _run_layers(main_worker, draft, target.model, mask_token_id, rows)[1:]
    return hidden.to(head.weight.dtype) @ head.weight[: target.model_config.vocab_size].T


def _dspark_logits(main_worker, draft, target, config):
    settings = resolve_runtime_config(
        draft_hf_config=config.hf_config,
        speculative_num_draft_tokens=runtime_context.get_spec().speculative_num_draft_tokens,
        target_vocab_size=target.model_config.vocab_size,
    )
    draft.attach_shared_modules(embed_tokens=target.model.get_input_embeddings(), lm_head=target.model.lm_head)
    rows = settings.gamma + (not draft.sample_from_anchor)
    hidden = _run_layers(main_worker, draft, target.model, settings.mask_token_id, rows)[-settings.gamma :]
    logits, _ = draft.compute_base_logits(hidden)
    state = draft.markov_head.init_state(hidden[None])
    for row, previous in enumerate(worker.previous_tokens(settings.gamma)):
        bias, state = draft.markov_head.step_bias(previous[None], hidden_states=hidden[row][None], state=state)
        logits[row] += bias[0]
    return logits


def run_block(main_worker, job: dict) -> dict:
    target, config, algorithm = _load_target(main_worker, job)
    draft = main_worker.load_model(config).model
    taps = [tap for tap in range(TARGET_LAYERS) if tap in target.model.model.layers_to_capture]
    _store_context(draft, aux_hidden_states(taps)[:CONTEXT_LENGTH].to(target.model_config.dtype))
    logits = (_dspark_logits if algorithm.is_dspark() else _dflash_logits)(main_worker, draft, target, config)
    return worker.step_verdict({"logits": logits, "tokens": torch.arange(logits.shape[1]), "taps": taps}, job)


def find_captured_taps(main_worker, job: dict) -> dict:
    target = _load_target(main_worker, job, "--disable-radix-cache", load_format="dummy")[0].model
    worker.make_layers_count(target)
    decoder = next(module for module in target.modules() if getattr(module, "layers_to_capture", None))
    _, captured = decoder(TOKENS, POSITIONS, main_worker.prefill_batch())
    return worker.capture_verdict(captured)
