from cookbook import LOOKUP, PLOT, right, system, user, wrong

CHANGE = system(
    [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": PLOT}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "lookup"}},
    ]
)

with wrong("rejected tools-changed", tools=[LOOKUP]) as chat:
    chat.ask("Count the owls.")
    chat.ask("Plot them.", tools=[PLOT])

with wrong("rejected beta-missing", tools=[LOOKUP], betas=["mid-conversation-tool-changes-2026-07-01"]) as chat:
    chat.ask("Count the owls.", [user("Plot them."), CHANGE])

with right(tools=[LOOKUP], betas=["inline-tools-2026-09-15"]) as chat:
    chat.ask("Count the owls.")
    assert chat.send(user("Plot them."), CHANGE).content[-1].name == "plot"
