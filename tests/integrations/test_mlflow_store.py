from oddmill.integrations.mlflow import store as store_module
from oddmill.integrations.mlflow.client import get_latest_revision
from oddmill.project.factories import open_embedded_mlflow_store


def test_the_latest_schema_revision_is_tested():
    assert get_latest_revision() in store_module.TESTED_SCHEMA_REVISIONS


def test_an_untested_revision_gives_the_same_results_through_the_client(
    project_with_three_versions, monkeypatch
):
    project = project_with_three_versions.project
    registrations = {
        number: project_with_three_versions.versions.get_version(number).registration
        for number in (1, 2, 3)
    }
    run_ids = [registration.mlflow_run for registration in registrations.values()]
    client = open_embedded_mlflow_store(project).client
    client.delete_run(run_ids[0])
    client.delete_model_version("clips", "2")
    client.set_registered_model_alias("clips", "challenger", "1")
    queries = [
        lambda store: store.get_aliases("clips"),
        lambda store: store.get_aliases("unknown"),
        lambda store: store.find_active_runs("clips", [*run_ids, "0" * 32]),
        lambda store: store.get_version_sources("clips"),
        lambda store: store.get_version_sources("unknown"),
    ]
    sources = {n: registrations[n].path.removeprefix("mlflow/artifacts") for n in (1, 3)}
    expected = [{"champion": 3, "challenger": 1}, {}, set(run_ids[1:]), sources, {}]

    def assert_results(uses_client):
        for query, result in zip(queries, expected, strict=True):
            store = open_embedded_mlflow_store(project)
            assert query(store) == result
            assert ("client" in vars(store)) == uses_client

    assert_results(uses_client=False)
    monkeypatch.setattr(store_module, "TESTED_SCHEMA_REVISIONS", frozenset())
    assert_results(uses_client=True)
