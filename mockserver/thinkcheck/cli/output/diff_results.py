"""The terminal output and the JSON report of `thinkcheck diff`."""

from pathlib import Path

import msgspec

from thinkcheck.cassettes import CassetteError, diff_requests
from thinkcheck.cli.context import InputError, get_command_context
from thinkcheck.cli.output.results import write_file
from thinkcheck.cli.output.summary import print_line
from thinkcheck.common.text import escape_text


def run_diff(before: Path, after: Path) -> int:
    """Print the differences between the request bodies in `before` and `after`, and return the exit status."""
    try:
        differences = diff_requests(before, after)
    except CassetteError as error:
        raise InputError(escape_text(str(error))) from None
    print_line(str(differences))
    if path := get_command_context().report_paths.get("json"):
        write_file(path, msgspec.json.format(msgspec.json.encode(differences.to_dict())))
    return 1 if differences else 0
