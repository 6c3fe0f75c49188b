"""`thinkcheck serve`."""

import gc
import os
import sys
from typing import Any

import click

from thinkcheck.cli import options
from thinkcheck.cli.context import InputError, get_command_context

# The first exceeds the number of objects that the imports create, and that a ledger gains between two evictions.
_GC_THRESHOLDS = (200_000, 2, 5)


@click.command()
@click.option("--host", metavar="ADDRESS", help="Listen here, such as 0.0.0.0 in a container.  [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), help="0 picks a free one.  [default: 8787]")
@click.option("--scenario", metavar="NAME", help="Use this when no scripted reply matches.")
@click.option("--script-file", metavar="FILE", help="Scripted replies, as JSON or YAML. It is reloaded on change.")
@options.history_option
@options.mock_options
@options.report_options
@options.baseline_options
def serve(**mock_options: Any) -> None:
    """Serve the mock until Ctrl-C, then print the report.

    The first line of output contains the base URL. Then each request gets a line, and each finding is
    printed when it occurs. The inspector is at /_thinkcheck/.

    Beyond loopback, the inspector and the other control routes require a token: THINKCHECK_CONTROL_TOKEN,
    or else one that is generated and printed.
    """
    gc.set_threshold(*_GC_THRESHOLDS)

    import msgspec

    from thinkcheck.cli.commands.serving import CONTROL_TOKEN_VARIABLE, serve_until_interrupted
    from thinkcheck.mockserver import MockServer

    context = get_command_context()
    defaults = {"port": options.DEFAULT_PORT} | msgspec.to_builtins(context.configuration.serve)
    defaults["control_token"] = os.environ.get(CONTROL_TOKEN_VARIABLE, "").strip() or None
    try:
        mock = MockServer(**defaults | context.build_settings(**mock_options))
    except ValueError as error:
        raise InputError(str(error)) from None
    sys.exit(serve_until_interrupted(mock, "serve"))
