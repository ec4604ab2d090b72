"""The seeded inputs of one draft step. Noise stands in for the target's state at each tap."""

import torch

ROWS, LAYERS = 128, 12
_generator = torch.Generator().manual_seed(0)
TOKENS = torch.randint(256, (ROWS,), generator=_generator)
POSITIONS = torch.arange(ROWS)
_STATES = (2 * torch.randn(LAYERS + 1, ROWS, 64, generator=_generator)).bfloat16()


def states(taps) -> torch.Tensor:
    return torch.cat([_STATES[tap] for tap in taps], -1)
