from cookbook import LOOKUP, right, wrong

with wrong("rejected tools-changed", tools=[LOOKUP]) as chat:
    chat.ask("Count the owls.")
    chat.ask("Now just answer.", tools=[])

with right(tools=[LOOKUP]) as chat:
    chat.ask("Count the owls.")
    chat.ask("Now just answer.", tool_choice={"type": "none"})
