from oddmill.labeling.annotations import Annotation, AnnotationStore
from oddmill.labeling.review import build_review_queue
from oddmill_flows.reviews import commit_annotations
from support import make_clip_table, score_dataframe


def test_annotations_are_committed_once_whether_inputs_or_digests_were_logged(project_fixture):
    input_ids = score_dataframe(project_fixture, make_clip_table(3, 1, 5_000))["prediction_id"]
    project_fixture.update_settings(predictions={"inputs": "digests"})
    digest_ids = score_dataframe(project_fixture, make_clip_table(3, 2, 6_000))["prediction_id"]
    project = project_fixture.project
    assert build_review_queue(project, project_fixture.versions.load_scorer()).row_count == 6
    store = AnnotationStore(project)
    for prediction_id, label in [
        (input_ids[0], "normal"),
        (input_ids[0], "anomalous"),
        (input_ids[1], "skipped"),
        (digest_ids[0], "normal"),
        ("0123456789ab-1", "normal"),
    ]:
        store.add_annotation(Annotation(prediction_id, label, "top", "test"))
    assert commit_annotations(project)
    assert commit_annotations(project) is None
    entries = project_fixture.versions.ledger.find_entries("label")
    counts = [(entry.body.details.rows, entry.body.details.anomalies) for entry in entries]
    assert counts == [(1, 0), (1, 1)]
    store.delete_pending(input_ids[0])
    assert store.count_annotations() == 4
