"""A vLLM plugin with plain torch for the native kernels that its wheel lacks on a CPU.

The server, the scheduler, the model runner, the loaders, the speculator and the sampler stay vLLM's own.
"""

from functools import cache

import offline
import torch
from plain import attend

_WHOLE_VOCABULARY = 2**16


@cache
def register() -> torch.library.Library:
    """vLLM calls it in each of its processes. The cache keeps the library, and so its operator, alive."""
    offline.stay_on_loopback()
    from vllm import _cpu_ops
    from vllm.model_executor.layers import utils
    from vllm.model_executor.models import registry

    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", torch.nn.functional.linear)
    registry._run_in_subprocess = lambda inspect: inspect()
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = store, paged_attention
    _sample_in_one_block()
    library = torch.library.Library("_C", "FRAGMENT")
    library.impl(library.define("init_cpu_memory_env(int[] nodes) -> ()"), lambda _: None, "CompositeExplicitAutograd")
    return library


def store(key, value, key_cache, value_cache, slot_mapping, *_, **__) -> None:
    """A cache is [pages, heads, page size, width]. A negative slot is padding."""
    slots = slot_mapping[: len(key)]
    used = slots >= 0
    for new, pages in ((key, key_cache), (value, value_cache)):
        pages[slots[used] // pages.shape[2], :, slots[used] % pages.shape[2]] = new[: len(used)][used]


def paged_attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **given):
    window = given["sliding_window"] if given["sliding_window"] > 0 else None
    for start, stop, length, table in zip(query_start_loc, query_start_loc[1:], seq_lens, block_table, strict=False):
        if start < stop and length:
            pages = table[: (length - 1) // key_cache.shape[2] + 1].long()
            k, v = (kept[pages].transpose(1, 2).flatten(0, 1)[:length] for kept in (key_cache, value_cache))
            output[start:stop] = attend(query[start:stop], k, v, scale, window).view_as(output[start:stop])


def _sample_in_one_block() -> None:
    """Triton's interpreter takes about as long for a large block as for a small one, and the sampler's are small."""
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

    for launch in (gumbel_sample, rejection_sample):
        sizes = [_WHOLE_VOCABULARY if value in (1024, 8192) else value for value in launch.__code__.co_consts]
        launch.__code__ = launch.__code__.replace(co_consts=tuple(sizes))
