"""The declared dependencies agree with the imports, the lock file and the serving package."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from support import REPOSITORY_ROOT

PYPROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
REQUIREMENTS = {
    canonicalize_name(requirement.name): requirement
    for requirement in map(Requirement, PYPROJECT["project"]["dependencies"])
}


def find_imported_modules():
    for path in (*REPOSITORY_ROOT.glob("src/**/*.py"), *REPOSITORY_ROOT.glob("flows/**/*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_imported_library_is_declared():
    distributions = packages_distributions()
    modules = set(find_imported_modules()) - {"oddmill", "oddmill_flows", *sys.stdlib_module_names}
    undeclared = {
        module
        for module in modules
        if REQUIREMENTS.keys().isdisjoint(map(canonicalize_name, distributions[module]))
    }
    assert undeclared == set()


def test_each_lower_bound_is_the_locked_minor_version():
    lines = (REPOSITORY_ROOT / "requirements.lock").read_text().splitlines()
    locked = {pin.name: next(iter(pin.specifier)).version for pin in map(Requirement, lines)}
    for name, requirement in REQUIREMENTS.items():
        [lower_bound] = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        assert locked[name] in requirement.specifier, name
        assert Version(lower_bound).release[:2] == Version(locked[name]).release[:2], name


def test_the_lock_file_contains_no_url():
    assert "://" not in (REPOSITORY_ROOT / "requirements.lock").read_text()


def test_the_serving_package_names_only_declared_libraries():
    serving = tomllib.loads((REPOSITORY_ROOT / "docker/serving/pyproject.toml").read_text())
    names = serving["tool"]["hatch"]["metadata"]["hooks"]["custom"]["libraries"]
    assert set(map(canonicalize_name, names)) < REQUIREMENTS.keys()


def test_the_docker_images_use_the_required_python():
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert PYPROJECT["project"]["requires-python"].startswith(f">={version},")
    images = [
        line.split()[1]
        for path in REPOSITORY_ROOT.glob("docker/*.Dockerfile")
        for line in path.read_text().splitlines()
        if line.startswith("FROM ")
    ]
    assert {image.partition("-")[0] for image in images} == {f"python:{version}"}
