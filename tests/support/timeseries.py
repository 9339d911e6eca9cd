"""Synthetic sensor streams with known anomalies."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter


def make_pump_series(steps=300, seed=0, start=0, names=("a", "b")):
    """Return one row per pump and minute, with an autoregressive flow and a correlated power."""
    rng = np.random.default_rng(seed)
    parts = []
    for name in names:
        flow = lfilter([1], [1, -0.8], rng.normal(0, 1, steps + 50))[50:]
        minutes = pd.to_timedelta(start + np.arange(steps), "min")
        columns = {"flow": 50 + flow, "power": 20 + flow / 2 + rng.normal(0, 0.3, steps)}
        at = pd.Timestamp("2024-03-01") + minutes
        parts.append(
            pd.DataFrame({"at": at, "pump": name} | columns).round({"flow": 3, "power": 3})
        )
    return pd.concat(parts).sort_values("at", kind="stable", ignore_index=True)


def inject_anomaly(frame, column, first, last, change, pump="a"):
    """Returns the frame with `change` added over those of the pump's steps, and those rows."""
    rows = frame.index[frame["pump"] == pump][first:last]
    frame = frame.copy()
    frame.loc[rows, column] += change
    return frame, rows
