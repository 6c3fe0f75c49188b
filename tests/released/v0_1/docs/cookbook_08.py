from cookbook import LOOKUP, assistant, right, user, wrong


def read(version, contents):
    call = {"type": "tool_use", "id": f"toolu_agents_md_{version}", "name": "lookup", "input": {"path": "AGENTS.md"}}
    return [assistant([call]), user([{"type": "tool_result", "tool_use_id": call["id"], "content": contents}])]


with wrong("rejected tool-result-rewritten", tools=[LOOKUP]) as chat:
    chat.ask([user("Run the tests."), *read(1, "Use tabs.")])
    chat.messages[1:3] = read(1, "Use spaces.")
    chat.ask("Again.")

with right(tools=[LOOKUP]) as chat:
    chat.ask([user("Run the tests."), *read(1, "Use tabs.")], [user("Again."), *read(2, "Use spaces.")])
