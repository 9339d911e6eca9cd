"""Fixed-size crops around objects, each scaled to the size of its object."""

import torch
from torch import Tensor
from torch.nn import functional

from oddmill.modalities.video.tracking.footage import FRAME_SIZE

CROP_SIZE = 20
# The ratio of a crop's width and height to those of its object.
CROP_SCALE = 2.5
# The (x, y) of each pixel, from -1 to 1, with shape (20, 20, 2).
CROP_GRID = functional.affine_grid(torch.eye(2, 3)[None], [1, 1, CROP_SIZE, CROP_SIZE], False)[0]


def extract_crops(layers: Tensor, positions: Tensor, sizes: Tensor) -> Tensor:
    """Sample crops (n, 5, 20, 20) of `layers` (5, 80, 128) at `positions` and `sizes` (n, 2)."""
    points = positions[:, None, None] + CROP_SCALE / 2 * sizes[:, None, None] * CROP_GRID
    grid = (2 * points / torch.tensor(FRAME_SIZE) - 1).reshape(1, -1, CROP_SIZE, 2)
    crops = functional.grid_sample(layers[None], grid, align_corners=False)
    return crops.reshape(5, -1, CROP_SIZE, CROP_SIZE).transpose(0, 1)
