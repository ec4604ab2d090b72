"""Rotary position embedding."""

import torch
from torch import Tensor

from eagle3_spec.spec.rope import Rope, amplitude, frequencies


class Rotation:
    """The rotation of some positions. It holds no buffer, so there is nothing to move to a device or to load."""

    def __init__(self, rope: Rope, width: int, positions: Tensor, length: int) -> None:
        inv_freq = torch.tensor(frequencies(rope, width, length), dtype=torch.float32, device=positions.device)
        angles = positions[:, None].float() * inv_freq
        self.width = width
        self.cos, self.sin = angles.cos() * amplitude(rope), angles.sin() * amplitude(rope)

    def __call__(self, x: Tensor, adjacent: bool = False) -> Tensor:
        """Rotate the first channels of [B, heads, T, d]: k with k + width/2, or with `adjacent` k with k + 1."""
        rotary, rest = x[..., : self.width], x[..., self.width :]
        a, b = (rotary[..., 0::2], rotary[..., 1::2]) if adjacent else rotary.chunk(2, -1)
        rotated = torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)
        return torch.cat([rotated.to(x.dtype), rest], -1)
