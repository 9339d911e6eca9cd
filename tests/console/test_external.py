"""The real MLflow and Prefect servers, started from the console."""

import re

import httpx
import pytest

from support import find_processes_in, wait_until

LINK_PATTERN = re.compile(r'href="(http://127.0.0.1:\d+)(/[^"]*)"')


def start_external_ui(client, tool_name):
    """Return the base URL of the tool's UI, and the path of version 1 in it."""
    assert client.post(f"/open/{tool_name}").status_code == 303
    path = f"/open/{tool_name}?version=1"
    return wait_until(lambda: LINK_PATTERN.search(client.get(path).text), 180).groups()


@pytest.mark.long
@pytest.mark.parametrize("stop_method", ["terminate", "kill"])
def test_both_uis_show_the_projects_records_and_exit_with_the_console(
    project_fixture, start_console, stop_method
):
    client = start_console(project_fixture)
    registration = project_fixture.versions.get_version(1).registration

    with httpx.Client(trust_env=False, timeout=60) as tool_client:
        url, version_path = start_external_ui(client, "mlflow")
        response = tool_client.get(f"{url}/api/2.0/mlflow/model-versions/get?name=clips&version=1")
        assert response.json()["model_version"]["run_id"] == registration.mlflow_run
        assert version_path == "/#/models/clips/versions/1"
        assert "<html" in tool_client.get(url).text

        url, version_path = start_external_ui(client, "prefect")
        password_path = project_fixture.root / ".oddmill/prefect/password"
        auth = tuple(password_path.read_text().strip().split(":"))
        response = tool_client.get(f"{url}/api/flow_runs/{registration.prefect_run}", auth=auth)
        assert response.json()["state_name"] == "Completed"
        assert version_path.endswith(registration.prefect_run)

    assert find_processes_in(project_fixture.root)
    getattr(client.process, stop_method)()
    client.process.wait(60)
    wait_until(lambda: not find_processes_in(project_fixture.root))
