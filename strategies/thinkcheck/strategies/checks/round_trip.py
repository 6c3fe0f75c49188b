"""`check_serializer` and `check_stream_parser`, for code that must return its input unmodified."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import hypothesis
import msgspec
from hypothesis import strategies as st

from thinkcheck.common.text import format_value
from thinkcheck.findings import causes
from thinkcheck.findings.records import Evidence
from thinkcheck.replies.options import Settings
from thinkcheck.strategies.checks import results
from thinkcheck.strategies.checks.regression import CheckCall
from thinkcheck.strategies.checks.results import ExampleResult, Passed
from thinkcheck.strategies.checks.runner import AsyncRunner, SearchOptions, run_check
from thinkcheck.strategies.conversation import DEFAULT_MODEL, Conversation, get_signature, is_thinking
from thinkcheck.strategies.features import select_features
from thinkcheck.strategies.generators.conversations import conversations, replies
from thinkcheck.strategies.generators.examples import get_explicit_conversations, get_explicit_streams
from thinkcheck.strategies.generators.streams import Interruption, Stream, select_interruptions, streams
from thinkcheck.strategies.optional_features import find_failing_features, find_optional_features, remove_features
from thinkcheck.wire.codec import JSON

_ALL_INTERRUPTED = "Every stream was interrupted."


def check_serializer(
    round_trip: Callable[[list[JSON]], Any],
    cases: st.SearchStrategy[Conversation] | None = None,
    *,
    only: Iterable[str] | None = None,
    without: Iterable[str] = (),
    large_integers: bool = False,
    allow: Collection[str] = (),
    case: Conversation | None = None,
    max_examples: int | None = None,
    seed: int | None = None,
    settings: hypothesis.settings | None = None,
) -> Passed:
    """Check that `round_trip`, given a list of messages, returns messages in which all thinking is intact."""
    __tracebackhide__ = True
    allow, features = list(Settings(allow=allow).allow), select_features(only, without, large_integers=large_integers)

    def run_example(conversation: Conversation) -> ExampleResult:
        try:
            messages = _convert_to_json_list(runner.call_function(round_trip, conversation.messages), "messages")
        except Exception as error:
            return ExampleResult(error=error)
        return _check_messages(conversation, messages, allow)

    def list_features(conversation: Conversation) -> list[str]:
        return find_failing_features(
            find_optional_features(conversation),
            lambda names: not run_example(remove_features(conversation, names)).has_failed,
        )

    with AsyncRunner() as runner:
        return run_check(
            CheckCall("check_serializer", round_trip, {"allow": allow} if allow else {}),
            run_example,
            SearchOptions(settings, max_examples, seed),
            conversations(only=features) if cases is None else cases,
            get_explicit_conversations(features, DEFAULT_MODEL) if cases is None else (),
            case=case,
            list_features=list_features if cases is None else None,
        )


def check_stream_parser(
    parse: Callable[[Any], Any],
    cases: st.SearchStrategy[Stream] | None = None,
    *,
    only: Iterable[str] | None = None,
    without: Iterable[str] = (),
    large_integers: bool = False,
    interruptions: Iterable[Interruption] = ("error", "disconnect"),
    allow: Collection[str] = (),
    case: Stream | None = None,
    max_examples: int | None = None,
    seed: int | None = None,
    settings: hypothesis.settings | None = None,
) -> Passed:
    """Check that `parse`, given chunks of bytes to read with `for` or `async for`, returns the reply's content.

    If the stream is interrupted, `parse` may raise, or return partial content that has no unsigned thinking.
    """
    __tracebackhide__ = True
    allow, features = list(Settings(allow=allow).allow), select_features(only, without, large_integers=large_integers)
    interruptions = select_interruptions(interruptions)

    def run_example(stream: Stream) -> ExampleResult:
        chunks = iter(stream)
        try:
            output = runner.call_function(parse, chunks)
            content = _convert_to_json_list(output or [] if stream.interruption else output, "content blocks")
        except Exception as error:
            return ExampleResult(skip_reason=_ALL_INTERRUPTED) if stream.interruption else ExampleResult(error=error)
        if stream.interruption:
            consequence = "The API answers 400 to every later request that contains it."
            findings = results.create_findings("rejected", _find_unsigned_thinking(stream, content), consequence)
            return ExampleResult(results.drop_allowed(findings[:1], allow), skip_reason=_ALL_INTERRUPTED)
        question, reply, next_message = stream.conversation.messages
        return _check_messages(stream.conversation, [question, reply | {"content": content}, next_message], allow)

    def list_features(stream: Stream) -> list[str]:
        def passes_without(names: Collection[str]) -> bool:
            reply = remove_features(stream.conversation, names).messages[1]["content"]
            return not run_example(dataclasses.replace(stream, reply=reply)).has_failed

        return find_failing_features(find_optional_features(stream.conversation), passes_without)

    with AsyncRunner() as runner:
        return run_check(
            CheckCall("check_stream_parser", parse, {"allow": allow} if allow else {}),
            run_example,
            SearchOptions(settings, max_examples, seed),
            streams(replies(only=features), interruptions=interruptions) if cases is None else cases,
            get_explicit_streams(features, interruptions) if cases is None else (),
            case=case,
            list_features=list_features if cases is None else None,
            # The regression test for an interrupted stream must pass once the parser is fixed.
            requires_blocks=case is None or not case.interruption,
        )


def _dump_sdk_model(value: Any) -> Any:
    """Return the JSON that the official SDK would send for `value`, a Pydantic model."""
    if hasattr(value, "model_dump"):
        excluded_fields = getattr(value, "__api_exclude__", None)
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=excluded_fields)
    raise TypeError(f"the result contains a value of type {type(value).__name__}, which is not JSON serializable")


def _convert_to_json_list(value: Any, item_name: str) -> list[Any]:
    """Return `value` as a list of JSON values. Raise for anything that no client can send, such as a lone surrogate."""
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        raise TypeError(f"expected a list of {item_name} as the return value, got {type(value).__name__}")
    return list(msgspec.json.decode(msgspec.json.encode(list(value), enc_hook=_dump_sdk_model)))


def _check_messages(conversation: Conversation, messages: list[JSON], allow: Collection[str]) -> ExampleResult:
    report = conversation.judge(conversation.request | {"messages": messages}, allow=allow).report
    return results.check_thinking_preserved(report, allow, conversation.messages, msgspec.json.encode(messages))


def _find_unsigned_thinking(stream: Stream, content: list[Any]) -> Iterator[Evidence]:
    signatures = set(map(get_signature, stream.conversation.thinking))
    for index, block in enumerate(content):
        if isinstance(block, dict) and is_thinking(block) and get_signature(block) not in signatures:
            summary = f"the unsigned thinking {format_value(block.get('thinking'))} of an interrupted stream was kept"
            yield Evidence(causes.SIGNATURE_MISSING, f"content.{index}", summary)
