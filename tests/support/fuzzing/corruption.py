"""Corrupt JSON values and bytes as directed by a fuzzer's input, so that most results still parse."""

import json

EDGE_CASE_VALUES = [
    *(None, True, False, 0, -1, 1.5, 2**64, 10**30),
    *("", " ", "{x}", "\0", "\x1b[2J", "\ud800", "=1[0:1]", "text", "user", "assistant", "system", "base64"),
    *([], [None], [{}], [[]], {}, {"type": "text"}, {"type": []}, {"": {}}),
]


class FuzzInput:
    """Draws values from a fuzzer's bytes. After the last byte, every draw returns the first option."""

    def __init__(self, data):
        self._data = iter(data)

    def draw_integer(self, limit):
        """Return an integer in `range(limit)`."""
        number = 0
        for _ in range((max(limit - 1, 0).bit_length() + 7) // 8):
            number = number << 8 | next(self._data, 0)
        return number % max(limit, 1)

    def draw_element(self, options):
        return options[self.draw_integer(len(options))]

    def draw_bytes(self):
        return bytes(self.draw_integer(256) for _ in range(self.draw_integer(8)))


def iter_locations(value):
    """Yield `(container, key)` for each nested value in the JSON `value`."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from iter_locations(value[key])


def corrupt_json(value, fuzz_input, donor_locations=()):
    """Return a copy of `value` with one to three edits, which may copy keys and values from `donor_locations`."""
    root = [json.loads(json.dumps(value))]
    for _ in range(1 + fuzz_input.draw_integer(3)):
        locations = list(iter_locations(root))
        parent, key = fuzz_input.draw_element(locations[1:] or locations)
        source, source_key = fuzz_input.draw_element(
            donor_locations if donor_locations and fuzz_input.draw_integer(2) else locations
        )
        donor_value = json.loads(json.dumps(source[source_key]))
        match fuzz_input.draw_integer(6):
            case 0 if parent is not root:
                del parent[key]
            case 1:
                parent[key] = donor_value
            case 2 if isinstance(parent, dict):
                parent[str(source_key)] = donor_value
            case 2 if parent is not root:
                parent.insert(key, donor_value)
            case 3 if isinstance(parent[key], str):
                parent[key] = corrupt_bytes(parent[key].encode(errors="replace"), fuzz_input).decode(errors="replace")
            case 4:
                # Another value of the same key is likely to be valid.
                same_key_values = [container[name] for container, name in (*locations, *donor_locations) if name == key]
                parent[key] = json.loads(json.dumps(fuzz_input.draw_element(same_key_values)))
            case _:
                parent[key] = json.loads(json.dumps(fuzz_input.draw_element(EDGE_CASE_VALUES)))
    return root[0]


def corrupt_bytes(data, fuzz_input):
    """Return `data` with one range, or its tail, replaced by up to seven arbitrary bytes."""
    start = fuzz_input.draw_integer(len(data) + 1)
    suffix = data[start + fuzz_input.draw_integer(16) :] if fuzz_input.draw_integer(4) else b""
    return data[:start] + fuzz_input.draw_bytes() + suffix
