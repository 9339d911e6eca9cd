"""Synthetic training data for the localizer: crops composited from sprites, with known targets."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from oddmill.modalities.video.tracking.crops import CROP_GRID, CROP_SCALE, CROP_SIZE
from oddmill.modalities.video.tracking.state_layout import MAX_COLOR_DISTANCE


class CompositeBatch(NamedTuple):
    """The three inputs of the localizer, followed by its three targets."""

    crops: Tensor
    colors: Tensor
    distractors: Tensor
    offsets: Tensor
    scales: Tensor
    visible_fractions: Tensor


def composite_sprites(sprites: Tensor) -> CompositeBatch:
    """Composite one random training crop from each of `sprites` (n, 5, 20, 20)."""
    count = len(sprites)
    device = sprites.device

    def draw_bernoulli(probability: float) -> Tensor:
        return (torch.rand(count, 1, 1, 1, device=device) < probability).float()

    def draw_normal(*shape: int) -> Tensor:
        return torch.randn(count, *shape, device=device)

    colors = _compute_mean_colors(sprites) + 0.025 * draw_normal(3)
    offsets = (
        draw_normal(2) * (0.04 + 0.6 * draw_bernoulli(0.5)[:, 0, 0] * draw_normal(1).abs())
    ).clamp(-1.3, 1.3)
    scales = draw_normal(2) * (
        0.04 + 0.3 * draw_bernoulli(0.25)[:, 0, 0] * draw_normal(1).abs()
    ).clamp(max=0.4)
    target = _transform_sprites(sprites, offsets, scales)
    full_areas = sprites[:, 3].sum((1, 2))[:, None] * scales.sum(1, keepdim=True).exp()

    # Add a distractor, in front or behind, with the same color in half of the crops.
    distractor_offsets = offsets + 0.75 * draw_normal(2)
    has_same_color = draw_bernoulli(0.5)
    has_distractor = draw_bernoulli(0.55)
    distractor_sprites = sprites.roll(1, 0)
    tint = has_same_color * (colors - _compute_mean_colors(distractor_sprites))[:, :, None, None]
    distractor = _transform_sprites(distractor_sprites, distractor_offsets, 0.1 * draw_normal(2))
    color_difference = colors - _compute_mean_colors(distractor_sprites) - tint[:, :, 0, 0]
    is_similar = color_difference.norm(dim=1, keepdim=True) < MAX_COLOR_DISTANCE
    distractor_inputs = [
        distractor_offsets + 0.08 * draw_normal(2),
        1 + 0.07 * draw_normal(2),
        is_similar * (has_distractor * draw_bernoulli(0.9))[:, 0, 0],
    ]
    target_alpha = target[:, 3:] * draw_bernoulli(0.85)
    distractor_alpha = distractor[:, 3:] * has_distractor
    is_target_in_front = draw_bernoulli(0.5)
    covered_target_alpha = target_alpha * (1 - distractor_alpha * (1 - is_target_in_front))
    distractor_alpha = distractor_alpha * (1 - target_alpha * is_target_in_front)
    target_alpha = covered_target_alpha

    # Add background edges, each of which either occludes a half-plane or is only texture.
    edges = torch.zeros_like(target_alpha)
    for is_occluding in (draw_bernoulli(0.5), draw_bernoulli(0.12)):
        edge_distance = _draw_half_plane(count, device)
        unoccluded = 1 - is_occluding * (edge_distance + 0.5).clamp(0, 1)
        target_alpha = target_alpha * unoccluded
        distractor_alpha = distractor_alpha * unoccluded.maximum(draw_bernoulli(0.2))
        is_edge_visible = (is_occluding * draw_bernoulli(0.9)).maximum(draw_bernoulli(0.2))
        edges = edges.maximum(is_edge_visible * (1.3 - edge_distance.abs()).clamp(0, 1))
    total_alpha = target_alpha + distractor_alpha
    image = (target_alpha * target[:, :3] + distractor_alpha * (distractor[:, :3] + tint)) / (
        total_alpha + 1e-4
    )
    crops = torch.cat([image, total_alpha.clamp(max=1), edges], 1)
    visible_fractions = (target_alpha.sum((2, 3)) / full_areas).clamp(max=1)
    return CompositeBatch(
        crops, colors, torch.cat(distractor_inputs, 1)[:, None], offsets, scales, visible_fractions
    )


def _transform_sprites(sprites: Tensor, offsets: Tensor, scales: Tensor) -> Tensor:
    shifted_grid = CROP_GRID.to(offsets.device) - offsets[:, None, None] * 2 / CROP_SCALE
    grid = shifted_grid / scales.exp()[:, None, None]
    return functional.grid_sample(sprites[:, :4], grid, align_corners=False)


def _draw_half_plane(count: int, device: torch.device) -> Tensor:
    """Return signed pixel distances (n, 1, 20, 20) from random lines.

    Most lines are horizontal or vertical, like most real edges.
    """
    draws = torch.rand(3, count, device=device)
    angle = math.pi / 2 * torch.where(draws[0] < 0.75, (4 * draws[1]).floor(), 4 * draws[1])
    distances = (
        CROP_GRID.to(device) @ torch.stack([angle.cos(), angle.sin()]) - 1.4 * draws[2] + 0.55
    )
    return distances.permute(2, 0, 1)[:, None] * CROP_SIZE / 2


def _compute_mean_colors(sprites: Tensor) -> Tensor:
    weights = sprites[:, 3:4] ** 2
    return (sprites[:, :3] * weights).sum((2, 3)) / (weights.sum((2, 3)) + 1e-3)
