from cookbook import DROP_BLOCK, right, system, user, wrong

with wrong("rejected beta-missing", **DROP_BLOCK) as chat:
    chat.ask("One", betas=[])

with wrong("rejected system-message-hoisted") as chat:
    chat.ask([user("One"), system("Be brief.")])
    chat.ask("Two", system=chat.messages.pop(1)["content"])

with right(**DROP_BLOCK) as chat:
    chat.ask([user("One"), system("Be brief.")], "Two")
