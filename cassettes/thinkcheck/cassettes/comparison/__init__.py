"""Compare two request bodies as the prefix check would."""
