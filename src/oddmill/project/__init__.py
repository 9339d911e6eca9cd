"""A project directory: its paths, settings file and service connections."""
