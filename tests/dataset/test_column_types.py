import numpy as np
import pandas as pd
import pytest

from oddmill.dataset.column_types import infer_column_types

ROW_COUNT = 200
rng = np.random.default_rng(0)
COLUMNS = {
    "amount": (rng.normal(size=ROW_COUNT), "number"),
    "sorted_amount": (np.sort(rng.choice(10**6, ROW_COUNT, replace=False)), "number"),
    "with_typos": ([*map(str, range(7, ROW_COUNT)), *["ca. 5"] * 7], "number"),
    "with_unit": ([f"{i} kg" for i in range(ROW_COUNT)], "number"),
    "with_unspaced_unit": ([f"{i}kg" for i in range(ROW_COUNT)], "number"),
    "with_currency": ([f"CHF {i}.50" for i in range(ROW_COUNT)], "number"),
    "mostly_pending": ([*map(str, range(40)), *["pending"] * (ROW_COUNT - 40)], "number"),
    "seat": ([f"{i % 30}{'ABCD'[i % 4]}" for i in range(ROW_COUNT)], "category"),
    "day": (45_000 + rng.integers(0, 300, ROW_COUNT), "timestamp"),
    "sales_per_day": (45_000 + rng.integers(0, 300, ROW_COUNT), "number"),
    "paid": (rng.integers(0, 2, ROW_COUNT), "number"),
    "site": (rng.choice(["north", "south", "NA"], ROW_COUNT), "category"),
    "merchant": ([f"m{i}" for i in rng.integers(0, 120, ROW_COUNT)], "category"),
    "store_id": (rng.integers(100, 110, ROW_COUNT), "category"),
    "area": ([f"{i:05}" for i in rng.integers(0, 30, ROW_COUNT)], "category"),
    "ok": (rng.choice(["Yes", "No"], ROW_COUNT), "boolean"),
    "seen": (pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h"), "timestamp"),
    "created_at": (1_700_000_000 + 60 * np.arange(ROW_COUNT), "timestamp"),
    "counter": (np.arange(ROW_COUNT) + 1000, "ignore"),
    "orderId": (rng.choice(10**9, ROW_COUNT), "ignore"),
    "token": ([f"{i:x}z" for i in rng.choice(10**9, ROW_COUNT)], "ignore"),
    "note": ([f"called the customer about order {i % 150}" for i in range(ROW_COUNT)], "ignore"),
    "nothing": ([None] * ROW_COUNT, "ignore"),
    "is_anomaly": (rng.integers(0, 2, ROW_COUNT), "ignore"),
}
FRAME = pd.DataFrame({name: values for name, (values, _) in COLUMNS.items()})


@pytest.mark.parametrize("frame", [FRAME, FRAME.astype("str")], ids=["typed", "text"])
def test_the_type_of_each_column_is_inferred(frame):
    kinds = {name: column.kind for name, column in infer_column_types(frame, {}).items()}
    assert kinds == {name: kind for name, (_, kind) in COLUMNS.items()}


def test_each_ignored_column_has_a_reason_code():
    column_types = infer_column_types(FRAME, {"paid": "label"})
    codes = {name: column.code for name, column in column_types.items() if column.kind == "ignore"}
    assert codes == {
        "paid": "assigned_role",
        "counter": "identifier",
        "orderId": "identifier",
        "token": "identifier",
        "note": "free_text",
        "nothing": "empty",
        "is_anomaly": "probable_label",
    }
