"""Copies the scoring code into an MLflow model, which then needs no installation of oddmill."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import oddmill
from oddmill.io.files import hash_json

_PACKAGE_DIRECTORY = Path(oddmill.__file__).parent
# The start of an import, or of a module name in a string.
_REFERENCE = re.compile(r'(?:(?<=from )|(?<="))oddmill(?=\.)')
_PACKAGE_INIT = 'import os\n\nos.environ["ORT_DISABLE_TELEMETRY"] = "1"\n'


def copy_scoring_code(scorer_module: str, directory: Path) -> Path:
    """Copy `scorer_module` and all that it imports into a new package in `directory`.

    The package is named after its digest, so that it shadows neither oddmill nor another copy.
    """
    sources = _collect_sources(scorer_module)
    package = directory / f"oddmill_scoring_{hash_json(sources)[:10]}"
    for name, source in {**sources, "__init__.py": _PACKAGE_INIT}.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(_REFERENCE.sub(package.name, source), encoding="utf-8")
    return package


@cache
def _collect_sources(root_module: str) -> dict[str, str]:
    sources: dict[str, str] = {}
    pending = [root_module]
    while pending:
        module = pending.pop()
        path = _PACKAGE_DIRECTORY.joinpath(*module.split(".")[1:])
        is_package = path.is_dir()
        path = path / "__init__.py" if is_package else path.with_suffix(".py")
        name = path.relative_to(_PACKAGE_DIRECTORY).as_posix()
        if module != "oddmill" and name not in sources:
            sources[name] = path.read_text(encoding="utf-8")
            pending += [
                module.rpartition(".")[0],
                *_find_imports(ast.parse(sources[name]), is_package),
            ]
    return sources


def _find_imports(node: ast.AST, skip_functions: bool) -> Iterator[str]:
    """Yield the oddmill modules that `node` imports at run time.

    `skip_functions` is for a package's `__init__`, where a `Modality` lazily imports training code.
    """
    match node:
        case ast.ImportFrom(module=str(module)) if module.startswith("oddmill."):
            yield module
        case ast.If(test=ast.Name(id="TYPE_CHECKING")) | ast.expr():
            return
        case ast.FunctionDef() if skip_functions:
            return
    for child in ast.iter_child_nodes(node):
        yield from _find_imports(child, skip_functions)
