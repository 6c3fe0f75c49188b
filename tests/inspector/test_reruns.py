"""Each run of an agent is its own conversation in the inspector."""

from support.client import Chat, text_block


def test_rerun_whose_first_message_has_another_block_is_a_new_conversation(mock):
    for blocks in ([text_block("Hello")], [text_block("Hello"), text_block("<todo>Item</todo>")]):
        chat = Chat(mock)
        chat.messages = [{"role": "user", "content": blocks}]
        chat.add_turns(3)
    report = mock.report()
    assert report.verdict == "intact"
    assert [(coverage.conversation, coverage.requests) for coverage in report.conversations] == [(1, 3), (4, 3)]
