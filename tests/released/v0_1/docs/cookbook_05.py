from cookbook import right, system, text, user, wrong

REMINDER = system("Run the linter first.", clear_at="next_user_message")
BETAS = ["mid-conversation-system-clear-at-2026-08-21"]

with wrong("rejected reminder-removed") as chat:
    chat.ask([user([text("Fix it."), text("Run the linter first.")])])
    chat.messages[0] = user("Fix it.")
    chat.ask("Next.")

with wrong("rejected system-message-changed", betas=BETAS) as chat:
    chat.ask([user("Fix it."), REMINDER])
    chat.messages.remove(REMINDER)
    chat.ask([user("Next."), REMINDER])

with right(betas=BETAS) as chat:
    chat.ask([user("Fix it."), REMINDER], [user("Next."), REMINDER])
