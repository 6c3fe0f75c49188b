"""Remove secrets from recorded interactions."""
