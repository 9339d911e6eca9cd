"""The CNN that localizes an object near its predicted position.

It is trained without labels, on sprites from the clips that are shifted and occluded by edges and
by each other. It predicts the position and size of the whole object, and its visible fraction.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.encoders.training import Network, mlp
from oddmill.modalities.video.tracking.compositing import composite_sprites
from oddmill.modalities.video.tracking.crops import CROP_GRID, CROP_SCALE, extract_crops
from oddmill.modalities.video.tracking.state_layout import FEATURE_SIZE

_COLOR_BANDWIDTH = 0.2


class Localizer(Network):
    """Trains on sprites (n, 5, 20, 20), each a crop centered on one unoccluded object."""

    def __init__(self) -> None:
        super().__init__()
        # `see` is the CNN and `tell` the output head. The names occur in the exported graphs.
        self.see = nn.Sequential(
            nn.Conv2d(4, 16, 4, 2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, 2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(512, 64),
            nn.LeakyReLU(),
        )
        self.tell = mlp(64 + 3, 64, 9)

    def localize_crops(
        self, crops: Tensor, colors: Tensor, distractors: Tensor
    ) -> tuple[Tensor, ...]:
        """Localize the object of each of `colors` in its crop.

        `distractors` (n, k, 5) holds the offset, size and weight of nearby objects of similar
        color.

        Returns:
            The offset (n, 2) in object sizes, its log standard deviation, the log ratio of the size
            to the expected size, the logit of the visible fraction (n, 1), the CNN features, and
            the observed color.
        """
        color_distance = (crops[:, :3] - colors[:, :, None, None]).square().sum(1, keepdim=True)
        similarity = crops[:, 3:4] * (-color_distance / (2 * _COLOR_BANDWIDTH**2)).exp()
        grid = CROP_GRID.to(crops.device)
        coordinates = grid[0, :, 0] * (CROP_SCALE / 2)
        inside = (
            distractors[:, :, 2:4, None] / 2 - (coordinates - distractors[:, :, :2, None]).abs()
        )
        inside_x, inside_y = (0.5 + 6 * inside).clamp(0, 1).unbind(2)
        distractor_mask = ((inside_y * distractors[:, :, 4:]).transpose(1, 2) @ inside_x).clamp(
            max=1
        )[:, None]
        target_mask = similarity * (1 - 0.9 * distractor_mask)
        mass = target_mask.sum((2, 3)) + 0.05
        centroid = target_mask.flatten(1) @ grid.flatten(0, 1) / mass * (CROP_SCALE / 2)
        # Given the centroid, the network needs to learn only occlusion and distractors.
        hidden = self.see(torch.cat([similarity, crops[:, 3:], distractor_mask], 1))
        outputs = self.tell(torch.cat([hidden, centroid, mass / 50], 1))
        shift, shift_logit, log_deviation, log_scale, visibility_logit = outputs.split(
            [2, 2, 2, 2, 1], 1
        )
        offset = centroid + torch.sigmoid(shift_logit - 1) * (shift - centroid)
        color = ((crops[:, :3] * target_mask).sum((2, 3)) + 0.05 * colors) / mass
        features = hidden.reshape(-1, FEATURE_SIZE, 64 // FEATURE_SIZE).mean(2).tanh()
        return (
            offset,
            (2 * log_deviation - 2).clamp(-5, 1),
            log_scale / 4,
            2 * visibility_logit,
            features,
            color,
        )

    def forward(
        self, layers: Tensor, positions: Tensor, sizes: Tensor, colors: Tensor, distractors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return detections in `DETECTION_LAYOUT`, and the observed colors.

        A second pass is centered on the result of the first, so that a detection is nearly
        independent of the predicted position.
        """

        def localize_at(centers: Tensor) -> tuple[Tensor, ...]:
            distractor_positions, distractor_sizes, weights = distractors.split([2, 2, 1], 2)
            relative = [
                (distractor_positions - centers[:, None]) / sizes[:, None],
                distractor_sizes / sizes[:, None],
                weights,
            ]
            return self.localize_crops(
                extract_crops(layers, centers, sizes), colors, torch.cat(relative, 2)
            )

        offset, _, _, visibility_logit, _, _ = localize_at(positions)
        positions = positions + offset * sizes * (visibility_logit > -3)
        offset, log_deviation, log_scale, visibility_logit, features, color = localize_at(positions)
        visible_fraction = torch.sigmoid(visibility_logit)
        outputs = [positions + offset * sizes, 2 * (log_deviation + sizes.log())]
        outputs += [sizes * (0.3 * visible_fraction * log_scale).exp(), visible_fraction, features]
        return torch.cat(outputs, 1), color

    def loss(self, batch: Tensor) -> Tensor:
        crops, colors, distractors, offsets, scales, visible_fractions = composite_sprites(batch)
        offset, log_deviation, log_scale, visibility_logit, _, _ = self.localize_crops(
            crops, colors, distractors
        )
        position_loss = (offset - offsets).abs() / log_deviation.exp() + log_deviation
        size_loss = 10 * (log_scale - scales).abs() * visible_fractions.sqrt()
        visibility_loss = functional.binary_cross_entropy_with_logits(
            visibility_logit, visible_fractions
        )
        return (
            (position_loss + size_loss) * (visible_fractions > 0.04)
        ).mean() + 6 * visibility_loss
