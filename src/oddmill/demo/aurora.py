"""Simulated motion features of Aurora's camera clips, for the demo."""

import numpy as np
import pandas as pd

INTRUDER_FEATURES = {"motion": 70.0, "blobs": 1, "active_sec": 23.0, "brightness": 54.0}


def simulate_clip_features(
    count: int, seed: int, first_clip: int = 1, intruders: int = 1
) -> pd.DataFrame:
    """Return `count` normal rows followed by `intruders` anomalous ones, with ids from
    `first_clip`.

    In normal clips, motion, blob count and active time are correlated. An intruder has high motion
    and active time but one blob, so only the combination of its values is anomalous.
    """
    rng = np.random.default_rng(seed)
    activity = rng.random(count)
    normal_clips = pd.DataFrame(
        {
            "motion": 20 + 60 * activity + rng.normal(0, 3, count),
            "blobs": np.round(1 + 8 * activity + rng.normal(0, 0.5, count)).astype(int),
            "active_sec": 4 + 22 * activity + rng.normal(0, 1.5, count),
            "brightness": 55 + rng.normal(0, 6, count),
        }
    )
    clips = pd.concat(
        [normal_clips, *[pd.DataFrame([INTRUDER_FEATURES])] * intruders], ignore_index=True
    ).round(1)
    clips.insert(0, "clip", np.arange(len(clips)) + first_clip)
    return clips
