from cookbook import right, without_thinking, wrong

with wrong("rejected thinking-gap") as chat:
    chat.ask("One", "Two", "Three")
    chat.messages[2:4] = without_thinking(chat.messages[2:4])
    chat.ask("Four")

with right(mock={"allow": ["thinking-dropped"]}) as chat:
    chat.ask("One", "Two", "Three")
    chat.messages[:4] = without_thinking(chat.messages[:4])
    chat.ask("Four")
