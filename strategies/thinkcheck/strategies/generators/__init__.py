"""Hypothesis strategies for conversations, streams and scenarios."""
