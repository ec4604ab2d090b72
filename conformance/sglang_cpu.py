"""Run SGLang's command line on a CPU that does not have SGLang's native kernels.

The server, the scheduler, the EAGLE worker, the loaders, the attention backend and the caches are SGLang's own. Each
function here whose name ends in `_cpu` replaces the function of that name in `sgl_kernel`. They are enough for greedy
decoding with a chain of draft tokens, which is what `launch` asks for. They raise an error for a tree.

SGLang keeps keys and values in slots. Row r of `slot_table` lists the slots of request r, in the order of its tokens.
"""

import importlib
import multiprocessing
import sys
from unittest import mock

import torch

from conformance import offline, stubs
from conformance.torch_kernels import attend


def extend_attention_cpu(query, _key, _value, output, keys, values, _key_scale, _value_scale, slot_table, *rest):
    """Compute attention for each request's new tokens. SGLang has already stored their keys and values."""
    requests, lengths, new_lengths, starts, _, scale, logit_cap, is_cross, window, _, sinks, tree_mask, is_causal = rest
    if logit_cap or is_cross or sinks is not None or tree_mask is not None or not is_causal:
        raise NotImplementedError("Only plain causal attention is supported.")
    for request, length, new_length, start in zip(requests, lengths, new_lengths, starts, strict=True):
        slots = slot_table[request, :length]
        rows = slice(start, start + new_length)
        output[rows] = attend(query[rows], keys[slots], values[slots], scale, window).view_as(output[rows])


def decode_attention_cpu(query, keys, values, _key_scale, _value_scale, output, key, value, new_slots, *rest):
    """Store the key and the value of each request's one new token, and compute attention for that token."""
    _, slot_table, requests, lengths, *options = rest
    keys[new_slots] = key.view(-1, *keys.shape[1:])
    values[new_slots] = value.view(-1, *values.shape[1:])
    batch = (requests, lengths, torch.ones_like(lengths), torch.arange(len(lengths)), 1)
    extend_attention_cpu(query, key, value, output, keys, values, 1, 1, slot_table, *batch, *options, None, True)


def build_draft_decode_metadata_cpu(slot_table, requests, _lengths, top_k, _steps, _width):
    """Return a slot table with one row for each branch. A chain has one branch, which is the request itself."""
    _require_chain(top_k)
    return slot_table[requests]


def assign_req_to_token_pool_cpu(requests, slot_table, starts, ends, new_slots, _width):
    """Write newly allocated slots into the table."""
    slot_table[_cells(requests, starts, ends)] = new_slots[: (ends - starts).sum()].to(slot_table.dtype)


def assign_extend_cache_locs_cpu(requests, slot_table, starts, ends, output, _width):
    """Read the slots of a range of positions of each request."""
    slots = slot_table[_cells(requests, starts, ends)]
    output[: len(slots)] = slots


def assign_draft_cache_locs_contiguous_cpu(requests, slot_table, lengths, output, width, top_k, steps):
    """Read the slots that follow each request's last token, where the draft steps store their keys and values."""
    assign_extend_cache_locs_cpu(requests, slot_table, lengths, lengths + top_k * steps, output, width)


def build_tree_kernel_efficient_cpu(_parents, _chosen, lengths, mask, positions, index, child, sibling, top_k, *_):
    """Describe the tokens to verify. In a chain, each token has the next one as its only child."""
    _require_chain(top_k)
    batch_size, width = index.shape
    depths = torch.arange(width)
    positions.copy_((lengths[:, None] + depths).flatten())
    index.copy_(torch.arange(batch_size * width).view_as(index))
    child.copy_(torch.where(depths + 1 < width, depths + 1, -1))
    sibling.fill_(-1)
    mask[: batch_size * width * width].view(-1, width, width).copy_(depths[:, None] >= depths)


def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    """Accept the draft tokens before the first one that the target would not have chosen.

    The first candidate is the last token of the previous round. SGLang passes the arguments under these names.
    """
    matches = candidates[:, 1:] == target_predict[:, :-1]
    accept_token_num.copy_(matches.cumprod(1).sum(1))
    is_kept = torch.arange(candidates.shape[1]) <= accept_token_num[:, None]
    accept_index.copy_(torch.where(is_kept, retrive_index, -1))
    predicts[retrive_index[is_kept]] = target_predict[is_kept].to(predicts.dtype)


def fill_bonus_tokens_cpu(tokens, counts, output, width):
    """Pick the last token that each request gained in this round, which is the target's own."""
    output.copy_(tokens.view(-1, width)[torch.arange(len(counts)), counts - 1])


def copy_all_layer_kv_cache_cpu(_addresses, _strides, destinations, sources):
    """Only a tree moves keys and values. With a chain, SGLang calls this as a warm-up that copies a slot to itself."""
    if not torch.equal(destinations, sources):
        raise NotImplementedError("Moving keys and values to other slots is not supported.")


def _cells(requests, starts, ends) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows and columns of the slot table for a range of positions of each request."""
    columns = [torch.arange(start, end) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    return requests.repeat_interleave(ends - starts), torch.cat(columns)


def _require_chain(top_k: int) -> None:
    if top_k != 1:
        raise NotImplementedError("Only --speculative-eagle-topk 1 is supported.")


def install_kernels() -> None:
    """Put the kernels above into the stub of `sgl_kernel`. A call to any other native kernel stops the server."""
    stubs.prepare_sglang()
    vars(torch.ops.sgl_kernel).update({name: kernel for name, kernel in globals().items() if name.endswith("_cpu")})
    # This module needs the real torchvision as soon as it is imported. No request has an image, so a stub is enough.
    sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = importlib.import_module("torchvision.images")


def main() -> None:
    offline.stay_on_loopback()
    install_kernels()
    from sglang.cli.main import main as run_sglang
    from sglang.srt import runtime_context
    from sglang.srt.layers.rotary_embedding import factory

    # SGLang's RoPE factory for a CPU supports only YaRN.
    factory.get_rope_cpu = lambda *values: factory.get_rope(*values[:-1])
    # Without AMX, SGLang falls back to an attention backend that cannot verify draft tokens.
    runtime_context.override_platform(has_amx=True).install()
    # SGLang would spawn its workers. Only forked ones inherit the changes above.
    multiprocessing.set_start_method("fork")
    with mock.patch("multiprocessing.set_start_method"):
        run_sglang()


if __name__ == "__main__":
    main()
