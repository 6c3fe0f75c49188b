import textwrap

import pytest

PRELUDE = """
import os
from types import SimpleNamespace
import pytest
from support.client import LOOKUP, Chat, post_messages, send_request, user_message, without_thinking

def lose_thinking(api):
    chat = Chat(api).add_turns(1)
    chat.send(list(map(without_thinking, chat.messages)))

def connect():
    return SimpleNamespace(url=os.environ["ANTHROPIC_BASE_URL"])
"""


@pytest.fixture
def run(pytester, request):
    """Run pytest on a module that consists of `PRELUDE` and `source`."""

    def run_pytest(source, *arguments, isolated=False):
        pytester.makeini(f"[pytest]\npythonpath = {request.config.rootpath / 'tests'}")
        pytester.makepyfile(PRELUDE + textwrap.dedent(source))
        start = pytester.runpytest_subprocess if isolated else pytester.runpytest_inprocess
        return start("--strict-markers", *(arguments or ("-p", "no:asyncio", "-p", "no:anyio")))

    return run_pytest
