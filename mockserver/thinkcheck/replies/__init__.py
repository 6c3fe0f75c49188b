"""Generate replies from scripts and scenarios, and inject faults."""
