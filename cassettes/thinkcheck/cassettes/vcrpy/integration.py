"""The check, the body matcher and redaction for suites that already use vcrpy."""

# mypy: disable-error-code="import-untyped"
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial, wraps
from http import HTTPStatus
from itertools import starmap
from pathlib import Path
from typing import Any, cast

from vcr import VCR, matchers
from vcr.cassette import Cassette, CassetteContextDecorator
from vcr.errors import CannotOverwriteExistingCassetteException
from vcr.persisters.filesystem import CassetteNotFoundError, FilesystemPersister
from vcr.request import Request
from vcr.serialize import deserialize, serialize

from thinkcheck.binding.check import EnforcementMode
from thinkcheck.cassettes.decoding import decode_message_request
from thinkcheck.cassettes.formats import files
from thinkcheck.cassettes.formats.conversion import Serializer, build_vcrpy_cassette, redact_interactions
from thinkcheck.cassettes.formats.fields import build_interaction
from thinkcheck.cassettes.inference.upgrade import find_checking_model
from thinkcheck.cassettes.interaction import Interaction
from thinkcheck.cassettes.playback import build_recorded_response
from thinkcheck.cassettes.redaction.redactor import Redactor, Secrets, list_secrets
from thinkcheck.cassettes.vcrpy.checker import VcrChecker
from thinkcheck.cassettes.volatile import VolatileMask, VolatilePatterns
from thinkcheck.common.text import escape_text
from thinkcheck.findings import Report
from thinkcheck.mockserver import NotIntact
from thinkcheck.pipeline.interfaces import HttpResponse
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.replies.options import Settings


def configure(
    vcr: VCR | None = None,
    *,
    allow: Collection[str] = (),
    account: EnforcementMode = "enforce",
    redact: Secrets = (),
    volatile: VolatilePatterns = (),
    as_model: str | None = None,
) -> VCR:
    """Add the check and redaction to every cassette of `vcr`, or of a new `VCR`, and return it."""
    configured = vcr or VCR()
    settings, secrets = Settings(allow=allow, account=account), list_secrets(redact)
    Redactor(secrets)  # Validates `redact` before any cassette is used.
    if as_model is not None:
        find_checking_model(as_model, settings.model_registry)
    configured.register_serializer("thinkcheck", Serializer)
    attributes = {"settings": settings, "secrets": secrets, "mask": VolatileMask(volatile), "as_model": as_model}
    cassette_class = type("CheckedCassette", (CheckedCassette,), attributes)

    def use_cassette(path: Any = None, with_current_defaults: bool = False, **options: Any) -> Any:
        if path is not None and not isinstance(path, str | os.PathLike):  # It decorates a function.
            return use_cassette(None, with_current_defaults, **options)(path)
        get_config = partial(configured.get_merged_config, path=path, **options)
        return _CheckedContext(cassette_class, get_config().copy if with_current_defaults else get_config)

    configured.use_cassette = use_cassette
    return configured


def use_cassette(
    path: Any = None,
    *,
    allow: Collection[str] = (),
    account: EnforcementMode = "enforce",
    redact: Secrets = (),
    volatile: VolatilePatterns = (),
    as_model: str | None = None,
    **options: Any,
) -> Any:
    """`vcr.use_cassette`, with the check and redaction."""
    vcr = configure(allow=allow, account=account, redact=redact, volatile=volatile, as_model=as_model)
    return vcr.use_cassette(path, **options)


class _CheckedContext(CassetteContextDecorator):  # type: ignore[misc]
    def __enter__(self) -> CheckedCassette:
        self._checked_cassette = cassette = cast(CheckedCassette, super().__enter__())
        return cassette

    def __exit__(self, *exception: Any) -> None:
        __tracebackhide__ = True
        super().__exit__(*exception)
        cassette = self._checked_cassette
        if cassette.on_exit:
            cassette.on_exit()
        elif cassette.is_failure(report := cassette.report()):
            if exception[1] is None:
                raise NotIntact(report)
            exception[1].add_note(f"\n{report}")


class CheckedCassette(Cassette):  # type: ignore[misc]
    """vcrpy's cassette. The suite's matchers select each response, and Messages requests are then checked."""

    settings: Settings
    secrets: Secrets
    mask: VolatileMask
    as_model: str | None
    # Replaces the check at the end of the block. The pytest plugin sets it, and reports failures itself.
    on_exit: Callable[[], None] | None = None

    def __init__(
        self,
        path: str,
        *,
        persister: Any = None,
        match_on: Any = (),
        before_record_request: Callable[[Request], Request | None] | None = None,
        **options: Any,
    ) -> None:
        self._redactor = Redactor(self.secrets)
        self._redactor.learn_environment(os.environ)
        self._suite_filter = before_record_request or (lambda request: request)
        self._checker = VcrChecker(self.settings, lambda: starmap(_to_interaction, self.data), self.as_model, self.mask)
        self._is_loading = False
        super().__init__(
            path,
            persister=_RedactingPersister(persister or FilesystemPersister, self._redactor),
            match_on=list(map(self._extend_matcher, match_on)),
            before_record_request=self._redact_request,
            **options,
        )

    @property
    def workspace(self) -> Workspace:
        return self._checker.workspace

    def report(self) -> Report:
        """Return the verdict on the Messages requests so far."""
        return self.workspace.build_report()

    def is_failure(self, report: Report) -> bool:
        """Return True for a finding, a suspected loss, or a miss, whose error the client may have swallowed."""
        return bool(report.findings or self._checker.misses) or report.reason_code == "suspected-loss"

    def _extend_matcher(self, matcher: Callable[[Request, Request], Any]) -> Callable[[Request, Request], Any]:
        """Make a body matcher also accept two Messages requests with the same canonical form."""

        @wraps(matcher)
        def match_body(first: Request, second: Request) -> Any:
            key = self._get_match_key(first)
            return (key is not None and key == self._get_match_key(second)) or matcher(first, second)

        return match_body if matcher in (matchers.body, matchers.raw_body) else matcher

    def _get_match_key(self, request: Request) -> object:
        """Cache the key on `request`, since vcrpy compares every pair of requests."""
        cached = request.__dict__.get("_thinkcheck_key")
        if cached is None or cached[0] is not request._body or cached[1] != request.uri:
            key = self._checker.get_match_key(_to_interaction(request))
            cached = request._thinkcheck_key = (request._body, request.uri, key)
        return cached[2]

    def _redact_request(self, request: Request | None) -> Request | None:
        """Apply the suite's filter and then redaction. The result refers to the unfiltered request, for the check."""
        if request is None:
            return None
        live = _to_interaction(request)
        self._redactor.learn_secrets(live)
        request = self._suite_filter(request)
        if request is None:
            return None
        unredacted = _to_interaction(request)
        redacted = self._redactor.redact_request(unredacted)
        is_unchanged = redacted.request_body is unredacted.request_body
        body = request.body if is_unchanged else bytes(redacted.request_body or b"")
        filtered = Request(request.method, redacted.url, body, self._redactor.redact_headers(redacted.request_headers))
        filtered._thinkcheck_live = live
        return filtered

    def _load(self) -> None:
        self._is_loading = True
        super()._load()
        self._is_loading = False

    def _append_filtered_request(self, request: Request, response: dict[str, Any]) -> None:
        super()._append_filtered_request(request, response)
        if not self._is_loading and decode_message_request(live := request._thinkcheck_live):
            with self._checker.workspace.lock:
                self._checker.check_live_response(self._combine_interactions(live, _to_interaction(request, response)))

    def _try_play_response(self, request: Request) -> dict[str, Any] | None:
        """Each of vcrpy's patches calls this. None sends the request to the network."""
        live = _to_interaction(request)
        if not decode_message_request(live) or (filtered := self.filter_request(request)) is None:
            return cast(dict[str, Any] | None, super()._try_play_response(request))
        with self._checker.workspace.lock:
            index = self._find_playable_index(request)
            if index is None:
                if not self.write_protected:
                    return None
                error = self._checker.check_miss(self._redactor.redact_request(live), self._explain_miss(filtered))
                return _to_vcrpy_response(error, live.url)
            recorded = _to_interaction(*self.data[index])
            if rejection := self._checker.check_playback(self._combine_interactions(live, recorded), recorded):
                return _to_vcrpy_response(rejection, live.url)
            response: dict[str, Any] = self.play_response(request)
        restored = self._redactor.restore_response(recorded)
        if restored.chunks == recorded.chunks:
            return response
        return _to_vcrpy_response(build_recorded_response(restored), live.url)

    def _find_playable_index(self, request: Request) -> int | None:
        """Return the index of the interaction that `play_response` would select, without marking it as played."""
        if not self.can_play_response_for(request):
            return None
        indexes = (index for index, _ in self._responses(request))
        return next((index for index in indexes if self.allow_playback_repeats or not self.play_counts[index]), None)

    def _combine_interactions(self, live: Interaction, recorded: Interaction) -> Interaction:
        """Return the live request with the recorded response, redacted.

        The suite's filters are not applied, since one that normalizes a body would hide an edit.
        """
        interaction = replace(recorded, url=live.url, request_headers=live.request_headers, is_verbatim=True)
        interaction.request_body = live.request_body
        self._redactor.learn_secrets(interaction)
        return self._redactor.redact_interaction(interaction)

    def _explain_miss(self, request: Request) -> str:
        if not self.rewound:
            return escape_text(f"there is no cassette at {self._path}. Record it with the record mode `once`.")
        explanation = str(CannotOverwriteExistingCassetteException(cassette=self, failed_request=request))
        explanation += "\nIf the change is intended, delete the cassette and record it again (--record-mode=rewrite)."
        return "\n".join(map(escape_text, explanation.split("\n")))


def _to_interaction(request: Request, response: dict[str, Any] | None = None) -> Interaction:
    return build_interaction(request._to_dict(), response or {})


def _to_vcrpy_response(response: HttpResponse, url: str) -> dict[str, Any]:
    is_standard = response.status in list(HTTPStatus)
    return {
        "status": {"code": response.status, "message": HTTPStatus(response.status).phrase if is_standard else ""},
        "headers": {name: [value] for name, value in response.headers.items()},
        "body": {"string": response.body},
        "url": url,
    }


class _RedactingPersister:
    """Passes only redacted interactions to the suite's persister. A file is written atomically, as UTF-8."""

    def __init__(self, inner: Any, redactor: Redactor) -> None:
        self._inner, self._redactor = inner, redactor

    def load_cassette(self, path: str, serializer: Any) -> Any:
        if self._inner is not FilesystemPersister:
            return self._inner.load_cassette(path, serializer=serializer)
        # vcrpy takes a file that it cannot decode for an empty one, and records over it.
        text = Path(path).read_text("utf-8-sig") if Path(path).is_file() else ""
        if not text.strip():
            raise CassetteNotFoundError
        return deserialize(text, serializer)

    def save_cassette(self, path: str, cassette: dict[str, Any], serializer: Any) -> None:
        interactions = list(map(_to_interaction, cassette["requests"], cassette["responses"], strict=True))
        entries = build_vcrpy_cassette(redact_interactions(interactions, self._redactor), {})["interactions"]
        requests = [Request._from_dict(entry["request"]) for entry in entries]
        cassette = cassette | {"requests": requests, "responses": [entry["response"] for entry in entries]}
        if self._inner.save_cassette is FilesystemPersister.save_cassette:
            files.write_atomically(Path(path), serialize(cassette, serializer).encode())
        else:
            self._inner.save_cassette(path, cassette, serializer=serializer)
