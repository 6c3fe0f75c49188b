from cookbook import right, system, user, wrong

with wrong("rejected system-changed", system="Plan mode is on.") as chat:
    chat.ask("Look at the tests.")
    chat.ask("Fix them.", system="Plan mode is off.")

with right(system="Plan mode is on.") as chat:
    chat.ask("Look at the tests.", [user("Fix them."), system("Plan mode is off.")], "Thanks.")
