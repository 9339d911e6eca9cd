"""Renders rollouts: each object's last appearance, between the background and the occluders."""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from oddmill.modalities.video.tracking import footage
from oddmill.modalities.video.tracking.foreground import SegmentedFrame, get_box_slices
from oddmill.modalities.video.tracking.frame_state import Appearance, FrameState
from oddmill.modalities.video.tracking.state_layout import (
    DETECTED_SIZE,
    OBJECT_SIZE,
    POSITION,
    VISIBLE_FRACTION,
)

_PANEL_PIXELS = 384 * 240
_PANEL_GAP_PIXELS = 4


class RolloutRenderer:
    """Draws the objects of `state` at any positions, for a clip of `source_size` (w, h)."""

    def __init__(
        self,
        segmented: SegmentedFrame,
        occluder_map: np.ndarray,
        state: FrameState,
        source_size: tuple[int, int],
    ) -> None:
        self.frame_state = state
        self.occluder_map = occluder_map
        self.background = segmented.background.transpose(1, 2, 0)
        zoom = math.sqrt(_PANEL_PIXELS / math.prod(source_size))
        self.panel_size = max(round(source_size[0] * zoom), 2), max(round(source_size[1] * zoom), 2)
        self._scale = np.divide(self.panel_size, footage.FRAME_SIZE)
        self._font = ImageFont.load_default(13)
        # An object stays in front of an occluder that it was observed in front of.
        self._occlusion_masks = [
            (occluder_map > 0) & ~np.isin(occluder_map, self._find_occluders_behind(appearance))
            for appearance in state.appearances
        ]

    def render_frames(self, trajectories: np.ndarray, step_seconds: float) -> Iterator[np.ndarray]:
        """Yield one image per step of `trajectories` (samples, steps, objects, 2).

        Each image has one panel per sample. `step_seconds` is negative for a backward rollout.
        """
        columns = math.ceil(math.sqrt(len(trajectories)))
        cell_size = np.add(self.panel_size, _PANEL_GAP_PIXELS)
        size = cell_size * (columns, math.ceil(len(trajectories) / columns)) - _PANEL_GAP_PIXELS
        for step in range(trajectories.shape[1]):
            canvas = Image.new("RGB", size.tolist(), "white")
            for index, trajectory in enumerate(trajectories):
                corner = cell_size * divmod(index, columns)[::-1]
                title = f"{step * step_seconds:+.1f} s" if step else "now"
                canvas.paste(self._render_panel(trajectory[: step + 1], title), corner.tolist())
            yield np.asarray(canvas)

    def render_image(self, positions: np.ndarray) -> np.ndarray:
        """Return a uint8 image (80, 128, 3). Less visible objects are drawn further back."""
        image = self.background.copy()
        for row in np.argsort(self.frame_state.detections[:, VISIBLE_FRACTION]):
            appearance = self.frame_state.appearances[row]
            if appearance.sprite.size:
                sprite = Image.fromarray(
                    (255 * appearance.sprite.clip(0, 1)).astype(np.uint8).transpose(1, 2, 0)
                )
                left, top = appearance.anchor - positions[row]
                translated = np.asarray(
                    sprite.transform(
                        footage.FRAME_SIZE,
                        Image.Transform.AFFINE,
                        (1, 0, left, 0, 1, top),
                        Image.Resampling.BILINEAR,
                    )
                )
                opacity = translated[..., 3:] / 255 * ~self._occlusion_masks[row][..., None]
                image += opacity * (translated[..., :3] - image)
        return image.round().astype(np.uint8)

    def _render_panel(self, trajectory: np.ndarray, title: str) -> Image.Image:
        """Render a step with the number and trail of each object, and a box if it is occluded."""
        panel = Image.fromarray(self.render_image(trajectory[-1])).resize(
            self.panel_size, Image.Resampling.BICUBIC
        )
        draw = ImageDraw.Draw(panel)

        def draw_text(position: np.ndarray, text: str) -> None:
            draw.text(
                position.tolist(), text, "white", self._font, stroke_width=1, stroke_fill="black"
            )

        for row, identity in enumerate(self.frame_state.identities):
            trail = trajectory[:, row] * self._scale
            size = self.frame_state.posteriors[row, OBJECT_SIZE]
            low = trail[-1] - size * self._scale / 2
            high = trail[-1] + size * self._scale / 2
            draw.line(trail.ravel().tolist(), "white")
            occluded_pixels = self._occlusion_masks[row][get_box_slices(trajectory[-1, row], size)]
            is_undetected = (
                len(trajectory) == 1 and self.frame_state.detections[row, VISIBLE_FRACTION] < 0.5
            )
            if is_undetected or 2 * occluded_pixels.sum() > occluded_pixels.size:
                draw.rectangle([*low, *high], None, "white")
            draw_text(np.array([high[0] + 2, low[1] - 4]), str(identity.number or "?"))
        draw_text(np.array([4, 2]), title)
        return panel

    def _find_occluders_behind(self, appearance: Appearance) -> np.ndarray:
        box = get_box_slices(
            appearance.detection[POSITION], appearance.detection[DETECTED_SIZE] + 2
        )
        occluder_numbers = self.occluder_map[box][appearance.sprite[3] > 0.5]
        return np.flatnonzero(np.bincount(occluder_numbers) > 0.2 * len(occluder_numbers))
