"""`check_proxy`."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

import hypothesis
from hypothesis import Phase
from msgspec.structs import replace

from thinkcheck.findings import Finding
from thinkcheck.findings.causes import CACHE_MISS
from thinkcheck.strategies.checks.proxy import messages_client, openai_client
from thinkcheck.strategies.checks.proxy.case import ApiFormat, ProxyCase, get_explicit_cases, proxy_cases
from thinkcheck.strategies.checks.proxy.case_files import load_case
from thinkcheck.strategies.checks.proxy.connection import (
    PROBE_REQUEST,
    PROBE_TEXT,
    ProxyConnection,
    RetryExample,
    parse_proxy_url,
)
from thinkcheck.strategies.checks.proxy.fixes import address_to_gateway
from thinkcheck.strategies.checks.proxy.invariants import get_withheld_field
from thinkcheck.strategies.checks.proxy.openai_formats import ChatFormat, ResponsesFormat
from thinkcheck.strategies.checks.proxy.shrinking import shrink_case
from thinkcheck.strategies.checks.proxy.upstream import UpstreamServer
from thinkcheck.strategies.checks.regression import CheckCall, EnvironmentVariable
from thinkcheck.strategies.checks.results import CheckFailed, ExampleResult, Inconclusive, Passed
from thinkcheck.strategies.checks.runner import AsyncRunner, SearchOptions, run_check
from thinkcheck.strategies.conversation import DEFAULT_MODEL, build_headers
from thinkcheck.strategies.features import select_features, select_names
from thinkcheck.strategies.generators.conversations import conversations
from thinkcheck.strategies.generators.examples import get_explicit_conversations
from thinkcheck.strategies.optional_features import find_failing_features

_DEFAULT_STARTUP_TIMEOUT = 30
_OPENAI_FORMATS = {"openai": ChatFormat(), "responses": ResponsesFormat()}
# The value of any other header may be a credential.
_PUBLIC_HEADERS = ("anthropic-beta", "anthropic-version")


@dataclass(repr=False)
class ProxyCheck:
    """The options of a check. The constructor raises `Inconclusive` unless the proxy at `url` forwards to `mock`."""

    url: str
    mock: UpstreamServer
    api_format: ApiFormat
    model: str
    api_key: str | None
    headers: Mapping[str, str]
    startup_timeout: float
    #: None for both streamed and non-streamed requests.
    stream: bool | None

    def __post_init__(self) -> None:
        # A case that passes still passes after `allow_finding`. A failing case is always rerun.
        self._passed_results: dict[bytes, ExampleResult] = {}
        self._allowed_fields: set[str] = set()
        credentials = {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        if openai_format := _OPENAI_FORMATS.get(self.api_format):
            path, headers = openai_format.path, openai_client.HEADERS
            probe = openai_format.build_body(PROBE_REQUEST, [openai_format.build_message("user", PROBE_TEXT)])
        else:
            path, headers, probe = messages_client.PATH, build_headers(()), PROBE_REQUEST
            credentials |= {"x-api-key": self.api_key} if self.api_key else {}
        self.connection = ProxyConnection(self.url, path, self.mock, self.model, {**credentials, **self.headers})
        trip = self.connection.wait_until_ready(headers, probe, self.startup_timeout)
        request = trip.upstream_requests[-1].request
        if request is None or not request.model.checks_prefix:
            problem = f"uses {request.body.model}, which does not check prefixes" if request else f"got {trip.summary}"
            raise Inconclusive(f"The proxy's first request {problem}. Route it to a model such as {DEFAULT_MODEL}.")

    def search_failure(
        self, proxy: object, port: int, features: frozenset[str], options: SearchOptions, case: ProxyCase | None = None
    ) -> Passed:
        """Raise `CheckFailed` for the smallest failing case. Its regression test uses `proxy` and `port`."""
        __tracebackhide__ = True
        model, call = self.connection.upstream_model, self._describe_call(proxy, port)
        unsupported_features = () if self.api_format == "anthropic" else openai_client.UNSUPPORTED_FEATURES
        features = select_features(features, unsupported_features, model)
        stream_modes = (False, True) if self.stream is None else (self.stream,)
        case_options = self.api_format, stream_modes, "threads" in features
        phases = [phase for phase in options.settings.phases if phase is not Phase.shrink]
        try:
            return run_check(
                call,
                self._run_example,
                SearchOptions(hypothesis.settings(options.settings, phases=phases), None, options.seed),
                proxy_cases(conversations(only=features, model=model), *case_options),
                get_explicit_cases(get_explicit_conversations(features, model), *case_options),
                case=case,
                list_features=None,
                explicit_first=True,
            )
        except CheckFailed as failure:
            if case is not None:
                raise
            failing_case, finding = cast(ProxyCase, failure.case), failure.findings[0]
        raise self._minimize_failure(call, failing_case, finding, Phase.shrink in options.settings.phases)

    def allow_finding(self, finding: Finding) -> None:
        """Make later searches skip the cause of `finding`. Each withheld field counts as a separate cause."""
        if name := get_withheld_field(finding):
            self._allowed_fields.add(name)
        else:
            self.mock.allow = (*self.mock.allow, finding.cause)

    def _minimize_failure(self, call: CheckCall, case: ProxyCase, finding: Finding, shrinks: bool) -> CheckFailed:
        """Return the error for the smallest case with the cause of `finding`."""
        findings_by_case = {case.encode_key(): finding}

        def has_same_cause(candidate: ProxyCase) -> bool:
            findings = self._try_example(candidate).findings
            if findings and _identify_cause(findings[0]) == _identify_cause(finding):
                findings_by_case[candidate.encode_key()] = findings[0]
                return True
            return False

        is_flaky = not has_same_cause(case)
        if shrinks and not is_flaky:
            case = shrink_case(case, has_same_cause)
        line = "The smallest case is streamed" if case.stream else "The smallest case is not streamed"
        other_case, other_mode = replace(case, stream=not case.stream), "without" if case.stream else "with"
        if not is_flaky and has_same_cause(other_case):
            line += f", and also fails {other_mode} streaming"
        elif not is_flaky and (result := self._passed_results.get(other_case.encode_key())) and result.blocks_checked:
            line += f", and passes {other_mode} streaming"
        smallest = findings_by_case[case.encode_key()]
        result = ExampleResult([replace(smallest, message=f"{smallest.message}\n{line}.")])
        features = find_failing_features(
            case.get_optional_features(), lambda names: not has_same_cause(case.remove_features(names))
        )
        return CheckFailed(call, case, result, features, is_flaky)

    def _try_example(self, case: ProxyCase) -> ExampleResult:
        """Return an empty result if `case` is inconclusive, or if the `stream` option excludes it."""
        with suppress(Inconclusive):
            if self.stream in (None, case.stream):
                return self._run_example(case)
        return ExampleResult()

    def _describe_call(self, proxy: object, port: int) -> CheckCall:
        """Return the `check_proxy` call that repeats this check, with placeholders for the key and header values."""
        options = {
            "port": port,
            "front": self.api_format != "anthropic" and self.api_format,
            "stream": self.stream,
            "model": self.model != DEFAULT_MODEL and self.model,
            "api_key": self.api_key and EnvironmentVariable("THINKCHECK_PROXY_KEY"),
            "headers": {name: hide_header_value(name, value) for name, value in self.headers.items()},
            "wait": self.startup_timeout > _DEFAULT_STARTUP_TIMEOUT and self.startup_timeout,
            "allow": list(self.mock.allow),
        }
        # The check ignores a query, which may contain a key.
        subject = proxy.partition("?")[0] if isinstance(proxy, str) else proxy
        return CheckCall("check_proxy", subject, {name: value for name, value in options.items() if value})

    def _run_example(self, case: ProxyCase) -> ExampleResult:
        key = case.encode_key()
        result = self._passed_results.get(key)
        # This terminates, because each retry removes one of the correlator's required fields.
        while result is None:
            with suppress(RetryExample):
                if openai_format := _OPENAI_FORMATS.get(self.api_format):
                    result = openai_client.OpenAIClient(
                        self.connection, openai_format, case, bool(self.stream)
                    ).run_case()
                else:
                    result = messages_client.MessagesClient(self.connection, case, self._allowed_fields).run_case()
        if "context_management" in case.conversation.fields:
            # The edits of the case itself make the prompt cache miss.
            result = result._replace(notes=[note for note in result.notes if note.cause != CACHE_MISS.name])
        if not result.has_failed:
            self._passed_results[key] = result
        findings = [address_to_gateway(finding, self.api_format, case.stream) for finding in result.findings]
        return result._replace(findings=findings)


def _identify_cause(finding: Finding) -> tuple[str, str]:
    return finding.cause, get_withheld_field(finding)


def hide_header_value(name: str, value: str) -> str | EnvironmentVariable:
    """Return `value` if it is safe to print, or else the variable from which a rerun reads it."""
    if name.lower() in _PUBLIC_HEADERS:
        return value
    return EnvironmentVariable(f"THINKCHECK_HEADER_{re.sub(r'[^A-Z0-9]', '_', name.upper())}")


def check_proxy(
    proxy: str | Callable[[str], Any],
    *,
    port: int = 0,
    front: ApiFormat | None = None,
    stream: bool | None = None,
    model: str = DEFAULT_MODEL,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    wait: float = _DEFAULT_STARTUP_TIMEOUT,
    only: Iterable[str] | None = None,
    without: Iterable[str] = (),
    large_integers: bool = False,
    allow: Collection[str] = (),
    case: ProxyCase | str | os.PathLike[str] | None = None,
    max_examples: int | None = None,
    seed: int | None = None,
    settings: hypothesis.settings | None = None,
) -> Passed:
    """Check that a proxy forwards requests and responses unmodified.

    `proxy` is the URL of a proxy whose upstream is `http://127.0.0.1:{port}`, or a function that takes the upstream URL
    and starts one. The function returns the proxy's URL, or a sync or async context manager that yields it.
    `case` is a case, or the path of a case file, which also sets `front`.
    """
    __tracebackhide__ = True
    if isinstance(case, str | os.PathLike):
        front, case = load_case(Path(case), front)
    select_names(get_args(ApiFormat), "front", front)
    features = select_features(only, without, large_integers=large_integers)
    if isinstance(proxy, str) and parse_proxy_url(proxy) and not port:
        raise ValueError("`port` is required when `proxy` is a URL. The mock listens on it as the proxy's upstream.")
    with UpstreamServer(port=port, allow=allow) as mock, AsyncRunner() as runner:
        url = proxy if isinstance(proxy, str) else _start_proxy(runner, proxy, mock.url)
        check = ProxyCheck(url, mock, front or "anthropic", model, api_key, headers or {}, wait, stream)
        return check.search_failure(proxy, port, features, SearchOptions(settings, max_examples, seed), case)


def _start_proxy(runner: AsyncRunner, start: Callable[[str], Any], upstream_url: str) -> str:
    """Call `start`, and return the URL of the proxy. If `start` returns a context manager, it exits with `runner`."""
    result = runner.call_function(start, upstream_url)
    if hasattr(result, "__aenter__"):
        manager = runner.portal.wrap_async_context_manager(result)
        url = manager.__enter__()
        # A failure of the check is not passed in, because a task group would wrap it in an `ExceptionGroup`.
        runner.callback(manager.__exit__, None, None, None)
        return str(url)
    return str(runner.enter_context(result) if hasattr(result, "__enter__") else result)
