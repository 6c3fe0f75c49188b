from cookbook import assistant, right, wrong

with wrong("lost thinking-dropped") as chat:
    chat.ask("Name an owl.")
    chat.messages[-1] = assistant([block for block in chat.messages[-1]["content"] if block.get("text")])
    chat.ask("Another.")

with right() as chat:
    chat.ask("Name an owl.", "Another.")
