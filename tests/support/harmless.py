"""Request rewrites that must pass the prefix check. Each modifies `request` in place, using `rng`."""

from itertools import groupby

from support.client import text_block
from support.generated import convert_to_blocks, copy_unshared, is_thinking, iter_indexed_blocks

WHITESPACE = ["", " ", "\n", "\t", "\r\n  "]


def iter_content_locations(request):
    """Yield `(parent, key)` for each value in `request` that is either a string or a list of blocks."""
    if "system" in request:
        yield request, "system"
    for message in request["messages"]:
        yield message, "content"
        if isinstance(message["content"], list):
            yield from ((block, "content") for block in message["content"] if block["type"] == "tool_result")


def sort_thinking_keys(request, rng):
    for _, block in iter_indexed_blocks(request):
        if is_thinking(block):
            for key in sorted(block):
                block[key] = block.pop(key)


def add_deferred_tool(request, rng):
    if tools := request.get("tools"):
        unused_tool = {"name": f"spare_{len(tools)}", "input_schema": {"type": "object"}, "defer_loading": True}
        tools.insert(rng.randint(0, len(tools)), unused_tool)


def swap_strings_and_blocks(request, rng):
    for parent, key in iter_content_locations(request):
        value = parent[key]
        if isinstance(value, str):
            convert_to_blocks(parent, key)
        elif len(value) == 1 and value[0]["type"] == "text" and "citations" not in value[0]:
            parent[key] = value[0]["text"]


def shuffle_tools(request, rng):
    rng.shuffle(request.get("tools", []))


def move_cache_markers(request, rng):
    cacheable_items = [tool for tool in request.get("tools", ()) if not tool.get("defer_loading")]
    for parent, key in iter_content_locations(request):
        if "clear_at" not in parent:
            cacheable_items += [block for block in convert_to_blocks(parent, key) if not is_thinking(block)]
    for item in cacheable_items:
        item.pop("cache_control", None)
    ttl = rng.choice([{}, {"ttl": "5m"}, {"ttl": "1h"}])
    for item in rng.sample(cacheable_items, rng.randint(0, min(4, len(cacheable_items)))):
        item["cache_control"] = {"type": "ephemeral", **ttl}


def reencode_json(request, rng):
    """Shuffle the keys of every object, and write 1 as 1.0 and the reverse."""

    def reencode_value(value):
        if isinstance(value, dict):
            return {key: reencode_value(value[key]) for key in rng.sample(list(value), len(value))}
        if isinstance(value, list):
            return [reencode_value(item) for item in value]
        if type(value) in (int, float) and abs(value) < 2**53 and value == int(value):
            return float(value) if isinstance(value, int) else int(value)
        return value

    request |= {key: reencode_value(request[key]) for key in ("system", "tools", "messages") if key in request}


def pad_text(request, rng):
    for parent, key in iter_content_locations(request):
        for block in convert_to_blocks(parent, key):
            if block["type"] == "text" and block["text"].strip():
                block["text"] = rng.choice(WHITESPACE) + block["text"].strip() + rng.choice(WHITESPACE)


def add_tool_defaults(request, rng):
    for tool in request.get("tools", ()):
        if "input_schema" in tool:
            tool.setdefault("input_examples", [])
            tool["input_schema"] = {rng.choice(["properties", "required"]): None} | tool["input_schema"]


def replace_callers(request, rng):
    callers = [None, {"type": "direct"}, {"type": "code_execution_20250825", "tool_id": "srvtoolu_1"}]
    for _, block in iter_indexed_blocks(request):
        if block["type"] in ("tool_use", "server_tool_use", "web_search_tool_result"):
            block["caller"] = rng.choice(callers)


def add_blank_text(request, rng):
    for parent, key in iter_content_locations(request):
        blocks = convert_to_blocks(parent, key)
        # Tool results must come first, and it is unknown whether the API accepts blank text within a thinking run.
        result_count = sum(block["type"] == "tool_result" for block in blocks)
        valid_indexes = [
            index for index in range(result_count, len(blocks) + 1) if not (index and is_thinking(blocks[index - 1]))
        ]
        blocks.insert(rng.choice(valid_indexes), text_block(rng.choice(WHITESPACE[1:])))


def change_options(request, rng):
    options = {
        "max_tokens": rng.randint(2000, 9000),
        "tool_choice": {"type": rng.choice(["auto", "none"])},
        "output_config": {"effort": rng.choice(["low", "medium", "high", "max"])},
        "temperature": 1,
        "metadata": {"user_id": f"user{rng.randint(0, 9)}"},
        "thinking": request["thinking"] | {"display": rng.choice(["omitted", "summarized"])},
    }
    request |= rng.sample(list(options.items()), rng.randint(1, len(options)))


def switch_model(request, rng):
    """Select another model that checks prefixes and reads the blocks of Opus 5.5."""
    request["model"] = "claude-" + rng.choice(["opus-5-6", "sonnet-5-6", "fable-5-1", "fable-5-2", "mythos-5-2"])


def remove_all_thinking(request, rng):
    _keep_runs(request, lambda runs: [])


def remove_oldest_thinking(request, rng):
    _keep_runs(request, lambda runs: runs[rng.randint(1, max(1, len(runs))) :])


def remove_newest_thinking(request, rng):
    _keep_runs(request, lambda runs: runs[: -rng.randint(1, max(1, len(runs)))])


def _keep_runs(request, select_runs):
    """Remove all thinking from `request` except the runs of adjacent blocks that `select_runs` returns."""
    blocks = (block for _, block in iter_indexed_blocks(request))
    runs = [list(run) for is_thinking_run, run in groupby(blocks, is_thinking) if is_thinking_run]
    kept_blocks = [block for run in select_runs(runs) for block in run]
    for message in request["messages"]:
        message["content"] = [block for block in message["content"] if block in kept_blocks or not is_thinking(block)]


# These may differ between the requests of a conversation without causing a finding or a note.
COSMETIC = [
    sort_thinking_keys,
    add_deferred_tool,
    add_tool_defaults,
    replace_callers,
    swap_strings_and_blocks,
    shuffle_tools,
    move_cache_markers,
    reencode_json,
    pad_text,
    add_blank_text,
    change_options,
]
# The API accepts these, but they remove thinking.
LOSSY = [remove_all_thinking, remove_oldest_thinking, remove_newest_thinking]


def apply_rewrites(request, rewrites, rng):
    """Return a copy of `request` with `rewrites` applied in order."""
    request = copy_unshared(request)
    for rewrite in rewrites:
        rewrite(request, rng)
    return request
