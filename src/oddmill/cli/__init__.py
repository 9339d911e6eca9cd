"""The command line. For a fast start, each command imports its dependencies when it runs."""
