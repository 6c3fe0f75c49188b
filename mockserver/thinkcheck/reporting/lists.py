"""Shorten a list for display."""

from collections.abc import Sequence


def truncate_list(items: Sequence[str], max_count: int) -> list[str]:
    """Return the first `max_count` of `items`, and a last item that counts the others."""
    return list(items) if len(items) <= max_count + 1 else [*items[:max_count], f"and {len(items) - max_count} more"]
