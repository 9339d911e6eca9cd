"""Model search: splitting, training, selection, export and calibration."""
