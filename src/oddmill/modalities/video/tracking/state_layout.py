"""The column layouts of the two arrays that the scene models exchange, with one row per object.

A detection is the output of the localizer for one image. A state estimate is the state of the
motion model. Lengths are in model pixels, and times in steps.
"""

import numpy as np

FEATURE_SIZE = 8
LATENT_SIZE = 2
HIDDEN_SIZE = 32
NEXT_INPUT_SIZE = FEATURE_SIZE + 6
# Colors within this distance may belong to one object. The localizer receives at most
# `MAX_DISTRACTORS` other objects of similar color.
MAX_COLOR_DISTANCE = 0.3
MAX_DISTRACTORS = 2

POSITION = slice(0, 2)

# A detection: position, its log variance, size, visible fraction (0 if undetected), CNN features.
DETECTION_LAYOUT = (2, 2, 2, 1, FEATURE_SIZE)
DETECTED_SIZE = slice(4, 6)
VISIBLE_FRACTION = 6

# A state estimate: position, velocity, their per-axis variances and covariance, size, whether it is
# initialized, and the latent, next input and hidden state of the SRNN.
STATE_LAYOUT = (2, 2, 2, 2, 2, 2, 1, LATENT_SIZE, NEXT_INPUT_SIZE, HIDDEN_SIZE)
VELOCITY, VARIANCE, VELOCITY_VARIANCE, COVARIANCE, OBJECT_SIZE = (
    slice(start, start + 2) for start in range(2, 12, 2)
)
IS_INITIALIZED = 12


def make_initial_states(count: int) -> np.ndarray:
    """Return `count` uninitialized state estimates."""
    return np.zeros((count, sum(STATE_LAYOUT)), np.float32)


def compute_position_entropy(estimates: np.ndarray) -> np.ndarray:
    """Return the entropy of the position of each of `estimates`, in nats."""
    return np.log(2 * np.pi * np.e * estimates[..., VARIANCE]).sum(-1) / 2
