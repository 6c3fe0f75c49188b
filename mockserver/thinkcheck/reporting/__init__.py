"""Report files and baselines, for the command line and the pytest plugin."""
