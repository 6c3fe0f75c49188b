from cookbook import LOOKUP, PLOT, right, wrong

MOCK = {"mcp_tools": {"owls": [LOOKUP]}}
FIELDS = {
    "mcp_servers": [{"type": "url", "name": "owls", "url": "https://example.com/mcp"}],
    "tools": [{"type": "mcp_toolset", "mcp_server_name": "owls"}],
}

with wrong("rejected mcp-tools-changed", MOCK, betas=["mcp-client-2025-11-20"], **FIELDS) as chat:
    chat.ask("Count the owls.")
    chat.mock.mcp_tools["owls"].append(PLOT)
    chat.ask("Again.")

with right(MOCK, betas=["mcp-client-2026-09-15"], **FIELDS) as chat:
    chat.ask("Count the owls.")
    chat.mock.mcp_tools["owls"].append(PLOT)
    chat.ask("Again.")
