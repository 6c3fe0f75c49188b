from cookbook import LOOKUP, right, wrong

CLEAR = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 1}}

with wrong("rejected tool-result-rewritten", tools=[LOOKUP]) as chat:
    chat.ask("One", "Two")
    chat.messages[2]["content"][0]["content"] = "[cleared]"
    chat.ask("Three")

with right({"trigger_tokens": 10}, tools=[LOOKUP], betas=["context-management-2025-06-27"]) as chat:
    chat.ask("One", "Two")
    reply = chat.send({"role": "user", "content": "Three"}, context_management={"edits": [CLEAR]})
    assert reply.context_management.applied_edits[0].cleared_tool_uses == 1
