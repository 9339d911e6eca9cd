from oddmill.labeling.review import build_review_queue
from support import make_clip_table, score_dataframe


def test_the_queue_starts_with_the_highest_logged_score(project_fixture):
    champion = project_fixture.versions.load_scorer()
    assert build_review_queue(project_fixture.project, champion) is None
    scored = score_dataframe(project_fixture, make_clip_table(300, 1, 5_000, intruders=3))
    queue = build_review_queue(project_fixture.project, champion)
    assert queue.alarm_count == scored["is_anomaly"].sum()
    expected_id = scored["prediction_id"][scored["score"].idxmax()]
    assert queue.select_next_item({}, 0).prediction_id == expected_id
