import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddmill.dataset.column_types import InferredColumnType
from oddmill.errors import SettingsError
from oddmill.project.settings_file import update_columns, write_settings
from oddmill.settings import read_settings, validate_settings
from support import raises_code


@pytest.mark.parametrize(
    ("text", "code", "values"),
    [
        ("false_alarm_rat: 0.1", "invalid_setting", ["false_alarm_rat ", "false_alarm_rate"]),
        ("budget: 5", "invalid_setting", ["training.budget"]),
        ("gate: {margn: 0.1}", "invalid_setting", ["gate.margn", "gate.margin"]),
        ("false_alarm_rate: 5", "invalid_setting", ["false_alarm_rate", "0.5"]),
        ("name: two words", "invalid_setting", ["name", "100", "'two words'"]),
        ("seed:\u00a01\nname: x", "invalid_yaml", ["line 2", "no-break space"]),
        ("seed: [1", "invalid_yaml", ["oddmill.yaml"]),
        ("seed: 1\nseed: 2", "invalid_yaml", ["duplicate key", "seed"]),
        ("data: {label: x}", "invalid_setting", ["columns:"]),
        ("data: {encoding: klingon}", "invalid_setting", ["data.encoding", "'klingon'"]),
    ],
)
def test_error_names_invalid_setting(tmp_path, text, code, values):
    (tmp_path / "oddmill.yaml").write_text(f"columns: {{x: number}}\n{text}\n")
    with raises_code(code, *values, error_class=SettingsError):
        read_settings(tmp_path / "oddmill.yaml")


def test_unicode_encodings_are_read_and_cp1252_is_rejected(tmp_path):
    path = tmp_path / "oddmill.yaml"
    text = "columns:\r\n  größe: number\r\n"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert list(read_settings(path).columns) == ["größe"]
    path.write_bytes(text.encode("cp1252"))
    with raises_code("invalid_yaml", "UTF-8", error_class=SettingsError):
        read_settings(path)


def test_column_names_and_labels_stay_strings(tmp_path):
    (tmp_path / "oddmill.yaml").write_text(
        "data: {normal: false, missing: -200}\ncolumns:\n  007: number\n  true: number\n"
    )
    settings = read_settings(tmp_path / "oddmill.yaml")
    assert list(settings.columns) == ["007", "true"]
    assert settings.data.normal == "false"
    assert settings.data.missing == ("-200",)


@given(
    st.lists(
        st.text(st.characters(codec="utf-8"), min_size=1, max_size=12),
        min_size=2,
        max_size=4,
        unique=True,
    )
)
def test_any_column_name_round_trips(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("settings") / "oddmill.yaml"
    added_name, *initial_names = names
    settings = validate_settings(
        {"columns": dict.fromkeys(initial_names, "number"), "data": {"query": added_name}}
    )
    write_settings(
        path, settings, {name: InferredColumnType("number", repr(name)) for name in initial_names}
    )
    assert read_settings(path) == settings
    update_columns(path, {added_name: InferredColumnType("category")}, [])
    assert set(read_settings(path).columns) == set(names)
