import pandas as pd
import pytest

import oddmill
import replay
from support import get_real_data_path

pytestmark = pytest.mark.long


@pytest.mark.realdata
@pytest.mark.parametrize("seed", range(20))
def test_aurora_intruder_has_the_highest_score_and_is_flagged(seed):
    frame = pd.read_csv(get_real_data_path("aurora/clips.csv"))
    result = oddmill.fit(frame, seed=seed, id="clip").score(frame.set_index("clip"))
    assert result["score"].idxmax() == 201
    assert result["is_anomaly"][201]


def test_thirty_day_replay_with_drift_an_invalid_batch_and_an_intrusion(tmp_path):
    results = replay.replay(tmp_path)
    early_results = results.loc[: replay.NIGHTLY_FROM - 1]
    assert (
        early_results["alerts"].str.contains("drift") & (early_results["run"] == "promote")
    ).any()
    assert results["run"][[replay.BROKEN, replay.INTRUSION]].tolist() == [
        "stopped by validation",
        "held for a person",
    ]
    assert results["run"][[replay.BROKEN + 1, replay.INTRUSION + 1]].tolist() == [
        "promote",
        "promote",
    ]
    assert (results["run"] == replay.APPROVED).sum() == 1
    last_result = results.iloc[-1]
    assert last_result["intrusion flagged %"] > 99
    assert last_result["false alarms %"] < 3 < 15 < last_result["never retrained %"]
