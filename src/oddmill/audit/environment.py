"""Describes the code, packages and hardware of a training run."""

import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import oddmill
from oddmill.io.source_digest import hash_modules

_PACKAGE = Path(oddmill.__file__).parent


def describe_environment(project_root: Path) -> dict[str, Any]:
    """Return the JSON record of this process, with the git state of `project_root`."""
    # Installed from a wheel, oddmill may lie inside a repository that is not its own.
    is_checkout = _PACKAGE.parent.name == "src"
    return {
        "oddmill": oddmill.__version__,
        "code": hash_modules("oddmill"),
        "oddmill_git": _get_git_state(_PACKAGE) if is_checkout else None,
        "project_git": _get_git_state(project_root),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "gpu": get_gpu_name(),
        "packages": get_installed_packages(),
    }


def get_gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def get_installed_packages() -> dict[str, str]:
    """Return the version of each installed distribution, by lowercase name."""
    records = (distribution.metadata for distribution in metadata.distributions())
    return dict(
        sorted(
            (record["Name"].lower(), record["Version"]) for record in records if "Name" in record
        )
    )


def _get_git_state(directory: Path) -> dict[str, Any] | None:
    """Return the commit and whether `directory` is dirty, or None outside a repository."""
    if not shutil.which("git"):
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--", "."]
    result = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, errors="replace", check=False
    )
    lines = result.stdout.splitlines()
    if result.returncode or not lines:
        return None
    return {
        "commit": lines[0].split()[-1],
        "dirty": any(not line.startswith("#") for line in lines),
    }
