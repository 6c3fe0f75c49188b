from cookbook import LOOKUP, PLOT, right, system, user, wrong

LATER = PLOT | {"defer_loading": True}
OFFER = system([{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "plot"}}])

with wrong("rejected tools-changed", tools=[LOOKUP, LATER]) as chat:
    chat.ask("Count the owls.")
    chat.ask("Plot them.", tools=[LOOKUP, PLOT])

with wrong("rejected deferral-invalid", tools=[LATER]) as chat:
    chat.ask("Count the owls.")

with right(tools=[LOOKUP], betas=["mid-conversation-tool-changes-2026-07-01"]) as chat:
    chat.ask("Count the owls.")
    chat.fields["tools"] = [LOOKUP, LATER]
    chat.ask([user("Plot them."), OFFER], "Thanks.")
