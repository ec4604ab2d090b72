"""A vLLM plugin that replaces the native CPU kernels, which are missing from vLLM's wheel, with plain torch.

The server, the scheduler, the model runner, the loaders, the speculator and the sampler are vLLM's own.
"""

from functools import cache

import torch

from conformance import offline
from conformance.torch_kernels import attend, replace_context_kernels

_SAMPLER_BLOCK_SIZE = 2**16  # large enough for the whole vocabulary


@cache
def register() -> torch.library.Library:
    """Install the replacements. vLLM calls this in each of its processes.

    torch removes an operator when its library is deleted, so the library is returned and kept in the cache.
    """
    offline.stay_on_loopback()
    from vllm import _cpu_ops, _custom_ops
    from vllm.model_executor.layers import utils
    from vllm.model_executor.models import registry

    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", torch.nn.functional.linear)
    registry._run_in_subprocess = lambda inspect: inspect()
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_to_cache
    _cpu_ops.cpu_attention_with_kv_cache = paged_attention
    replace_context_kernels(_custom_ops)
    _sample_in_one_block()
    library = torch.library.Library("_C", "FRAGMENT")
    library.impl(library.define("init_cpu_memory_env(int[] nodes) -> ()"), lambda _: None, "CompositeExplicitAutograd")
    return library


def write_to_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__) -> None:
    """Store keys and values in caches of shape [pages, heads, page size, head_dim]. A negative slot is padding."""
    slots = slot_mapping[: len(key)]
    used = slots >= 0
    for new, pages in ((key, key_cache), (value, value_cache)):
        pages[slots[used] // pages.shape[2], :, slots[used] % pages.shape[2]] = new[: len(used)][used]


def paged_attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **options):
    """Compute attention for each request's new tokens, from the cached keys and values."""
    window = options["sliding_window"] if options["sliding_window"] > 0 else None
    for start, stop, length, table in zip(query_start_loc, query_start_loc[1:], seq_lens, block_table, strict=False):
        if start < stop and length:
            pages = table[: (length - 1) // key_cache.shape[2] + 1].long()
            k, v = (cached[pages].transpose(1, 2).flatten(0, 1)[:length] for cached in (key_cache, value_cache))
            output[start:stop] = attend(query[start:stop], k, v, scale, window, options["causal"]).view_as(
                output[start:stop]
            )


def _sample_in_one_block() -> None:
    """Enlarge the sampler's blocks. Triton's interpreter takes about as long for a large block as for a small one."""
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

    for launch in (gumbel_sample, rejection_sample):
        sizes = [_SAMPLER_BLOCK_SIZE if value in (1024, 8192) else value for value in launch.__code__.co_consts]
        launch.__code__ = launch.__code__.replace(co_consts=tuple(sizes))
