"""Mutations of a conversation, each with its expected outcome."""
