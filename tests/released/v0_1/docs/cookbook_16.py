from cookbook import right, wrong

FIELDS = {"system": "Be brief.", "betas": ["compact-2026-09-04"]}

with wrong("rejected kept-turns-broken", **FIELDS) as chat:
    chat.ask("One", "Two", "Three")
    summary = chat.request(chat.messages[:4], compaction={"type": "summarize"}, model="claude-sonnet-5")
    chat.messages[:4] = [summary.to_param()]
    chat.ask("Four")

with right(**FIELDS) as chat:
    chat.ask("One", "Two", "Three")
    summary = chat.request(chat.messages[:4], compaction={"type": "summarize"})
    chat.ask("Four")
    chat.messages[:4] = [summary.to_param()]
    chat.ask("Five")
