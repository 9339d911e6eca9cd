"""The entry point of `python -m oddmill`."""

from oddmill.cli.main import main

main()
