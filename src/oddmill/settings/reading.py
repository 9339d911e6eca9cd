"""Reads and validates settings, with messages that name the invalid key."""

import difflib
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.reader import ReaderError

from oddmill.errors import SettingsError
from oddmill.inference.schema import ColumnType
from oddmill.io.parse_options import ParseOptions
from oddmill.settings.model import Settings


class _StringScalarConstructor(SafeConstructor):
    """Leaves scalars as text for pydantic, so that a column `007` or `true` keeps its name."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.id == "scalar" and not node.tag.endswith(":null"):
            return node.value
        return super().construct_object(node, deep)


def read_settings(path: Path) -> Settings:
    """Return the settings in the YAML file `path`. Raises `SettingsError` if they are invalid."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _StringScalarConstructor
    content = path.read_bytes()
    try:
        config = yaml.load(content)
        if isinstance(config, dict) and isinstance(config.get("training"), dict):
            # Estimator parameters have no declared types, so YAML's implicit types apply.
            typed_training = YAML(typ="safe", pure=True).load(content)["training"]
            config["training"]["methods"] = typed_training.get("methods")
    except YAMLError as error:
        detail = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise SettingsError(
            f"{path.name} is not valid YAML: {detail}{_get_yaml_hint(error, content)}",
            code="invalid_yaml",
        ) from error
    if not isinstance(config, dict):
        raise SettingsError(
            f"{path.name} must contain settings as `key: value` lines", code="invalid_yaml"
        )
    return validate_settings(config, f"{path.name}: ")


def _get_yaml_hint(error: YAMLError, content: bytes) -> str:
    """Return a hint about a cause that is invisible in an editor, or an empty string."""
    if isinstance(error, ReaderError):
        return "; save it as UTF-8"
    if (offset := content.find("\u00a0".encode())) >= 0:
        return f"; line {len(content[: offset + 1].splitlines())} has a no-break space"
    return ""


def validate_settings(config: dict[str, Any], message_prefix: str = "") -> Settings:
    """Return `config` as `Settings`.

    Raises:
        SettingsError: With one line per invalid key, each starting with `message_prefix`.
    """
    try:
        return Settings.model_validate(_drop_null_values(config, Settings))
    except ValidationError as error:
        messages = [_format_validation_error(detail) for detail in error.errors()]
        raise SettingsError(
            "\n".join(message_prefix + detail for detail in dict.fromkeys(messages)),
            code="invalid_setting",
        ) from None


def validate_parse_options(config: dict[str, Any]) -> ParseOptions:
    """Return the parse options in the `data` section `config`, or raise `SettingsError`."""
    try:
        return ParseOptions.model_validate(
            {key: value for key, value in config.items() if key in ParseOptions.model_fields}
        )
    except ValidationError as error:
        raise SettingsError(
            _format_validation_error(error.errors()[0]), code="invalid_setting"
        ) from None


def _get_sections(model: type[BaseModel]) -> dict[str, type[BaseModel]]:
    annotations = {name: field.annotation for name, field in model.model_fields.items()}
    return {
        name: annotation
        for name, annotation in annotations.items()
        if isinstance(annotation, type) and issubclass(annotation, BaseModel)
    }


def _drop_null_values(config: Any, model: type[BaseModel]) -> Any:
    """Drop the known keys that have no value, so that they take their default."""
    if not isinstance(config, dict):
        return config
    sections = _get_sections(model)
    return {
        key: _drop_null_values(value, sections[key]) if key in sections else value
        for key, value in config.items()
        if value is not None or key not in model.model_fields
    }


def _format_validation_error(detail: Any) -> str:
    location = [str(part) for part in detail["loc"]]
    if detail["type"] == "extra_forbidden":
        known_keys = {name: name for name in Settings.model_fields}
        for section, model in _get_sections(Settings).items():
            known_keys |= {name: f"{section}.{name}" for name in model.model_fields}
        close_matches = difflib.get_close_matches(location[-1].lower(), known_keys, 1)
        hint = f"; did you mean {known_keys[close_matches[0]]}?" if close_matches else ""
        return f"{'.'.join(location)} is not a setting{hint}"
    if location[:1] == ["columns"] and len(location) > 1:
        column_types = ", ".join([*get_args(ColumnType.__value__), "ignore"])
        return f"columns.{location[1]} must be one of {column_types}, got {detail['input']!r}"
    if location == ["name"]:
        allowed = "up to 100 letters, digits, '_', '.' and '-', with no spaces"
        return f"name must be {allowed}, got {detail['input']!r}"
    message = detail["msg"].removeprefix("Value error, ")
    if not location or detail["type"] in ("missing", "value_error"):
        return ": ".join(filter(None, [".".join(location), message]))
    return f"{'.'.join(location)}: {message}, got {detail['input']!r}"
