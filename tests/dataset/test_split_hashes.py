"""Pins the hashes of format 1. If they change, stored rows lose their keys and splits."""

import numpy as np
import pandas as pd

from oddmill.dataset.rows import compute_default_splits, hash_rows, hash_with_occurrence

ROW_HASHES = [7030924226076516532, 4915965829541978631, 8652581368425140410, 7030924226076516532]


def test_row_hashes_are_fixed():
    cities = pd.Series(["Oslo", "São Paulo", None, "Oslo"], dtype="str")
    rows = pd.DataFrame({"amount": [1.5, -0.0, np.nan, 1.5], "city": cities})
    assert hash_rows(rows, ["city", "amount"]).tolist() == ROW_HASHES


def test_the_keys_of_duplicate_rows_are_fixed():
    assert hash_with_occurrence(np.array(ROW_HASHES, np.uint64)).tolist() == [
        17129679061753798366,
        7412480950374482503,
        259715312089847376,
        1839500795320135040,
    ]


def test_the_split_of_each_key_is_fixed():
    splits = compute_default_splits(np.arange(40, dtype=np.uint64))
    assert "".join(map(str, splits)) == "3102000300322023020030020002013100010102"
