from cookbook import LOOKUP, PLOT, right, system, text, user, wrong

OLD = {"system": "Version 1", "tools": [LOOKUP, PLOT], "betas": ["mid-conversation-tool-changes-2026-07-01"]}
NEW = {"system": "Version 2. Never draw.", "tools": [LOOKUP]}
URGENT = system([text("Never draw."), {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "plot"}}])

with wrong("rejected system-changed", **OLD) as chat:
    chat.ask("One")
    chat.ask("Two", **NEW)

with right(**OLD) as chat:
    chat.ask("One", [user("Two"), URGENT], "Three")
