"""Four motion features per clip, for use as tabular data."""

from dataclasses import dataclass

from oddmill.modalities.video.decoding.clip import Clip
from oddmill.modalities.video.motion.analysis import analyze_motion
from oddmill.modalities.video.motion.blob_counter import BlobCounter


@dataclass(frozen=True)
class MotionFeatures:
    """The summary of one clip.

    Attributes:
        motion: The area swept by moving objects, in percent of the image.
        blobs: The number of moving objects. Objects that always touch count as one.
        active_sec: The seconds during which any object moves.
        brightness: The mean gray level, in percent.
    """

    motion: float
    blobs: int
    active_sec: float
    brightness: float


def compute_motion_features(clip: Clip) -> MotionFeatures:
    counter = BlobCounter()
    motion = 0.0
    active_seconds = 0.0
    brightness_sum = 0.0
    frame_count = 0
    for frame_motion in analyze_motion(clip):
        counter.add_frame(frame_motion)
        motion += frame_motion.change_rate * frame_motion.duration
        if len(frame_motion.boxes):
            active_seconds += frame_motion.duration
        brightness_sum += frame_motion.brightness
        frame_count += 1
    return MotionFeatures(
        round(100 * motion, 1),
        counter.blob_count,
        round(active_seconds, 1),
        round(100 * brightness_sum / frame_count, 1),
    )
