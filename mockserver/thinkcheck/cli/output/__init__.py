"""Report files and terminal output."""
