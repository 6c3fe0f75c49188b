"""One run of `thinkcheck conformance`: its input checks, its output and its exit status."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from thinkcheck.cassettes.recording.relay import validate_upstream
from thinkcheck.cassettes.redaction.redactor import Redactor
from thinkcheck.cli.context import InputError, get_command_context
from thinkcheck.cli.output.summary import print_line, print_progress
from thinkcheck.cli.signals import interrupt_on_termination
from thinkcheck.common.config_validation import suggest_name
from thinkcheck.common.secrets import SecretFilter
from thinkcheck.common.text import escape_text, format_count, truncate_text
from thinkcheck.conformance.cassette import check_cassette_path, save_cassette
from thinkcheck.conformance.client import Client
from thinkcheck.conformance.comparison import (
    PROBE_MAX_TOKENS,
    Answer,
    Comparison,
    ComparisonStopped,
    ProbeResult,
    compute_budget,
)
from thinkcheck.conformance.conversations import ConversationBuilder
from thinkcheck.conformance.probes import CONTROLS, COUNT_RULE, PROBES, Probe
from thinkcheck.conformance.turns import MAX_TOKENS
from thinkcheck.mockserver import MockServer
from thinkcheck.wire.models import checks_prefix, find_model

_MAX_DETAIL_LENGTH = 400


def run_session(
    upstream: str, model: str, other_model: str, rules: Sequence[str], dry_run: bool, cassette: Path | None
) -> int:
    """Compare `upstream` with the mock, and return the exit status."""
    _check_models(model, other_model)
    probes = _select_probes(rules)
    try:
        validate_upstream(upstream)
        redactor = Redactor(get_command_context().secrets)
        if cassette:
            check_cassette_path(cassette)
    except ValueError as error:
        raise InputError(escape_text(str(error))) from None
    if dry_run:
        print_line("\n".join([*map(_format_probe, (*CONTROLS, *probes)), ""]))
        _print_budget(upstream, model, probes)
        print_line("Nothing was sent.")
        return 0
    credential_header, secret_filter = _get_credential_header(), SecretFilter()
    secret_filter.redact_headers([credential_header])
    client = Client(upstream, credential_header)
    _print_budget(upstream, model, probes)
    interrupt_on_termination()
    try:
        with MockServer(tools=[]) as mock:
            comparison = Comparison(ConversationBuilder(client, mock, model, other_model))
            return _run_comparison(comparison, probes, secret_filter.redact_text)
    finally:
        requests = format_count(client.messages_request_count, "Messages request")
        print_line(f"Sent {requests} and {format_count(client.count_request_count, 'token count')}.")
        if cassette and client.interactions:
            try:
                save_cassette(cassette, client.interactions, redactor)
            except ValueError as error:
                raise InputError(escape_text(str(error))) from None
            print_line(escape_text(f"Saved {format_count(len(client.interactions), 'exchange')} in {cassette}."))


def _check_models(model: str, other_model: str) -> None:
    if not checks_prefix(model):
        raise click.BadParameter(f"the mock knows no prefix check on {model!r}.", param_hint="'--model'")
    other = find_model(other_model)
    if other is None or "adaptive" not in other.thinking_types or other == find_model(model):
        problem = f"{other_model!r} must be a model with adaptive thinking, and differ from --model."
        raise click.BadParameter(problem, param_hint="'--other-model'")


def _select_probes(rules: Sequence[str]) -> list[Probe]:
    selected_rules = list(map(str.upper, rules))
    probed_rules = sorted({COUNT_RULE, *(probe.rule for probe in PROBES)})
    for rule in selected_rules:
        if rule not in probed_rules:
            problem = f"no probe tests {rule!r}. {suggest_name(rule, probed_rules)}"
            raise click.BadParameter(problem, param_hint="'--rule'")
    return [probe for probe in PROBES if not rules or probe.rule in selected_rules]


def _get_credential_header() -> tuple[str, str]:
    for name, header, scheme in (("API_KEY", "x-api-key", ""), ("AUTH_TOKEN", "authorization", "Bearer ")):
        if key := os.environ.get(f"ANTHROPIC_{name}", "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"ANTHROPIC_{name} contains a character that is not printable ASCII.")
            return header, scheme + key
    raise InputError("Set ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN to the upstream's key.")


def _format_probe(probe: Probe) -> str:
    return f"{probe.rule:<4} {'Messages' if probe.needs_messages else 'count':<9} {probe.description}"


def _print_budget(upstream: str, model: str, probes: Sequence[Probe]) -> None:
    budget = compute_budget(probes)
    print_line(escape_text(f"Upstream: {upstream}, with {model}"))
    print_line(
        f"Billable requests: {budget.billable_count} expected, {budget.max_billable_count} at most\n"
        f"  {budget.reply_count} for replies of up to {MAX_TOKENS} tokens, "
        f"or up to {budget.max_reply_count} if the model skips thinking\n"
        f"  {budget.messages_probe_count} for probes of up to {PROBE_MAX_TOKENS} tokens\n"
        f"  {budget.count_probe_count} more such probes only if token counting, which is free, runs no prefix check"
    )


def _run_comparison(comparison: Comparison, probes: Sequence[Probe], redact: Callable[[str], str]) -> int:
    """Print each result that is not a match as it arrives, and then the totals. Return the exit status."""

    def format_text(text: str) -> str:
        return escape_text(truncate_text(redact(text), _MAX_DETAIL_LENGTH))

    results, is_complete = [], True
    try:
        for result in comparison.run_probes(probes):
            results.append(result)
            if result.status != "same":
                print_line(f"\n{_format_result(result, format_text)}")
            print_progress(f"[{len(results)}] {result.rule} {result.description}")
    except ComparisonStopped as error:
        is_complete = False
        print_line(f"\nStopped. {format_text(str(error))}")
    counts = Counter(result.status for result in results)
    totals = ", ".join(f"{count} {status}" for status, count in counts.items()) or "no probe was sent"
    rules = sorted({result.rule for result in results if result.status == "different"}, key=_get_rule_order)
    if rules:
        print_line(f"\nDifferent: {', '.join(rules)} ({totals}). `thinkcheck explain {rules[0]}` prints a rule.")
        return 1
    is_conclusive = is_complete and not counts["failed"]
    print_line(f"\n{'No difference' if is_conclusive else 'Inconclusive'} ({totals}).")
    return 0 if is_conclusive else 3


def _get_rule_order(rule: str) -> tuple[str, int]:
    return rule[0], int(rule[1:])


def _format_result(result: ProbeResult, format_text: Callable[[str], str]) -> str:
    def format_answer(label: str, answer: Answer) -> list[str]:
        detail = [f"{'':<10}{format_text(answer.detail)}"] if answer.detail else []
        return [f"{label:<10}{format_text(answer.text)}", *detail]

    lines = [format_text(result.reason)]
    if result.upstream and result.mock:
        lines = [*format_answer("upstream", result.upstream), *format_answer("mock", result.mock)]
    return "\n  ".join([f"{result.status}  {result.rule}  {result.description}", *lines])
