"""`check_proxy`: a reference client sends requests to the proxy, and the mock is its upstream."""
