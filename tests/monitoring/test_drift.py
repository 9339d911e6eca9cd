import numpy as np
import pytest
from scipy.stats import chi2_contingency, ks_2samp

from oddmill.monitoring.drift import measure_categorical_shift, measure_numeric_shift


def test_the_numeric_shift_of_independent_rows_is_the_kolmogorov_smirnov_test():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=800)
    served = rng.normal(0.1, size=1_200)
    shift = measure_numeric_shift(reference, served)
    expected = ks_2samp(reference, served)
    assert shift.effect_size == pytest.approx(expected.statistic)
    assert shift.p_value == pytest.approx(expected.pvalue, rel=0.1)


def test_the_categorical_shift_of_independent_rows_is_the_chi_squared_test():
    counts = [[50, 30, 20], [40, 30, 30]]
    reference, served = (np.repeat(list("xyz"), row) for row in counts)
    shift = measure_categorical_shift(reference, served)
    assert shift.p_value == pytest.approx(chi2_contingency(counts).pvalue)
    assert shift.effect_size == pytest.approx(0.1)
