from oddmill.monitoring.check import check_production
from oddmill.monitoring.log import PredictionLog
from support import make_clip_table, score_dataframe


def test_rescoring_logs_no_duplicates_and_expired_files_are_deleted(project_fixture):
    expired_path = project_fixture.project.paths.predictions / "2001-01-01.db"
    expired_path.parent.mkdir()
    expired_path.touch()
    frame = make_clip_table(5_000, 1)
    prediction_ids = score_dataframe(project_fixture, frame)["prediction_id"]
    assert score_dataframe(project_fixture, frame)["prediction_id"].equals(prediction_ids)
    assert check_production(project_fixture.versions)["rows"] == 5_000
    log = PredictionLog(project_fixture.project)
    [(batch, index)] = log.find_predictions([prediction_ids[4_500]])
    assert batch.inputs.get_columns()["motion"][index] == frame["motion"][4_500]
    assert not expired_path.exists()
