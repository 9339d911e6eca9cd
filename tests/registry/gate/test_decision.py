import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddmill.registry.gate.decision import compute_verdict
from oddmill.registry.ledger.evidence import Comparison, Evidence, Regression
from oddmill.settings import GateSettings
from oddmill.training.difference import AurocDifference


def make_comparison(low, high):
    value = (low + high) / 2
    return Comparison(
        anomalies=50,
        challenger=0.8 + value,
        champion=0.8,
        difference=AurocDifference(value=value, low=low, high=high),
    )


def compute_default_verdict(fields):
    return compute_verdict(Evidence(**{"challenger": 2, "champion": 1} | fields), GateSettings())


BETTER = make_comparison(0.02, 0.06)
SAME = make_comparison(-0.01, 0.01)
UNCERTAIN = make_comparison(-0.08, 0.08)
WORSE = make_comparison(-0.12, -0.06)
DRIFT = Regression(code="drift", version=1, message="the data has moved")
NEW_DATA = {"newer_data": True}
NEW_SETTINGS = {"changed_settings": True}
NEW_METHOD = {"changed_method": True}
NEW_SEGMENT = {"champion": None, "pooled": 1}


@pytest.mark.parametrize(
    ("fields", "check_name"),
    [
        ({"finite": False, "champion": None}, "finite"),
        ({"spread": 0, "probes": BETTER}, "spread"),
        ({"export_gap": 0.2, "probes": BETTER}, "export"),
        ({"known_normals": 500, "false_alarms": 40, "labels": BETTER}, "false alarms"),
    ],
)
def test_a_failed_check_rejects(fields, check_name):
    verdict = compute_default_verdict(fields)
    assert (verdict.action, verdict.code) == ("reject", "failed_check")
    [check] = [check for check in verdict.checks if not check.passed]
    assert (check.name, check.failure) == (check_name, verdict.reason)


@pytest.mark.parametrize(
    ("fields", "action", "code"),
    [
        ({"known_normals": 50, "false_alarms": 2, "champion": None}, "promote", "first_champion"),
        ({"champion_fault": "missing columns"} | NEW_DATA, "hold", "not_comparable"),
        ({"same_detector": True} | NEW_SETTINGS, "promote", "same_ranking"),
        ({"probes": WORSE} | NEW_DATA, "keep", "worse"),
        ({"labels": WORSE, "probes": BETTER}, "keep", "worse"),
        ({"known_anomalies": WORSE, "probes": BETTER}, "keep", "worse_on_known_anomalies"),
        ({"known_anomalies": BETTER, "probes": UNCERTAIN}, "hold", "inconclusive"),
        ({"labels": BETTER, "probes": UNCERTAIN}, "promote", "better"),
        ({"labels": SAME, "probes": WORSE} | NEW_DATA, "keep", "worse_on_synthetic_anomalies"),
        ({"probes": BETTER}, "promote", "better"),
        ({"probes": SAME} | NEW_DATA, "promote", "not_worse"),
        ({"probes": SAME} | NEW_SETTINGS, "promote", "not_worse"),
        ({"probes": SAME}, "hold", "inconclusive"),
        ({"probes": UNCERTAIN} | NEW_DATA, "hold", "inconclusive"),
        (
            {"labels": UNCERTAIN, "probes": BETTER} | NEW_DATA,
            "promote",
            "better_on_synthetic_anomalies",
        ),
        ({"labels": UNCERTAIN, "probes": SAME} | NEW_DATA, "hold", "inconclusive"),
        ({"labels": UNCERTAIN, "probes": BETTER} | NEW_SETTINGS, "hold", "inconclusive"),
        ({"probes": BETTER} | NEW_METHOD, "hold", "changed_method"),
        ({"probes": make_comparison(0.06, 0.1)} | NEW_METHOD, "promote", "better"),
        ({"labels": BETTER} | NEW_METHOD, "promote", "better"),
        ({"labels": BETTER, "regressions": [DRIFT]}, "hold", "drift"),
        ({"probes": WORSE, "regressions": [DRIFT]}, "keep", "worse"),
        ({"probes": WORSE} | NEW_SEGMENT, "keep", "worse_than_pooled"),
        ({"probes": UNCERTAIN} | NEW_SEGMENT, "promote", "first_segment_champion"),
        ({"rows": 4} | NEW_DATA, "hold", "too_few_rows"),
    ],
)
def test_the_first_matching_rule_decides(fields, action, code):
    verdict = compute_default_verdict(fields)
    assert (verdict.action, verdict.code) == (action, code), verdict.reason
    assert all(check.passed for check in verdict.checks)


@pytest.mark.parametrize(
    ("fields", "values"),
    [
        ({"known_normals": 500, "false_alarms": 40}, ["40", "500"]),
        ({"champion_fault": "missing columns"}, ["missing columns"]),
        ({"labels": BETTER, "regressions": [DRIFT]}, [DRIFT.message]),
        ({"labels": WORSE, "probes": BETTER}, ["71.0", "80.0", "-12.0", "-6.0"]),
        ({"probes": WORSE} | NEW_SEGMENT, ["version 1"]),
        ({"rows": 4}, ["4"]),
    ],
)
def test_the_reason_names_the_deciding_values(fields, values):
    reason = compute_default_verdict(fields).reason
    assert all(value in reason for value in values), reason


@given(
    st.floats(-0.3, 0.3),
    st.floats(0, 0.3),
    st.floats(0.001, 0.1),
    st.sampled_from(["labels", "probes"]),
)
def test_nothing_is_promoted_that_may_be_worse_by_the_margin(low, width, margin, basis):
    comparison = make_comparison(low, low + width)
    evidence = Evidence(challenger=2, champion=1, newer_data=True, **{basis: comparison})
    is_promoted = compute_verdict(evidence, GateSettings(margin=margin)).action == "promote"
    if low <= -margin:
        assert not is_promoted
    if low > 0:
        assert is_promoted
