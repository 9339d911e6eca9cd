"""The SRNN's forecast of a pedestrian's next position, against a constant-velocity Kalman filter.

Each is fitted to one scene and tested on the other. The directory holds zara01.csv and zara02.csv
with the columns frame, track, x and y in metres (UCY Zara, Lerner et al. 2007, through OpenTraj).

python benchmarks/track_forecast.py TRACKS_DIRECTORY
"""

import argparse
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, stats

import oddmill
from oddmill.modalities.timeseries.estimators.next_step import INTERVAL_COVERAGE

# Two positions give a velocity. Before that, a forecast tests the prior and not the model.
WARMUP_STEPS = 2


def pad_tracks(scene: pd.DataFrame) -> np.ndarray:
    """Return (tracks, max_steps, 2), padded with NaN. Frames must be evenly spaced."""
    scene = scene.sort_values("frame")
    if scene.groupby("track")["frame"].diff().nunique() != 1:
        raise SystemExit("column 'frame' must be evenly spaced within each track")
    track = pd.factorize(scene["track"])[0]
    step = scene.groupby("track").cumcount().to_numpy()
    tracks = np.full((track.max() + 1, step.max() + 1, 2), np.nan)
    tracks[track, step] = scene[["x", "y"]]
    return tracks


def compute_kalman_residuals(
    tracks: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return residuals (m, 2) and their covariances (m, 2, 2), from each track's third step on.

    `noise` holds the Cholesky factors of the acceleration's and the measurement's covariances.
    """
    acceleration, measurement = (
        factor @ factor.T
        for factor in (np.array([[a, 0], [b, c]]) for a, b, c in noise.reshape(2, 3))
    )
    transition = np.kron([[1, 1], [0, 1]], np.eye(2))
    # The velocity changes first and the position follows. Any smoother noise within a step is this
    # model with another measurement noise.
    process = np.kron(np.ones((2, 2)), acceleration)
    state = np.column_stack([tracks[:, 0], np.zeros((len(tracks), 2))])
    covariance = np.kron(np.diag([1, 0]), measurement) + np.diag([0, 0, 100, 100])
    residuals = []
    covariances = []
    for observed in tracks.transpose(1, 0, 2)[1:]:
        state = state @ transition.T
        covariance = transition @ covariance @ transition.T + process
        residuals.append(observed - state[:, :2])
        covariances.append(covariance[:2, :2] + measurement)
        gain = covariance[:, :2] @ np.linalg.inv(covariances[-1])
        state = state + residuals[-1] @ gain.T
        covariance = covariance - gain @ covariance[:2]
    residual_array = np.array(residuals[WARMUP_STEPS - 1 :])
    step, track = np.nonzero(~np.isnan(residual_array[..., 0]))
    return residual_array[step, track], np.array(covariances[WARMUP_STEPS - 1 :])[step]


def compute_log_likelihood(residuals: np.ndarray, covariances: np.ndarray) -> float:
    squares = np.einsum("mi,mij,mj->m", residuals, np.linalg.inv(covariances), residuals)
    return -np.mean(squares + np.linalg.slogdet(2 * np.pi * covariances)[1]) / 2


def measure_kalman(train: pd.DataFrame, test: pd.DataFrame) -> dict[str, float]:
    """Both noises are fitted by maximum likelihood, with their correlations."""
    tracks = pad_tracks(train)
    scale = np.nanstd(np.diff(tracks, 2, axis=1))
    optimum = optimize.minimize(
        lambda noise: -compute_log_likelihood(*compute_kalman_residuals(tracks, scale * noise)),
        [1, 0, 1, 0.3, 0, 0.3],
        method="L-BFGS-B",
    )
    residuals, covariances = compute_kalman_residuals(pad_tracks(test), scale * optimum.x)
    half_widths = stats.norm.ppf((1 + INTERVAL_COVERAGE) / 2) * np.sqrt(
        covariances.diagonal(axis1=1, axis2=2)
    )
    return {
        "steps": len(residuals),
        "log likelihood": compute_log_likelihood(residuals, covariances),
        "coverage %": 100 * np.mean(np.abs(residuals) <= half_widths),
        "width cm": 200 * half_widths.mean(),
    }


def measure_srnn(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> dict[str, float]:
    scorer = oddmill.fit(train, seed=seed, time="frame", series="track")
    is_after_warmup = (
        test.sort_values("frame").groupby("track").cumcount().sort_index() >= WARMUP_STEPS
    )
    forecast = scorer.forecast(test)[is_after_warmup]
    observed = test.loc[is_after_warmup, ["x", "y"]].to_numpy()
    low, high = (forecast[[f"x_{end}", f"y_{end}"]].to_numpy() for end in ("low", "high"))
    return {
        "steps": len(observed),
        "log likelihood": forecast["log_likelihood"].mean(),
        "coverage %": 100 * np.mean((low <= observed) & (observed <= high)),
        "width cm": 100 * np.mean(high - low),
        "alarms %": 100 * scorer.score(test)["is_anomaly"].mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    scenes = {name: pd.read_csv(options.directory / f"{name}.csv") for name in ("zara01", "zara02")}
    results = {}
    for train_name, test_name in permutations(scenes):
        direction = f"{train_name} to {test_name}"
        train = scenes[train_name]
        test = scenes[test_name]
        results[direction, "Kalman filter"] = measure_kalman(train, test)
        for seed in range(options.seeds):
            results[direction, f"SRNN, seed {seed}"] = measure_srnn(train, test, seed)
    print(
        f"Per step, in nats for positions in metres;"
        f" {INTERVAL_COVERAGE:.0%} intervals per coordinate:"
    )
    print(pd.DataFrame(results).T.astype({"steps": int}).round(2).to_string())


if __name__ == "__main__":
    main()
