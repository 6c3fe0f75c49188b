from thinkcheck.mockserver import MockServer

MockServer(
    urls={"https://example.com/chart.png": b"the bytes", "https://example.com/gone.png": None},
    mcp_tools={"owls": [{"name": "find", "description": "Find an owl.", "input_schema": {"type": "object"}}]},
    accounts={"key-1": "acme", "key-2": {"name": "acme-eu", "parent": "acme", "created": "2026-01-15"}},
)
