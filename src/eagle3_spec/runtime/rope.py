"""Rotary position embedding."""

import torch
from torch import Tensor

from eagle3_spec.spec.frequencies import amplitude, frequencies
from eagle3_spec.spec.rope import Rope


class Rotation:
    """The rotation of some positions. It holds no buffer, so nothing is tied to a device or left unloaded."""

    def __init__(self, rope: Rope, width: int, positions: Tensor, length: int) -> None:
        speeds = torch.tensor(frequencies(rope, width, length), dtype=torch.float32, device=positions.device)
        angles = positions[:, None].float() * speeds
        self.width = width
        self.cos, self.sin = angles.cos() * amplitude(rope), angles.sin() * amplitude(rope)

    def __call__(self, x: Tensor, adjacent: bool = False) -> Tensor:
        """Rotate the first channels of [B, heads, T, d]: k with k + width/2, or with `adjacent` k with k + 1."""
        turning, still = x[..., : self.width], x[..., self.width :]
        a, b = (turning[..., 0::2], turning[..., 1::2]) if adjacent else turning.chunk(2, -1)
        turned = torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)
        return torch.cat([turned.to(x.dtype), still], -1)
