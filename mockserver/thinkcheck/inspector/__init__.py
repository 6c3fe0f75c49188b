"""The inspector: a page that shows each conversation as a grid of its blocks across requests."""
