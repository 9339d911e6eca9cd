"""A retrain with one model per site, against direct `oddmill.fit` calls.

    python benchmarks/sites.py [--sites 200] [--rows 300] [--budget 10]

The data is simulated Aurora clips. Every site gets --rows rows on each of two nights, and the
second night's run is timed: it screens, trains, registers and gates every model. The direct calls
fit the same rows in a warm process.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import oddmill
from oddmill.demo.aurora import simulate_clip_features


def simulate_night(night: int, site_count: int, rows_per_site: int) -> pd.DataFrame:
    clips = simulate_clip_features(
        site_count * rows_per_site, night, night * site_count * rows_per_site, 0
    )
    site = clips.index % site_count
    return clips.assign(site="site-" + site.astype(str), brightness=clips["brightness"] + site % 20)


def get_cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("sites", 200), ("rows", 300), ("budget", 10.0)):
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    nights = [simulate_night(night, options.sites, options.rows) for night in (1, 2)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        source = Path(temporary_directory, "nights")
        settings_path = Path(temporary_directory, "p/oddmill.yaml")
        source.mkdir()

        def run_oddmill(*arguments: str) -> None:
            subprocess.run(
                [sys.executable, "-m", "oddmill", *arguments], cwd=temporary_directory, check=True
            )

        nights[0].to_csv(source / "1.csv", index=False)
        run_oddmill("init", "p", "--data", "nights", "--id", "clip", "--per", "site", "--json")
        text = settings_path.read_text().replace("budget: 10 ", f"budget: {options.budget} ")
        text += f"per:\n  min_rows: {options.rows}\n"
        # The first night only creates champions, so it trains the fastest candidate.
        settings_path.write_text(text.replace("candidates: []", "candidates: [mahalanobis]"))
        run_oddmill("-C", "p", "run")
        settings_path.write_text(text)
        nights[1].to_csv(source / "2.csv", index=False)
        start_times = time.perf_counter(), get_cpu_seconds()
        run_oddmill("-C", "p", "run")
        run_times = time.perf_counter() - start_times[0], get_cpu_seconds() - start_times[1]

    frames = [rows.drop(columns="site") for _, rows in pd.concat(nights).groupby("site")]
    fit_options = {"id": "clip", "training": {"budget": options.budget}}
    oddmill.fit(frames[0], **fit_options)
    start_times = time.perf_counter(), get_cpu_seconds()
    for frame in frames:
        oddmill.fit(frame, **fit_options)
    fit_times = time.perf_counter() - start_times[0], get_cpu_seconds() - start_times[1]
    for clock, run_seconds, fit_seconds in zip(("wall", "CPU"), run_times, fit_times, strict=True):
        print(
            f"{clock}: run {run_seconds:.0f} s, direct fits {fit_seconds:.0f} s,"
            f" ratio {run_seconds / fit_seconds:.2f}"
        )


if __name__ == "__main__":
    main()
