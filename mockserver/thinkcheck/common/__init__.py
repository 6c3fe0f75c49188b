"""Utilities with no knowledge of the Messages API."""
