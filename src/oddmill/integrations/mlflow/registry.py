"""Saves a scorer as an MLflow model."""

import shutil
import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import onnxruntime

from oddmill.integrations.mlflow.client import save_pyfunc_model
from oddmill.integrations.mlflow.portable import copy_scoring_code
from oddmill.modality import get_modality

if TYPE_CHECKING:
    from oddmill.inference.scorer import Scorer

_REQUIREMENTS = ("mlflow", "numpy", "onnxruntime", "pandas", "pyarrow", "pydantic")


def save_model(directory: Path, scorer: Scorer, record: dict[str, bytes]) -> None:
    """Write `scorer` to `directory` as an MLflow model that contains no pickle.

    `record` maps the relative paths of additional files to their content. A model of a built-in
    modality does not need oddmill. There is no input signature, since MLflow's would reject an
    integer column with a missing value.
    """
    modality = get_modality(scorer.manifest.table.modality)
    requirements = [*_REQUIREMENTS, *modality.traits.scoring_requirements]
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        warnings.catch_warnings(action="ignore", category=UserWarning),
    ):
        scorer.save(Path(temporary_directory, "scorer"))
        code_paths = []
        if modality.is_built_in:
            code_paths.append(copy_scoring_code(type(scorer).__module__, Path(temporary_directory)))
        else:
            requirements.append("oddmill")
        save_pyfunc_model(
            str(directory),
            python_model=str(Path(__file__).with_name("pyfunc.py")),
            artifacts={"scorer": str(Path(temporary_directory, "scorer"))},
            code_paths=list(map(str, code_paths)),
            model_config={
                "package": code_paths[0].name if code_paths else "oddmill",
                "sha256": scorer.digest,
            },
            pip_requirements=[f"{name}=={_get_installed_version(name)}" for name in requirements],
            signature=False,
        )
    for bytecode_directory in list(directory.rglob("__pycache__")):
        shutil.rmtree(bytecode_directory)
    for name, content in record.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def _get_installed_version(package: str) -> str:
    """ONNX Runtime may be installed under the name of its GPU build."""
    return onnxruntime.__version__ if package == "onnxruntime" else metadata.version(package)
