"""Build drafts that look trained, and that are large enough for the statistical rules to check."""

import torch
from safetensors.torch import save_file

from testkit.drafts import DOWN, GATE, OUT, UP, K, Q, V
from testkit.engine_cases import write_target

HEAD = "lm_head.weight"
WIDTH = 384
VOCABULARY = 2048
KEPT = torch.arange(512) * 3 + 5


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def structured(seed, rows, columns, update_size=1 / 3):
    """Return noise plus a low-rank update, which is what a trained matrix looks like."""
    update = noise(seed, rows, 8) @ noise(seed + 1, 8, columns) * update_size
    return (noise(seed + 2, rows, columns) + update) / 50


def table(seed):
    """Return an lm_head for the full vocabulary, in which neighbouring tokens have similar rows."""
    return structured(seed, VOCABULARY, WIDTH) + noise(seed + 3, VOCABULARY // 16, WIDTH).repeat_interleave(16, 0) / 50


def target_with(folder, tensors, **config):
    folder = write_target(folder, hidden_size=WIDTH, head_dim=96, vocab_size=VOCABULARY, **config)
    save_file(tensors, folder / "model.safetensors")
    return folder


def make_trained(draft):
    """Enlarge the draft, and give it weights that look trained for a target whose lm_head is `table(0)`."""
    draft.set(hidden_size=WIDTH, intermediate_size=512, head_dim=96, num_key_value_heads=4)
    draft.set(vocab_size=VOCABULARY, draft_vocab_size=len(KEPT))
    shapes = {Q: (384, 768), K: (384, 768), V: (384, 768), OUT: (384, 384), GATE: (512, 384), UP: (512, 384)}
    for seed, (name, shape) in enumerate((shapes | {DOWN: (384, 512), "fc.weight": (384, 1152)}).items()):
        draft.put(name, structured(10 * seed + 100, *shape).bfloat16())
    for name in [name for name in draft.tensors if "norm" in name]:
        draft.put(name, torch.ones(WIDTH).bfloat16())
    draft.change(
        "fc.weight", lambda fc: fc + torch.cat([torch.eye(WIDTH) * size for size in (0.02, 0.05, 0.1)], 1).to(fc)
    )
    draft.put("d2t", KEPT - torch.arange(len(KEPT))).put("t2d", torch.isin(torch.arange(VOCABULARY), KEPT))
    return draft.put(HEAD, table(0)[KEPT].bfloat16())


def skip_reason(report, rule):
    return next(skip.reason for skip in report.skipped if skip.rule == rule)
