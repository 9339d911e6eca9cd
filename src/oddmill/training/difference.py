"""A difference of two AUROC values. It is in the ledger, so this module imports no NumPy."""

from oddmill.base_model import FrozenModel


class AurocDifference(FrozenModel):
    """One AUROC minus another, with one-sided bounds at the requested confidence level."""

    value: float
    low: float
    high: float
