from cookbook import right, user, wrong

MOCK = {"scenario": "pause-turn"}
TOOLS = [{"type": "web_search_20250305", "name": "web_search"}]

with wrong("rejected server-call-interrupted", MOCK, tools=TOOLS) as chat:
    chat.send(user("Count the owls."))
    chat.send(tools=[])

with right(MOCK, tools=TOOLS) as chat:
    assert chat.send(user("Count the owls.")).stop_reason == "pause_turn"
    assert chat.send().stop_reason == "end_turn"
