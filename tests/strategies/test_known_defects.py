"""The checks detect, classify and shrink every known defect, and pass the correct implementations."""

import re
from pathlib import Path

import pytest
from hypothesis import Phase, settings

from support import sdk_parser
from support.faulty import FAULTY, agents, parsers, proxies, serializers, size
from thinkcheck.strategies import CheckFailed, check_agent, check_proxy, check_serializer, check_stream_parser


@pytest.mark.parametrize("defect", FAULTY, ids=lambda defect: defect.name)
def test_check_detects_and_shrinks_defect_with_default_settings(defect):
    with pytest.raises(CheckFailed) as raised:
        defect.run(seed=0)
    failure = raised.value
    assert failure.findings[0].cause in defect.causes.split()
    turns, blocks = size(failure.case)
    assert turns <= defect.turns + 1
    assert blocks <= defect.blocks + 2
    # The message ends in a test that fails in the same way.
    namespace = {defect.function.__name__: defect.function}
    exec(re.sub(r"(?m)^    ", "", str(failure).partition("as a regression test:\n")[2]), namespace)
    with pytest.raises(CheckFailed) as repeated:
        namespace["test_regression"]()
    assert repeated.value.findings[0].cause == failure.findings[0].cause


@pytest.mark.parametrize(
    "defect", [item for item in FAULTY if item.check is not check_agent], ids=lambda defect: defect.name
)
def test_explicit_examples_detect_defect(defect):
    with pytest.raises(CheckFailed):
        defect.run(settings=settings(phases=[Phase.explicit]))


def test_docs_list_each_defect_under_its_check():
    page = (Path(__file__).parents[2] / "docs" / "fuzzing.md").read_text("utf-8")
    rows = sorted(
        (int(number), name, check_name)
        for check_name, defects in re.findall(r"^\| `(check_\w+)` \| (F\d.*)", page, re.M)
        for number, name in re.findall(r"F(\d+) `([\w-]+)`", defects)
    )
    assert rows == [(number, defect.name, defect.check.__name__) for number, defect in enumerate(FAULTY, 1)]
    assert len(rows) == 40


@pytest.mark.parametrize(
    ("check", "code", "options"),
    [
        (check_serializer, serializers.correct, {}),
        (check_stream_parser, parsers.correct, {}),
        (check_stream_parser, sdk_parser.parse, {}),
        (check_agent, agents.correct, {"tools": ["lookup"], "max_examples": 20}),
        (check_proxy, proxies.byte_for_byte, {"max_examples": 40}),
        (check_proxy, proxies.re_encoding, {"max_examples": 40}),
    ],
    ids=["json", "parser", "sdk-accumulator", "agent", "byte-relay", "re-encoding-relay"],
)
def test_check_passes_correct_implementation(check, code, options):
    passed = check(code, seed=0, **options)
    assert passed.examples >= options.get("max_examples", 100)
    assert passed.blocks_checked >= options.get("max_examples", 100)
