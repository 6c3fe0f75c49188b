from hypothesis import given

from thinkcheck.strategies import conversations, mutations


@given(mutations(conversations()))
def test_the_mock_answers_as_expected(mutation):
    assert mutation.judge().status == mutation.expected.status
