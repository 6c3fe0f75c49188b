from cookbook import right, system, user, wrong

with wrong("rejected system-changed", system="Be brief.") as chat:
    chat.ask("Speed it up.")
    chat.ask("Go on.", system="Be brief. Try a cache.")

with right(system="Be brief.") as chat:
    chat.ask("Speed it up.")
    trunk = chat.messages
    for idea in ("Try a cache.", "Try a queue."):
        chat.messages = list(trunk)
        chat.ask([user("Go on."), system(idea)], "And then?")
