from cookbook import LOOKUP, right, text, user, wrong

with wrong("rejected message-edited") as chat:
    chat.ask("The branch is main. Run the tests.")
    chat.messages[0] = user("The branch is release-2. Run the tests.")
    chat.ask("Again.")

with wrong("rejected tool-pair-broken", tools=[LOOKUP]) as chat:
    chat.send(user("The branch is main. Run the tests."))
    chat.send(user([text("The branch is now release-2."), *chat.results()]))

with right(tools=[LOOKUP]) as chat:
    chat.send(user("The branch is main. Run the tests."))
    chat.ask([user([*chat.results(), text("The branch is now release-2.")])], "Again.")
