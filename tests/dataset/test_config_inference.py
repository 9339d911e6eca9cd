import numpy as np
import pandas as pd

from oddmill.dataset.config_inference import infer_config
from oddmill.errors import DataError, SettingsError
from oddmill.io.table import Table
from support import raises_code

ROW_COUNT = 200
rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "amount": rng.normal(size=ROW_COUNT),
        "weight": rng.normal(size=ROW_COUNT),
        "paid": rng.integers(0, 2, ROW_COUNT),
        "site": rng.choice(["north", "south", "NA"], ROW_COUNT),
    }
)


def infer_settings(**data):
    return infer_config([Table("orders.csv", FRAME)], {"data": data}).settings


def test_label_id_and_group_are_never_features_even_if_they_have_a_column_type():
    settings = infer_settings(label="PAID", id="amount", group="site")
    columns = settings.columns | dict.fromkeys(["paid", "amount", "site"], "number")
    edited = settings.model_copy(update={"columns": columns})
    assert list(edited.data_schema.features) == ["weight"]


def test_a_misspelled_column_gets_a_suggestion():
    with raises_code("missing_column", "'amont'", "'amount'", error_class=DataError) as raised:
        infer_settings(label="amont")
    assert "'weight'" not in str(raised.value)


def test_labels_without_the_normal_value_are_rejected():
    with raises_code("missing_normal_label", "'0'", "'north'", error_class=DataError):
        infer_settings(label="site")


def test_a_normal_value_requires_a_label_column():
    with raises_code("missing_setting", "`label`", error_class=SettingsError):
        infer_settings(normal="north")
