"""The commands that apply a version's scene models to clips."""
