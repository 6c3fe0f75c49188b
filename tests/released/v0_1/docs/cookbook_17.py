from cookbook import right, wrong

FIELDS = {"context_management": {"edits": [{"type": "compact_20260112"}]}, "betas": ["compact-2026-01-12"]}

with wrong("rejected compaction-dropped", **FIELDS) as chat:
    chat.mock.script({"content": [{"type": "compaction"}]})
    chat.ask("One")
    del chat.messages[-1]["content"][0]
    chat.ask("Two")

with right(**FIELDS) as chat:
    chat.mock.script({"content": [{"type": "compaction"}]})
    chat.ask("One")
    del chat.messages[:-1]
    chat.ask("Two")
