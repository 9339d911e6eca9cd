from oddmill.registry.batches import read_admitted_data
from oddmill.registry.gate.comparison import (
    HoldoutSet,
    compare_on_synthetic_anomalies,
    compare_scorers,
)
from oddmill.settings import GateSettings
from oddmill.training.sampling import group_by_batch, load_segment_training_rows


def test_the_synthetic_comparison_alone_equals_that_of_the_full_comparison(three_versions_template):
    project = three_versions_template.project
    challenger = three_versions_template.versions.load_scorer(3)
    champion = three_versions_template.versions.load_scorer(1)
    admitted = read_admitted_data(project)
    rows = load_segment_training_rows(project.partition_store, admitted, project.settings, "")
    holdout = HoldoutSet.from_batches(group_by_batch(rows), challenger, (), 1_200)

    arguments = (challenger, champion, holdout, GateSettings(), 7)
    assert compare_on_synthetic_anomalies(*arguments) == compare_scorers(*arguments)["probes"]
    arguments = (challenger, champion, holdout, GateSettings(min_rows=100_000), 7)
    assert "probes" not in compare_scorers(*arguments)
    assert compare_on_synthetic_anomalies(*arguments) is None
