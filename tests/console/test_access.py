import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

from playwright.sync_api import expect

from support import make_clip_table, score_dataframe

TOKEN = "a-long-enough-secret"
ROLLBACK_FORM = {"action": "rollback", "reason": "no reason"}


def test_foreign_hosts_and_origins_are_rejected(
    project_with_three_versions, start_console, page, tmp_path
):
    client = start_console(project_with_three_versions)
    assert client.get("/", headers={"host": "localhost:1"}).status_code == 200
    for host in ("rebound.example", "localhost.example", "127.0.0.1.example:80"):
        headers = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
        assert client.get("/", headers=headers).status_code == 403
        assert client.post("/versions/3", data=ROLLBACK_FORM, headers=headers).status_code == 403
    for origin in ("http://other.example", "null", ""):
        response = client.post("/versions/3", data=ROLLBACK_FORM, headers={"origin": origin})
        assert response.status_code == 403
    response = client.get("/versions/3", params=ROLLBACK_FORM)
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]

    # A page on another port of this machine is same-site, but cross-origin.
    (tmp_path / "index.html").write_text(
        f'<form method="post" action="{client.url}/versions/3"><input name="reason" value="x">'
        '<button name="action" value="rollback">Go</button></form>'
    )
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        page.get_by_role("button").click()
        expect(page.get_by_role("alert")).to_have_attribute("data-code", "cross_origin_request")
        page.close()
        server.shutdown()
    assert project_with_three_versions.ledger_state.champion == 3


def test_non_loopback_address_requires_the_consoles_own_token(one_version_template):
    result = one_version_template.run_cli("ui", "--host", "0.0.0.0", expect=1, ODDMILL_TOKEN=TOKEN)
    assert result.error_code == "token_required"
    assert "16" in result.stderr
    assert "ODDMILL_UI_TOKEN" in result.stderr


def test_read_only_console_requires_sign_in_and_rejects_changes(
    project_with_three_versions, start_console, page
):
    fixture = project_with_three_versions
    predictions = score_dataframe(fixture, make_clip_table(200, 1, 5_000, intruders=1))
    prediction_id = predictions["prediction_id"][0]
    client = start_console(fixture, "--read-only", ODDMILL_UI_TOKEN=TOKEN)
    last_entry = fixture.versions.ledger.get_last_entry()
    for path in ("/", "/versions/3/bundle.zip", "/data-docs/index.html", "/predictions/1/media"):
        assert client.get(path).status_code == 401
    assert client.post("/verify").status_code == 401
    assert client.post("/login", data={"token": TOKEN + "é"}).status_code == 401
    assert client.get("/", headers={"authorization": f"Bearer {TOKEN}"}).status_code == 200

    page.goto(f"{client.url}/versions/2")
    page.keyboard.type(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Version 2")
    assert TOKEN not in str(page.context.cookies())
    assert page.evaluate("document.cookie") == ""
    for path in ("/", "/review", "/versions", "/open/mlflow"):
        assert page.goto(client.url + path).ok
        assert page.locator("form").count() == 0

    response = client.post("/login", data={"token": TOKEN, "next": "//other.example"})
    assert response.headers["location"] == "/"
    for path, form in [
        ("/versions/3", ROLLBACK_FORM),
        ("/review", {"action": "normal", "prediction": prediction_id, "why": "top"}),
        ("/", {"action": "run"}),
        ("/open/mlflow", {}),
    ]:
        response = client.post(path, data=form)
        assert response.status_code == 403
        assert 'data-code="read_only"' in response.text
    assert fixture.versions.ledger.get_last_entry() == last_entry
