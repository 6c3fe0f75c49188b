"""`ProxyCase`, its strategy and its explicit examples."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, get_args

from hypothesis import strategies as st
from msgspec import Struct

from thinkcheck.strategies.conversation import Conversation
from thinkcheck.strategies.mutation.strategy import Mutation, mutations
from thinkcheck.strategies.optional_features import find_optional_features, remove_features
from thinkcheck.wire import betas
from thinkcheck.wire.codec import encode_json
from thinkcheck.wire.schema import Behavior

ApiFormat = Literal["anthropic", "openai", "responses"]

# The proxy's model name is fixed, and a proxy may add a missing beta.
_EXCLUDED_MUTATIONS = ("model-switched", "thinking-stripped-on-model-switch", "beta-header-stripped")
_NON_THREAD_BETAS = {betas.COMPACT_ON_DEMAND, betas.FALLBACK}
_BEHAVIORS = (None, *get_args(Behavior))


class ProxyCase(Struct, frozen=True):
    #: Sent turn by turn. For a mutation, the mutated request follows the turns of its conversation.
    subject: Conversation | Mutation
    stream: bool = False
    #: The `prefix_mismatch_behavior` of the turns.
    behavior: Behavior | None = None
    #: Send the turns in a thread, and then the complete history without one.
    thread: bool = False

    @property
    def conversation(self) -> Conversation:
        return self.subject.conversation if isinstance(self.subject, Mutation) else self.subject

    def get_optional_features(self) -> list[str]:
        return find_optional_features(self.conversation) + (["threads"] if self.thread else [])

    def remove_features(self, names: Collection[str]) -> ProxyCase:
        """Return this case without the optional features `names`. Raise `ValueError` if that is invalid."""
        conversation = remove_features(self.conversation, names)
        mutation = self.subject if isinstance(self.subject, Mutation) else None
        subject = Mutation(conversation, mutation.steps, mutation.behavior) if mutation else conversation
        return ProxyCase(subject, self.stream, self.behavior, self.thread and "threads" not in names)

    def encode_key(self) -> bytes:
        """Return bytes that are equal for equal cases."""
        conversation, subject = self.conversation, self.subject
        mutation = (subject.steps, subject.behavior) if isinstance(subject, Mutation) else None
        return encode_json(
            [conversation.request, conversation.betas, mutation, self.stream, self.behavior, self.thread]
        )


@st.composite
def proxy_cases(
    draw: st.DrawFn,
    conversations: st.SearchStrategy[Conversation],
    api_format: ApiFormat,
    stream_modes: Sequence[bool],
    has_threads: bool,
) -> ProxyCase:
    conversation, stream = draw(conversations), draw(st.sampled_from(stream_modes))
    if api_format != "anthropic":
        return ProxyCase(conversation, stream)
    behavior = draw(st.sampled_from(_BEHAVIORS))
    fits_thread = _NON_THREAD_BETAS.isdisjoint(conversation.betas) and "context_management" not in conversation.fields
    thread = has_threads and draw(st.integers(0, 3)) == 3 and fits_thread
    subject = draw(mutations(conversation, without=_EXCLUDED_MUTATIONS)) if draw(st.integers(0, 3)) else conversation
    return ProxyCase(subject, stream, behavior, thread)


def get_explicit_cases(
    conversations: Iterable[Conversation], api_format: ApiFormat, stream_modes: Sequence[bool], has_threads: bool
) -> Iterator[ProxyCase]:
    simplest, *others = conversations
    for stream in stream_modes:
        if api_format == "anthropic":
            for behavior in _BEHAVIORS:
                yield ProxyCase(Mutation(simplest, [("system-prompt-rerendered", 0)], behavior), stream, behavior)
        else:
            yield ProxyCase(simplest, stream)
        if has_threads:
            yield ProxyCase(simplest, stream, thread=True)
        yield from (ProxyCase(conversation, stream) for conversation in others)
