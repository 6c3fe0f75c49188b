"""A recording in progress. Each exchange is appended to a partial file, and only success changes the cassette."""

import contextlib
import os
import re
from collections import defaultdict, deque
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

from thinkcheck.binding.digests import compute_digest
from thinkcheck.cassettes.decoding import decode_message_request, decode_request, decode_response
from thinkcheck.cassettes.formats import files, native
from thinkcheck.cassettes.formats.files import Recording
from thinkcheck.cassettes.interaction import CassetteError, Headers, Interaction, split_body
from thinkcheck.cassettes.matching import compute_literal_key, is_api_route
from thinkcheck.cassettes.recording.partial_file import PartialFile, find_partial_files
from thinkcheck.cassettes.redaction.redactor import Redactor
from thinkcheck.cassettes.redaction.signatures import SignatureRedactor
from thinkcheck.common.text import format_count

# The headers that affect a reply, or how a client reads it. The others are secret, or differ on every run.
_REQUEST_HEADERS = ("anthropic-version", "anthropic-beta", "content-type")
_RESPONSE_HEADERS = ("content-type", "x-should-retry", "anthropic-thinking-prefix-mismatch", "x-amzn-errortype")
_UNAUTHORIZED = (401, 403)
_ERROR_EVENT = re.compile(rb'"type": ?"error"|:exception-type')
_PORT = re.compile(r":\d+(?=/)")


class _ContentLevel(IntEnum):
    """The most valuable content of a recording. It replaces a cassette only if its level is at least the cassette's."""

    OTHER_TRAFFIC = 0
    API_ERROR = 1
    API_SUCCESS = 2
    MESSAGES_REPLY = 3


_MISSING_CONTENT = {
    _ContentLevel.API_ERROR: "it has no request to the API",
    _ContentLevel.API_SUCCESS: "it has no successful request to the API, and the existing cassette has",
    _ContentLevel.MESSAGES_REPLY: "it has no reply to a Messages request, and the existing cassette has",
}


class Recorder:
    def __init__(
        self, path: Path, redactor: Redactor, previous: Recording, version: files.FileVersion | None, *, appends: bool
    ) -> None:
        """`previous` is the cassette's content at `version`. It is extended if `appends`, and otherwise replaced."""
        self.path, self.appends = path, appends
        self._redactor, self._previous, self._version = redactor, previous, version
        self._partial_file = PartialFile(path, previous.metadata)
        self._earlier_partial_files = find_partial_files(path)
        # The reason for each failed request that no retry has succeeded for, by its literal key.
        self._failures: dict[bytes, str] = {}
        # The exchanges of the cassette that may be kept in place of an equivalent new one, by fingerprint.
        self._reusable: defaultdict[bytes, deque[Interaction]] = defaultdict(deque)
        self._reused_count = self._added_count = self._applied_secret_count = 0
        for interaction in () if appends else previous.interactions:
            self._reusable[_compute_fingerprint(interaction)].append(interaction)
        self._set_interactions(previous.interactions if appends else [])

    def _set_interactions(self, interactions: list[Interaction]) -> None:
        self._signature_redactor = SignatureRedactor()
        self._interactions = list(map(self._signature_redactor.redact_signatures, interactions))
        self._writer = native.Writer(self._interactions)

    def redact_interaction(self, interaction: Interaction) -> Interaction:
        """Return `interaction` redacted. Newly learned credentials are also removed from earlier exchanges."""
        self._redactor.learn_secrets(interaction)
        new_secrets = self._redactor.learned_secrets[self._applied_secret_count :]
        self._applied_secret_count += len(new_secrets)
        data = self._writer.dump() if new_secrets else b""
        if any(secret.encode(errors="replace") in data for secret in new_secrets):
            self._set_interactions(list(map(self._redactor.redact_interaction, self._interactions)))
            if self._added_count:
                self._partial_file.save_exchanges(self._writer)
        return self._redactor.redact_interaction(interaction)

    def add_interaction(self, redacted: Interaction) -> None:
        """Store `redacted`, unless its stream is truncated. A stream that ends in an `error` event is stored."""
        status = redacted.status
        if status in (*_UNAUTHORIZED, 408, 429) or status >= 500:
            self.add_failure(redacted, f"the upstream answered {status}")
        elif not decode_response(redacted).is_complete and decode_request(redacted):
            if not _ERROR_EVENT.search(redacted.response_bytes):
                self.add_failure(redacted, "the upstream's stream was truncated")
                return
            self.add_failure(redacted, "the upstream's stream ended in an error event")
        elif self._failures:
            self._failures.pop(compute_literal_key(redacted), None)
        if status in _UNAUTHORIZED and not self._added_count:
            return  # A cassette that began with a missing key would replay only that error.
        interaction = replace(
            redacted,
            request_headers=_select_headers(redacted.request_headers, _REQUEST_HEADERS),
            request_body=self._redactor.intern_body(redacted.request_body),
            response_headers=_select_headers(redacted.response_headers, _RESPONSE_HEADERS),
        )
        interaction = self._signature_redactor.redact_signatures(interaction)
        if self._reusable and (equivalents := self._reusable.get(_compute_fingerprint(interaction))):
            interaction = equivalents.popleft()
            self._reused_count += 1
        self._interactions.append(interaction)
        self._writer.add_interaction(interaction)
        self._added_count += 1
        self._partial_file.save_exchanges(self._writer)

    def add_failure(self, interaction: Interaction, reason: str) -> None:
        self._failures[compute_literal_key(interaction)] = reason

    def finish_recording(self, failure: str | None) -> tuple[str | None, str]:
        """Write the cassette unless the recording failed. Return the failure, if any, and the outcome as text."""
        # The upstream's failure takes precedence, since it is the likely cause of `failure`.
        failure = next(iter(self._failures.values()), failure)
        cassette_state = f"{self.path} {'is unchanged' if self.path.exists() else 'was not written'}"
        if not self._added_count:
            return failure, f"Nothing was recorded, so {cassette_state}."
        added = self._interactions[-self._added_count :]
        if not failure and not self.appends:
            # A stray request, such as a health check or telemetry, must not become or replace a cassette.
            required_level = max(_ContentLevel.API_ERROR, _get_content_level(self._previous.interactions))
            failure = _MISSING_CONTENT[required_level] if _get_content_level(added) < required_level else None
        if not failure:
            try:
                merge_outcome = self._write_cassette(added)
            except CassetteError as error:
                failure = str(error).rstrip(".")
            else:
                self._partial_file.delete_file()
                outcome = f"Recorded {format_count(len(added), 'exchange')} in {self.path}.{merge_outcome}"
                return None, outcome + self._delete_superseded_files()
        return failure, f"{cassette_state}. {self._describe_partial_file()}"

    def _write_cassette(self, added: list[Interaction]) -> str:
        """Return a sentence about the merge with a concurrent recording, if there was one."""
        with files.lock_directory(self.path):
            version = files.get_version(self.path)
            if version != self._version and version and version.size:
                files.check_is_cassette(self.path)
                current = files.read_recording(self.path)
                self._set_interactions([*map(self._redactor.redact_interaction, current.interactions), *added])
                files.write_atomically(self.path, self._writer.dump(current.metadata))
                total = format_count(len(self._interactions), "exchange")
                return f" Another process wrote it meanwhile, so both recordings were merged into {total}."
            if version and self._reused_count == len(added) == len(self._previous.interactions):
                # At most the order differs. The new version tells a concurrent recorder to keep this content.
                with contextlib.suppress(OSError):
                    os.utime(self.path)
            else:
                files.write_atomically(self.path, self._writer.dump(self._previous.metadata))
            return ""

    def _delete_superseded_files(self) -> str:
        """Delete earlier partial files whose conversations were all recorded again. Return text that names the rest."""
        first_messages = _get_first_messages(self._interactions) if self._earlier_partial_files else set()
        remaining = []
        for path in self._earlier_partial_files:
            with contextlib.suppress(CassetteError, OSError):
                files.check_is_cassette(path)
                if _get_first_messages(files.read_recording(path).interactions) <= first_messages:
                    path.unlink()
                else:
                    remaining.append(str(path))
        return f" Other conversations of an unfinished recording remain in {', '.join(remaining)}." if remaining else ""

    def _describe_partial_file(self) -> str:
        saved_count = self._partial_file.exchange_count - (len(self._previous.interactions) if self.appends else 0)
        exchanges, path = format_count(self._added_count, "exchange"), self._partial_file.path
        if saved_count <= 0:
            return f"The {exchanges} that completed could not be saved."
        if saved_count < self._added_count:
            return f"Only {saved_count} of the {exchanges} that completed could be saved: {path}"
        return f"The {exchanges} that completed: {path}"


def _select_headers(headers: Headers, names: tuple[str, ...]) -> Headers:
    return {name: headers[name] for name in names if name in headers}


def _get_content_level(interactions: list[Interaction]) -> _ContentLevel:
    level = _ContentLevel.OTHER_TRAFFIC
    for interaction in interactions:
        if decode_message_request(interaction) and decode_response(interaction).message is not None:
            return _ContentLevel.MESSAGES_REPLY
        if is_api_route(interaction) or decode_request(interaction):
            level = max(level, _ContentLevel.API_SUCCESS if interaction.status < 300 else _ContentLevel.API_ERROR)
    return level


def _get_first_messages(interactions: list[Interaction]) -> set[bytes]:
    """Identify each conversation by its first message, and each other successful API request by its content."""
    keys = set()
    for interaction in interactions:
        if interaction.status < 300 and (is_api_route(interaction) or decode_request(interaction)):
            body = split_body(interaction.request_body)
            keys.add(body.messages[0] if body and body.messages else compute_literal_key(interaction))
    return keys


def _compute_fingerprint(interaction: Interaction) -> bytes:
    """Return a digest that is equal for exchanges that differ only in port, message id, usage, padding and chunks."""
    body, response = split_body(interaction.request_body), decode_response(interaction)
    content: object = response.error.message if response.error else interaction.chunks
    if response.message and response.is_complete:
        # The next request of a thread refers to this reply by its id.
        ignored = ("usage",) if body and "thread" in body.fields else ("usage", "id")
        content = [response.streamed, {key: value for key, value in response.message.items() if key not in ignored}]
    head = [interaction.method, _PORT.sub("", interaction.url), interaction.request_headers, interaction.status]
    return compute_digest(repr((head, content)).encode() + bytes(interaction.request_body or b""))
