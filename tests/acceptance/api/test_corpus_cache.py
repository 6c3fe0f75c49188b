"""Compare the prompt cache with recorded usage. Token counts are estimates, so only their structure is compared."""

from functools import cache
from itertools import combinations

from support.corpus import CORPUS, needs_corpus
from support.pipeline import predict_responses
from thinkcheck.cassettes.formats import files

pytestmark = needs_corpus

_WARM = "It reads an entry that a request outside the recording wrote."
_MINIMUM = "The real prefix reaches the model's minimum, and the mock's estimate does not."
# The requests whose prediction is wrong, by a part of the recording's name.
EXCEPTIONS = {
    "computer_20251124_calls_go_back_to_a_toolset_model": ([5], _WARM),
    "toolset-beside-web-search": ([2], "Its usage is a sum over the iterations of a web search."),
    "sonnet_4_6_gets_computer_20251124_sized_to_the_display": ([2], _WARM),
    "toolset_calls_go_back_to_a_computer_20251124_model": ([2], _WARM),
    "test_anthropic_search_panel": ([2], "It reads an entry that a web search wrote, which the mock does not bill."),
    "inline_system_prompt_cache_prefix_is_reused": ([2], _MINIMUM),
    "deferred_capability_history_replay": ([2, 3], _MINIMUM),
}


def classify_requests(counts):
    """Return, for the tokens read and written by each request, which entry it read and whether it wrote one.

    An entry is the last one of the request at some index, or "inner" for one at an earlier breakpoint.
    """
    totals = [sum(pair) for pair in counts]
    return [
        ((totals.index(read) if read in totals[:index] else "inner") if read else None, written > 0)
        for index, (read, written) in enumerate(counts)
    ]


def get_recorded_counts(result):
    usage = result.response.message.get("usage") or {}
    return usage.get("cache_read_input_tokens") or 0, usage.get("cache_creation_input_tokens") or 0


def get_predicted_counts(result):
    usage = result.analysis.exchange.cache
    return (usage.read_tokens, usage.write_tokens) if usage else (0, 0)


@cache
def predict_recordings():
    """Return the results of the answered requests of each recording that has a breakpoint."""
    recordings = {}
    for pattern in ("traffic/*/*.json", "recent/*/*.json", "recent/raw/*.yaml"):
        for path in sorted(CORPUS.glob(pattern)):
            data = path.read_bytes()
            if b"cache_control" in data or b"cachePoint" in data:
                results = predict_responses(files.read_recording(path).interactions)[0]
                recordings[path] = [result for result in results if result.response.message]
    return recordings


def test_recorded_hits_are_predicted():
    recording_count, request_count, wrong_predictions = 0, 0, {}
    for path, results in predict_recordings().items():
        counts = list(map(get_recorded_counts, results))
        if not any(earlier[1] and later[0] for earlier, later in combinations(counts, 2)):
            continue
        recorded, predicted = classify_requests(counts), classify_requests(list(map(get_predicted_counts, results)))
        # What the first request reads depends on requests outside the recording.
        if numbers := [index + 1 for index in range(1, len(results)) if recorded[index] != predicted[index]]:
            wrong_predictions[next((name for name in EXCEPTIONS if name in path.stem), path.stem)] = numbers
        recording_count, request_count = recording_count + 1, request_count + len(results) - 1
    assert wrong_predictions == {name: numbers for name, (numbers, _) in EXCEPTIONS.items()}
    assert recording_count >= 87
    assert request_count >= 110


def test_no_read_is_predicted_where_none_was_recorded():
    results = [(path.stem, result) for path, results in predict_recordings().items() for result in results]
    assert [
        name for name, result in results if get_predicted_counts(result)[0] and not get_recorded_counts(result)[0]
    ] == []


def test_recorded_diagnostics_are_predicted():
    def get_type(diagnostics):
        return diagnostics and diagnostics["cache_miss_reason"]["type"]

    pairs = [
        (get_type(result.analysis.cache_lookup.diagnostics), get_type(result.response.message["diagnostics"]))
        for results in predict_recordings().values()
        for result in results
        if result.analysis.request.body.diagnostics
    ]
    assert ("tools_changed", "tools_changed") in pairs
    assert all(predicted == recorded for predicted, recorded in pairs)
