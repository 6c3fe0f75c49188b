from cookbook import right, without_thinking, wrong

with wrong("lost thinking-stripped-on-model-switch", model="claude-sonnet-5-5") as chat:
    chat.ask("One")
    chat.messages = without_thinking(chat.messages)
    chat.ask("Two", model="claude-opus-5-5")

with right({"accounts": {"spare-key": "another-company"}}, model="claude-sonnet-5-5") as chat:
    chat.ask("One")
    chat.ask("Two", extra_headers={"x-api-key": "spare-key"})
    chat.ask("Three", model="claude-opus-5-5")
    assert {note.cause for note in chat.mock.report().notes} == {"account-switch"}
