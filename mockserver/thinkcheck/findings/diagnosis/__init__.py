"""Classify the changes that a client made to a conversation."""
