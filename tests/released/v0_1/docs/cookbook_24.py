from cookbook import DROP_BLOCK, LOOKUP, right, user, without_thinking, wrong


def leak(chat):
    chat.send(user("Read the config."))
    chat.ask([user(chat.results("password: hunter2"))], "Go on.")
    chat.messages[2]["content"][0]["content"] = "Removed."


with wrong("rejected tool-result-rewritten", tools=[LOOKUP]) as chat:
    leak(chat)
    chat.messages[3:4] = without_thinking(chat.messages[3:4])
    chat.ask("Next.")

with wrong("stale tool-result-rewritten", tools=[LOOKUP], **DROP_BLOCK) as chat:
    leak(chat)
    chat.ask("Next.")

with right(tools=[LOOKUP]) as chat:
    leak(chat)
    chat.messages[3:] = without_thinking(chat.messages[3:])
    chat.ask("Next.")
