import sqlite3
from contextlib import closing

import pytest

from oddmill.errors import DataError, SettingsError
from oddmill.io.sql import hash_query_result, read_query
from oddmill.io.urls import extract_secrets, resolve_url
from oddmill.pipeline.creation import create_project
from support import FAST_TRAINING_CONFIG, ProjectFixture, make_clip_table, query_sqlite, raises_code
from support.servers import PostgresServer


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "clips.db")) as connection:
        make_clip_table(300).to_sql("clips", connection, index=False)
    return tmp_path / "clips.db"


def test_pipeline_retrains_only_after_database_change(tmp_path, database):
    query = "SELECT * FROM clips WHERE 'a:b%' LIKE 'a:%' ORDER BY random()"
    create_project(
        tmp_path / "project", {"source": f"sqlite:///{database}", "query": query, "id": "clip"}
    )
    project_fixture = ProjectFixture(tmp_path / "project")
    project_fixture.update_settings(training=FAST_TRAINING_CONFIG)
    assert "fit" in project_fixture.run_pipeline()
    assert project_fixture.run_pipeline() == []
    query_sqlite(database, "UPDATE clips SET motion = motion + 1 WHERE clip < 40")
    assert "fit" in project_fixture.run_pipeline()


@pytest.mark.parametrize("query", ["DELETE FROM clips RETURNING *", "DROP TABLE clips"])
def test_query_cannot_modify_source(database, query):
    with raises_code("source_unavailable", "readonly", error_class=DataError):
        list(read_query(f"sqlite:///{database}", query))
    assert query_sqlite(database, "SELECT count(*) FROM clips") == [(300,)]


def test_missing_table_or_database_raises(database, tmp_path):
    with raises_code("source_unavailable", "no such table: clip", error_class=DataError):
        list(read_query(f"sqlite:///{database}", "SELECT * FROM clip"))
    with raises_code("missing_source", "other.db", error_class=DataError):
        list(read_query(f"sqlite:///{tmp_path}/other.db", "SELECT 1"))
    assert not (tmp_path / "other.db").exists()


def test_secrets_are_replaced_with_environment_variables(monkeypatch):
    stored_url, secrets = extract_secrets(
        "postgresql://ml:p%40ss%2F1@localhost/db?sslpassword=abc&sslmode=require"
    )
    assert stored_url.startswith("postgresql://ml:${ODDMILL_DB_PASSWORD}@localhost/db")
    assert "abc" not in stored_url
    with raises_code(
        "missing_environment_variable", "ODDMILL_DB_PASSWORD", error_class=SettingsError
    ):
        resolve_url(stored_url)
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    url = resolve_url(stored_url)
    assert url.password == "p@ss/1"
    assert dict(url.query) == {"sslpassword": "abc", "sslmode": "require"}


def test_postgresql_streams_rows_and_rejects_writes(monkeypatch):
    with PostgresServer() as server:
        server.wait_until_ready()
        url = server.create_database("source")
        monkeypatch.setenv("DB_PASSWORD", server.password)
        # The last row fails, so a driver that fetched them all at once would give none.
        query = "SELECT n, 1.5 / (5000 - n) AS x, '100%' FROM generate_series(1, {}) AS n;"
        chunks = read_query(url, query.format(5_000), chunk_bytes=4_800)
        assert [next(chunks).frame.index[-1] for _ in range(2)] == [100, 200]
        with raises_code("query_failed", "division by zero", error_class=DataError):
            list(chunks)
        small_chunks = list(read_query(url, query.format(250), 4_800))
        large_chunks = list(read_query(url, query.format(250), 1 << 20))
        assert (len(small_chunks), len(large_chunks)) == (3, 1)
        assert hash_query_result(small_chunks) == hash_query_result(large_chunks)
        server.execute_sql("CREATE SEQUENCE counter", "source")
        with raises_code("query_failed", "read-only", error_class=DataError):
            list(read_query(url, "SELECT nextval('counter')"))
