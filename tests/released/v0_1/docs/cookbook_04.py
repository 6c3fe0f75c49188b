from cookbook import LOOKUP, right, system, user, wrong

with wrong("rejected system-message-misplaced") as chat:
    chat.ask("Look at the tests.", [system("Plan mode is off."), user("Fix them.")])

with right(tools=[LOOKUP]) as chat:
    chat.send(user("Look at the tests."))
    chat.ask([user(chat.results()), system("Plan mode is off.")], "Thanks.")
