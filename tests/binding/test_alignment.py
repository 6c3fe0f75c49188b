"""Aligning only the changed range of two histories gives the result of aligning all their blocks."""

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from support.client import text_block
from thinkcheck.binding.diff import align_blocks, align_content
from thinkcheck.binding.digests import DIGEST_SIZE
from thinkcheck.binding.history import build_snapshot
from thinkcheck.binding.prefix import IndexedBlock
from thinkcheck.wire.message import Message
from thinkcheck.wire.system_and_tools import System, Tools

THINKING = {"type": "thinking", "thinking": "", "signature": "x"}
BLOCKS = [*map(text_block, "aaab "), THINKING, {"type": "compaction", "content": "Summary"}]
contents = st.lists(st.lists(st.sampled_from(BLOCKS), max_size=3), max_size=5)


def build_history(contents):
    messages = [Message({"role": "assistant", "content": content}, 0) for content in contents]
    snapshot = build_snapshot(System([]), Tools([]), messages)
    return snapshot, [indexed for indexed in snapshot.iter_blocks() if not indexed.block.is_thinking]


@seed(0)
@settings(max_examples=200)
@given(contents, contents, st.lists(st.sampled_from("ab").map(text_block), max_size=2), st.integers(0, 15))
def test_range_alignment_equals_full_alignment(old_contents, new_contents, appended_content, count):
    (old, old_blocks), (new, new_blocks) = build_history(old_contents), build_history(new_contents)
    appended = [IndexedBlock(len(old_contents), block) for _, block in build_history([appended_content])[1]]
    end, new_blocks = build_history([[text_block("End")]])[1][0], new_blocks[:count]
    changes = align_content(old, appended, new, len(new_blocks) * DIGEST_SIZE, end)
    assert changes == align_blocks(old_blocks + appended, new_blocks, end)
