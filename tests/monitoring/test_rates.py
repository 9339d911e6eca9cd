from oddmill.monitoring.log import PredictionLog
from oddmill.monitoring.rates import compute_alarm_rates
from support import make_clip_table, query_sqlite, score_dataframe


def test_alarm_rates_are_hourly_until_the_log_spans_days(project_fixture):
    prediction_log = PredictionLog(project_fixture.project)
    assert compute_alarm_rates(prediction_log)[1] == []
    predictions = score_dataframe(project_fixture, make_clip_table(500, 1, intruders=20))
    period_seconds, [period] = compute_alarm_rates(prediction_log)
    assert (period_seconds, *period[1:]) == (3_600, 520, predictions["is_anomaly"].sum(), [1])

    query_sqlite(prediction_log.list_daily_files()[0], "UPDATE blocks SET at = at - 3 * 86400")
    score_dataframe(project_fixture, make_clip_table(300, 2))
    period_seconds, periods = compute_alarm_rates(prediction_log)
    assert (period_seconds, [period.row_count for period in periods]) == (86_400, [520, 300])
