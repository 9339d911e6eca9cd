"""Decides which rows may be trained on: the contract, quarantine and incident screening."""
