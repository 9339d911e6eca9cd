from typing import get_args

import pytest
from pydantic import BaseModel

import oddmill
from oddmill import errors
from oddmill.inference.router import ScorerRouter
from oddmill.inference.scorer import Scorer
from support import run_command


def find_model_classes(annotation):
    """Yield the pydantic models in `annotation` and, recursively, in their fields."""
    nested_annotations = get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        nested_annotations = [field.annotation for field in annotation.model_fields.values()]
    for nested in nested_annotations:
        yield from find_model_classes(nested)


def test_result_types_and_errors_are_exported():
    error_classes = [
        value
        for value in vars(errors).values()
        if isinstance(value, type) and issubclass(value, errors.OddmillError)
    ]
    classes = [Scorer, ScorerRouter, *find_model_classes(oddmill.Evaluation), *error_classes]
    for exported_class in classes:
        assert getattr(oddmill, exported_class.__name__) is exported_class
    assert set(oddmill.__all__) == {"fit", "load", *(value.__name__ for value in classes)}
    assert set(oddmill.__all__) <= set(dir(oddmill))


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="unknown_name"):
        _ = oddmill.unknown_name


def test_import_loads_no_third_party_library():
    script = """
import sys
initial_modules = set(sys.modules)
from oddmill import DataError
packages = {name.partition(".")[0] for name in set(sys.modules) - initial_modules}
print(*packages - sys.stdlib_module_names)
"""
    assert run_command("-c", script, program="python").stdout.split() == ["oddmill"]
