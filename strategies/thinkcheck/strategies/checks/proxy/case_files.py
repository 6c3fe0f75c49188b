"""The file format of a saved `ProxyCase`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from thinkcheck.common.config_validation import convert_config
from thinkcheck.common.documents import decode_text, load_json
from thinkcheck.common.text import escape_text
from thinkcheck.strategies.checks.proxy.case import ApiFormat, ProxyCase
from thinkcheck.strategies.conversation import Conversation, strip_signatures
from thinkcheck.strategies.mutation.strategy import Mutation
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.schema import Behavior

FORMAT_NAME, FORMAT_VERSION = "thinkcheck-proxy-case", 1
FILE_PREFIX = "proxy-"


class SavedCase(NamedTuple):
    api_format: ApiFormat
    case: ProxyCase


class _MutationDocument(Struct, forbid_unknown_fields=True, omit_defaults=True):
    steps: list[tuple[str, Annotated[int, Meta(ge=0)]]]
    behavior: Behavior | None = None


class _CaseDocument(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    format: Literal["thinkcheck-proxy-case"]
    version: Literal[1]
    front: ApiFormat
    stream: bool
    behavior: Behavior | None = None
    thread: bool = False
    betas: list[str] = []
    request: JSON
    mutation: _MutationDocument | None = None


class _Block(Struct):
    type: str


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Request(Struct):
    model: str
    messages: list[_Message]


def dump_case(saved: SavedCase) -> bytes:
    case, conversation = saved.case, saved.case.conversation
    mutation = case.subject if isinstance(case.subject, Mutation) else None
    document = _CaseDocument(
        format="thinkcheck-proxy-case",
        version=1,
        front=saved.api_format,
        stream=case.stream,
        behavior=case.behavior,
        thread=case.thread,
        betas=list(conversation.betas),
        request=conversation.request | {"messages": list(map(_remove_signatures, conversation.messages))},
        mutation=_MutationDocument(list(mutation.steps), mutation.behavior) if mutation else None,
    )
    return msgspec.json.format(msgspec.json.encode(document))


def _remove_signatures(message: JSON) -> JSON:
    """The mock signs the blocks again when the case is loaded."""
    return message | {"content": strip_signatures(message["content"])} if message["role"] == "assistant" else message


def load_case(path: Path, api_format: ApiFormat | None = None) -> SavedCase:
    """Return the case in the file at `path`. Raise `ValueError` if it is invalid, or not one for `api_format`."""
    try:
        saved = _convert_document(load_json(decode_text(path.read_bytes())))
    except OSError as error:
        raise ValueError(escape_text(f"Cannot read the case file {path}: {error.strerror}.")) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(escape_text(f"{path} is not a valid case file: {error}")) from None
    if api_format not in (None, saved.api_format):
        raise ValueError(escape_text(f"{path} is a case for the front `{saved.api_format}`, not `{api_format}`."))
    return saved


def load_cases(paths: Iterable[Path], api_format: ApiFormat | None) -> dict[Path, SavedCase]:
    """Load each file in `paths`, and the case files in each directory, which may also have scenario files."""
    cases: dict[Path, SavedCase] = {}
    for path in paths:
        if not (files := sorted(path.glob(f"{FILE_PREFIX}*.json")) if path.is_dir() else [path]):
            raise ValueError(escape_text(f"The directory {path} has no file named {FILE_PREFIX}*.json."))
        cases |= {file: load_case(file, api_format) for file in files}
    return cases


def _convert_document(value: object) -> SavedCase:
    if not isinstance(value, dict) or value.get("format") != FORMAT_NAME:
        raise ValueError(f'its `format` must be "{FORMAT_NAME}"')
    if isinstance(version := value.get("version"), int) and version > FORMAT_VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer thinkcheck")
    document = convert_config(value, _CaseDocument)
    convert_config(document.request, _Request)
    if reserved_keys := document.request.keys() & {"betas", "stream", "thread"}:
        raise ValueError(f"`{min(reserved_keys)}` belongs at the top level, not in `request`")
    if document.front != "anthropic" and (document.mutation or document.behavior or document.thread):
        raise ValueError("`mutation`, `behavior` and `thread` are valid only with the front `anthropic`")
    subject: Conversation | Mutation
    subject = conversation = Conversation(betas=document.betas, **document.request)
    if document.mutation:
        subject = Mutation(conversation, document.mutation.steps, document.mutation.behavior)
    return SavedCase(document.front, ProxyCase(subject, document.stream, document.behavior, document.thread))
