import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from oddmill.dataset.observations import match_observations


def make_rows(seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(50, 10, (40, 3)), columns=["a", "b", "c"])
    rows.loc[::7, "c"] = np.nan
    return rows.assign(id=np.arange(40).astype(str), kind=rng.choice(["x", "y"], 40))


@given(st.integers(0, 1_000), st.integers(0, 8))
def test_rounded_rows_match_and_other_rows_with_their_ids_do_not(seed, decimals):
    known_rows = make_rows(seed)
    rows = pd.concat([known_rows.round(decimals)[::-1], make_rows(seed + 1)])
    row_indices, known_indices = match_observations(rows, known_rows, "id", ["a", "b", "c", "kind"])
    assert dict(zip(row_indices, known_indices, strict=True)) == {n: 39 - n for n in range(40)}
