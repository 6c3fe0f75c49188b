from cookbook import right, wrong

FIELDS = {"fallbacks": "default", "betas": ["server-side-fallback-2026-07-01"]}
REPLY = {"content": [{"type": "thinking"}, {"type": "fallback"}, {"type": "thinking"}, {"type": "text", "text": "Hi"}]}

with wrong("rejected fallback-echo-broken", **FIELDS) as chat:
    chat.mock.script(REPLY)
    chat.ask("One", stream=True)
    del chat.messages[-1]["content"][1]
    chat.ask("Two")

with right(**FIELDS) as chat:
    chat.mock.script(REPLY)
    chat.ask("One", stream=True)
    del chat.messages[-1]["content"][0]
    chat.ask("Two")
