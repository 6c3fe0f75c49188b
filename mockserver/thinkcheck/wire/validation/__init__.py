"""Validate a request that conforms to the schema, in the order of the API's checks."""
