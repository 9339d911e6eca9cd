"""The time of `status`, `history` and `lineage` with 10 and with 10,000 ledger entries.

python benchmarks/ledger_scale.py
"""

import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

from tqdm import trange

from oddmill.demo.aurora import simulate_clip_features
from oddmill.project.context import Project
from oddmill.registry.ledger.entries import Change
from oddmill.registry.ledger.store import Ledger

COMMANDS = (["status"], ["history"], ["lineage"], ["lineage", "--at", "2999-01-01"], ["verify"])


def main() -> None:
    with tempfile.TemporaryDirectory() as root:

        def run_oddmill(*arguments: str) -> None:
            subprocess.run(
                [sys.executable, "-m", "oddmill", *arguments],
                cwd=root,
                check=True,
                capture_output=True,
            )

        simulate_clip_features(1_500, 0).to_csv(Path(root, "clips.csv"), index=False)
        run_oddmill("init", ".", "--data", "clips.csv")
        run_oddmill("run")
        ledger = Ledger(Project(Path(root)))
        # Copies of the real entries, as written by nightly runs that reject every challenger.
        batch, verdict = (
            ledger.find_entries(kind)[0].body.details for kind in ("batch", "verdict")
        )
        for entry_count in (10, 10_000):
            for seq in trange(ledger.read_database_head().seq, entry_count, disable=None):
                rejection = Change(
                    "verdict", seq, verdict.model_copy(update={"action": "keep", "champion": 1})
                )
                ledger.append_change(rejection if seq % 2 else Change("batch", f"{seq:08x}", batch))
            for command in COMMANDS:
                seconds = min(timeit.repeat(partial(run_oddmill, *command), number=1, repeat=5))
                print(f"{entry_count:>6} entries  {' '.join(command[:2]):<14}{seconds:6.3f} s")


if __name__ == "__main__":
    main()
