"""Integration with vcrpy. Only `integration` uses vcrpy's private names."""
