"""The `check_*` functions."""
