"""Compare the mock with an upstream, rule by rule."""
