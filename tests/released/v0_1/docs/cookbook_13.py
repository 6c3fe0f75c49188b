from cookbook import LOOKUP, right, text, user, wrong

MOCK = {"scenario": "pending-server-tool"}
TOOLS = [LOOKUP, {"type": "web_search_20250305", "name": "web_search"}]

with wrong("rejected server-call-interrupted", MOCK, tools=TOOLS) as chat:
    chat.send(user("Count the owls."))
    chat.send(user([*chat.results(), text("Only barn owls.")]))

with right(MOCK, tools=TOOLS) as chat:
    chat.ask("Count the owls.", "Only barn owls.")
