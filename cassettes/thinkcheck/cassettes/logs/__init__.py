"""Check logs of any size: index each request once, link the requests into conversations, and check those."""
