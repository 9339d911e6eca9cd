"""The built-in modalities, each of which implements one kind of data."""
