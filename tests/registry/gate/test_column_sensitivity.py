import numpy as np
import pytest

import oddmill
from oddmill.registry.gate.column_sensitivity import find_lost_sensitivity
from support import FAST_TRAINING_CONFIG, make_clip_table


def fit_scorer(rows, **options):
    return oddmill.fit(rows, id="clip", training=FAST_TRAINING_CONFIG, **options)


def find_codes(challenger, reference, rows, approved):
    features = reference.parse_inputs(rows)
    return [r.code for r in find_lost_sensitivity(challenger, reference, features, approved, 0)]


@pytest.fixture(scope="module")
def reference():
    return fit_scorer(make_clip_table(1_000, 0))


@pytest.fixture(scope="module")
def insensitive():
    """A scorer trained on rows whose brightness has ten times the standard deviation."""
    brightness = np.random.default_rng(0).normal(55, 60, 1_000)
    return fit_scorer(make_clip_table(1_000, 2).assign(brightness=brightness))


def test_lost_sensitivity_to_one_column_is_found(reference, insensitive):
    rows = make_clip_table(300, 3)
    retrained = fit_scorer(make_clip_table(1_000, 1))
    assert find_codes(retrained, reference, rows, rows) == []
    assert find_codes(insensitive, reference, rows, rows) == ["lost_sensitivity"]


@pytest.mark.parametrize(
    ("levels", "expected"), [([49, 61], []), ([48, 55, 62], ["lost_sensitivity"])]
)
def test_a_two_valued_column_is_not_checked(reference, insensitive, levels, expected):
    rows = make_clip_table(300, 3)
    approved = rows.assign(brightness=np.resize(levels, len(rows)))
    assert find_codes(insensitive, reference, rows, approved) == expected


def test_a_longer_tail_in_the_next_sample_is_not_lost_sensitivity():
    def make_rows(seed, extremes):
        sizes = np.random.default_rng(seed).exponential(size=1_000)
        sizes[: len(extremes)] = extremes
        return make_clip_table(1_000, seed).assign(size=sizes)

    reference = fit_scorer(make_rows(0, []), assume_clean=True)
    retrained = fit_scorer(make_rows(1, [*range(95, 105), *range(140, 146)]), assume_clean=True)
    rows = make_rows(2, [])[:300]
    assert find_codes(retrained, reference, rows, make_rows(0, [100])) == []
    assert find_codes(retrained, reference, rows, make_rows(0, [])) == ["lost_sensitivity"]
