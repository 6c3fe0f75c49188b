from cookbook import right, wrong

BETAS = ["compact-2026-09-04"]

with wrong("rejected compaction-misplaced", betas=BETAS) as chat:
    chat.ask("One", "Two")
    chat.send(compaction={"type": "summarize"})
    chat.ask("Three")

with right(betas=BETAS) as chat:
    chat.ask("One", "Two")
    chat.messages = [chat.request(chat.messages, compaction={"type": "summarize"}).to_param()]
    chat.ask("Three", "Four")
