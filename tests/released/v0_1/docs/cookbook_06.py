from cookbook import right, system, user, wrong

BETAS = ["mid-conversation-output-config-2026-07-01"]


def effort(level):
    return system([], output_config={"effort": level})


with wrong("rejected system-message-changed", betas=BETAS) as chat:
    chat.ask([effort("low"), user("Skim it.")])
    chat.messages[0] = effort("max")
    chat.ask("Now think hard.")

with right(betas=BETAS) as chat:
    chat.ask([effort("low"), user("Skim it.")], [user("Now think hard."), effort("max")], "Thanks.")
