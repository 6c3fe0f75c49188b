"""`thinkcheck record`, `replay`, `audit` and `convert`."""

import sys
from pathlib import Path
from typing import Any

import click

from thinkcheck.cli import options
from thinkcheck.cli.context import InputError, get_command_context

_session_options = options.combine_options(
    click.option("--port", type=click.IntRange(0, 65535), help="8787, or a free one for COMMAND; 0 picks one."),
    click.option("--timeout", type=options.POSITIVE_SECONDS, metavar="SECONDS", help="Stop COMMAND after this time."),
    options.redaction_options,
    click.option(
        "--volatile",
        multiple=True,
        metavar="PATTERN",
        help="Ignore this in selecting a recorded reply: date, time, uuid or a regular expression.",
    ),
    options.set_option,
    options.report_options,
    click.argument("cassette", type=click.Path(path_type=Path)),
    click.argument("command", nargs=-1, type=click.UNPROCESSED),
)


@click.command()
@click.option("--upstream", required=True, metavar="URL", help="Relay to this base URL, and pass the key only to it.")
@click.option(
    "--record-mode",
    type=click.Choice(["all", "once", "new_episodes"]),
    default="all",
    show_default=True,
    help="Record every request, record only if there is no cassette, or record only new requests.",
)
@_session_options
def record(**session_options: Any) -> None:
    """Relay to the upstream, report findings as they occur, and write CASSETTE.

    COMMAND, which follows `--`, gets the relay's URL in ANTHROPIC_BASE_URL and keeps its own key. Without
    one, this serves until Ctrl-C. An existing cassette is replaced only by a recording that succeeds.
    """
    from thinkcheck.cli.commands.cassette_session import run_session

    sys.exit(run_session("record", **session_options))


@click.command()
@options.account_option
@options.baseline_options
@_session_options
def replay(**session_options: Any) -> None:
    """Serve CASSETTE offline, with the prefix check on.

    COMMAND, which follows `--`, gets the URL in ANTHROPIC_BASE_URL, and a dummy key. Without one, this
    serves until Ctrl-C. Use the same --redact options as when recording.
    """
    from thinkcheck.cli.commands.cassette_session import run_session

    sys.exit(run_session("replay", **session_options))


@click.command()
@click.option("--as-model", metavar="MODEL", help="Check as if this model had thought in every reply.")
@click.option("--verbose", "-v", is_flag=True, help="List every finding, skipped file and ignored path.")
@options.report_options
@options.baseline_options
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH...")
def audit(paths: tuple[Path, ...], allow: tuple[str, ...], as_model: str | None, verbose: bool) -> None:
    """Check recordings and logs offline: files, or directories of them.

    Reads request bodies as JSON or JSON Lines, with or without responses; Claude Code's raw bodies; Bedrock
    invocation logs; the Python SDK's debug log; claude-tap and Helicone exports; HAR; and thinkcheck, vcrpy,
    cassetter, Ruby VCR, go-vcr and httpmock cassettes. Files may use gzip or Zstandard.
    """
    from thinkcheck.cli.output.audit_results import run_audit

    sys.exit(run_audit(paths, allow, as_model, verbose))


@click.command()
@click.option("--force", is_flag=True, help="Replace TARGET if it exists.")
@options.redaction_options
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("target", type=click.Path(path_type=Path))
def convert(source: Path, target: Path, force: bool) -> None:
    """Convert a recording between vcrpy's format and thinkcheck's.

    TARGET is written in vcrpy's format if it ends in .yaml or .yml. Only credentials are removed.
    """
    from thinkcheck import cassettes
    from thinkcheck.cli.output.summary import print_line
    from thinkcheck.common.text import escape_text, format_count

    try:
        exchange_count = cassettes.convert(source, target, redact=get_command_context().secrets, overwrite=force)
    except ValueError as error:
        raise InputError(escape_text(str(error))) from None
    print_line(escape_text(f"Wrote {format_count(exchange_count, 'exchange')} to {target}."))
