from cookbook import DROP_BLOCK, right, user, without_thinking, wrong

SUMMARY = user("So far we have counted owls.")

with wrong("rejected history-summarized") as chat:
    chat.ask("One", "Two", "Three")
    chat.messages[:4] = [SUMMARY]
    chat.ask("Four")

with wrong("lost repeated-edit") as chat:
    for prompt in ("One", "Two", "Three", "Four", "Five"):
        chat.ask(prompt)
        if len(chat.messages) > 4:
            chat.messages = without_thinking(chat.messages[-4:])

with right() as chat:
    chat.ask("One", "Two", "Three")
    chat.messages = [SUMMARY, *without_thinking(chat.messages[4:])]
    chat.ask("Four", "Five")

with right(mock={"allow": ["history-summarized"]}, **DROP_BLOCK) as chat:
    chat.ask("One", "Two", "Three")
    chat.messages[:4] = [SUMMARY]
    chat.ask("Four", "Five")
