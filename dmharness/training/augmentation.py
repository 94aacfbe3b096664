"""Small random affine maps of images, for a stack of replicas."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

DRAWS_PER_IMAGE = 6
MOST_DEGREES = 15.0
MOST_ZOOM = 1.25
"""Each axis is stretched or shrunk by up to this factor, apart from the other."""
MOST_SHEAR = 0.15
MOST_SHIFT = 0.1
"""A share of the image's width or height."""


class RandomAffine:
    """Gives each image its own map. torchvision would give a whole batch one, drawn on the host."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        """`shape` is one image's channels, height and width."""
        _, height, width = shape
        limits = [math.radians(MOST_DEGREES), MOST_SHEAR, *[math.log(MOST_ZOOM)] * 2]
        self._limits = torch.tensor([*limits, MOST_SHIFT * width, MOST_SHIFT * height]).to(device)
        # The maps act on pixels counted from the centre, so that an oblong image is not skewed.
        down, across = (torch.arange(side) - (side - 1) / 2 for side in (height, width))
        self._down, self._across = down[:, None].to(device), across.to(device)
        edge = torch.ones(height, width, dtype=torch.bool)
        edge[1:-1, 1:-1] = False
        self._edge = edge.flatten().nonzero()[:, 0].to(device)

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        """Map images [R, n, c, h, w] by uniform draws [R, n, DRAWS_PER_IMAGE]."""
        flat, (height, width) = images.flatten(0, 1).float(), images.shape[3:]
        amounts = ((2 * draws - 1) * self._limits).flatten(0, 1).T[:, :, None, None]
        angle, shear, zoom_x, zoom_y, shift_x, shift_y = amounts
        x, y = self._across * zoom_x.exp() + shear * self._down, self._down * zoom_y.exp()
        cos, sin = angle.cos(), angle.sin()
        x, y = cos * x - sin * y + shift_x, sin * x + cos * y + shift_y
        grid = torch.stack([x * (2 / width), y * (2 / height)], 3)
        # Standardised pixels have no known black, so what comes into view is the edge's median.
        background = flat.flatten(2).index_select(2, self._edge).median(2).values[:, :, None, None]
        moved = functional.grid_sample(flat - background, grid, align_corners=False) + background
        return moved.view(images.shape).to(images.dtype)
