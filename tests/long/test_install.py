"""The demo from an installed package, outside the checkout and with its own dependencies."""

import json
import sys

import pytest

from support import REPOSITORY_ROOT, run_command

pytestmark = pytest.mark.long


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_from_an_install(tmp_path, origin):
    """The wheel gets the locked versions, and the git URL the latest that its bounds allow."""
    requirement = [f"git+{REPOSITORY_ROOT.as_uri()}"]
    if origin == "wheel":
        run_command("build", "--out-dir", tmp_path, REPOSITORY_ROOT, program="uv")
        requirement = [
            *tmp_path.glob("*.whl"),
            "--constraints",
            REPOSITORY_ROOT / "requirements.lock",
        ]
    venv = tmp_path / "venv"
    run_command("venv", "--python", sys.executable, venv, program="uv")
    run_command("pip", "install", "--python", venv, *requirement, program="uv")

    program = "import oddmill_flows; print(oddmill_flows.__file__)"
    import_result = run_command("-c", program, program=venv / "bin/python", cwd=tmp_path)
    assert import_result.stdout.startswith(str(venv))
    demo = run_command("demo", program=venv / "bin/oddmill", cwd=tmp_path)
    assert "Clip 201 " in demo.stdout
    verification = run_command(
        "-C", "aurora-demo", "verify", "--json", program=venv / "bin/oddmill", cwd=tmp_path
    )
    assert json.loads(verification.stdout)["ok"]
