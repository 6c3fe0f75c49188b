from hypothesis import given

from thinkcheck.strategies import replies, streams


@given(streams(replies()))
def test_every_stream_ends(stream):
    assert b"message_stop" in b"".join(stream)
