import json
from cookbook import right, wrong

with right(system="Today is Monday.") as chat:
    chat.ask("One", "Two")
    saved = json.dumps([chat.fields, chat.messages])

with wrong("rejected system-changed", system="Today is Tuesday.") as chat:
    chat.messages = json.loads(saved)[1]
    chat.ask("Three")

with right() as chat:
    chat.fields, chat.messages = json.loads(saved)
    chat.ask("Three")
