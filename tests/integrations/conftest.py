import itertools

import pytest

from support.servers import PostgresServer, SeaweedServer
from support.team import TeamFixture

_team_numbers = itertools.count()


@pytest.fixture(scope="session")
def servers():
    """One pair for the process, since s3fs and MLflow cache their clients with the address."""
    with SeaweedServer() as s3, PostgresServer() as postgres:
        postgres.wait_until_ready()
        s3.wait_until_ready()
        yield postgres, s3


@pytest.fixture
def team(servers, tmp_path, monkeypatch):
    """Empty databases and an empty prefix in the bucket, and the credentials for them."""
    team = TeamFixture(*servers, f"team{next(_team_numbers)}", tmp_path)
    for name, value in team.env.items():
        monkeypatch.setenv(name, value)
    return team
