"""The listen address, the Host check and the token."""

import pytest

from oddmill.serving.access import AccessPolicy, ListenAddress
from support import make_clip_table, run_scoring_server

TOKEN = "a-long-enough-test-token"


@pytest.mark.parametrize(
    ("host", "is_allowed"),
    [
        (b"localhost", True),
        (b"LocalHost:8000", True),
        (b"127.0.0.1:8000", True),
        (b"[::1]:8000", True),
        (b"127.0.0.2", True),
        (b"127.0.0.3", True),
        (b"localhost.example", False),
        (b"127.0.0.1.example:80", False),
        (b"localhost:example", False),
        (None, True),
    ],
)
def test_without_a_token_the_host_must_be_a_loopback_name(host, is_allowed):
    policy = AccessPolicy(ListenAddress("127.0.0.2", 8000, None))
    assert policy.is_host_allowed({b"host": host} if host else {}) == is_allowed


def test_only_the_configured_token_matches():
    policy = AccessPolicy(ListenAddress("127.0.0.1", 8000, TOKEN))
    assert policy.matches_token(TOKEN)
    assert not any(map(policy.matches_token, ["", TOKEN[:-1], f"{TOKEN}é"]))
    assert not AccessPolicy(ListenAddress("127.0.0.1", 8000, None)).matches_token("")


def test_non_loopback_address_requires_a_token(one_version_template):
    result = one_version_template.run_cli("serve", "--host", "0.0.0.0", expect=1)
    assert result.error_code == "token_required"
    assert "ODDMILL_TOKEN" in result.stderr


def test_token_is_enforced_except_on_health_checks(project_fixture):
    records = make_clip_table(1).to_dict("records")
    with run_scoring_server(project_fixture, ODDMILL_TOKEN=TOKEN) as client:
        for header, status in (("", 401), (f"Bearer {TOKEN[:-1]}", 401), (f"Bearer {TOKEN}", 200)):
            response = client.post("/score", json=records, headers={"Authorization": header})
            assert response.status_code == status
        for path, status in (("/metrics", 401), ("/docs", 401), ("/health", 200)):
            assert client.get(path).status_code == status
    assert TOKEN not in client.process.log.read_text()


@pytest.mark.parametrize("host", ["example", ""])
def test_host_that_is_not_an_ip_address_is_rejected(one_version_template, host):
    result = one_version_template.run_cli("serve", "--host", host, expect=1)
    assert result.error_code == "invalid_host"
    assert repr(host) in result.stderr
