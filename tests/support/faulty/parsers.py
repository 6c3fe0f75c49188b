"""Stream parsers. Each takes chunks of bytes, and returns a content list."""

import contextlib
import json


def decode_events(text):
    for line in text.replace("\r\n", "\n").split("\n"):
        if line.startswith("data: "):
            yield json.loads(line.removeprefix("data: "))


def read_events(chunks):
    return decode_events(b"".join(chunks).decode())


class Parser:
    def __init__(self):
        self.blocks = {}
        self.inputs = {}

    def parse_events(self, events):
        for event in events:
            match event["type"]:
                case "content_block_start":
                    self.start_block(event["index"], event["content_block"])
                case "content_block_delta" if event["index"] in self.blocks:
                    self.apply_delta(event["index"], event["delta"])
                case "content_block_stop" if self.inputs.get(event["index"]):
                    self.blocks[event["index"]]["input"] = json.loads(self.inputs[event["index"]])
                case "error":
                    raise ConnectionError(event["error"]["message"])
        return list(self.blocks.values())

    def start_block(self, index, block):
        self.blocks[index] = block

    def apply_delta(self, index, delta):
        block = self.blocks[index]
        match delta["type"]:
            case "thinking_delta":
                self.append_thinking(index, delta["thinking"])
            case "signature_delta":
                self.set_signature(index, delta["signature"])
            case "text_delta":
                block["text"] += delta["text"]
            case "citations_delta":
                block.setdefault("citations", []).append(delta["citation"])
            case "input_json_delta":
                self.inputs[index] = self.inputs.get(index, "") + delta["partial_json"]
            case "compaction_delta":
                block |= {key: value for key, value in delta.items() if key != "type"}

    def append_thinking(self, index, text):
        self.blocks[index]["thinking"] += text

    def set_signature(self, index, signature):
        self.blocks[index]["signature"] = signature


def correct(chunks):
    return Parser().parse_events(read_events(chunks))


def ignore_signature_delta(chunks):
    class FaultyParser(Parser):
        def set_signature(self, index, signature):
            pass

    return FaultyParser().parse_events(read_events(chunks))


def create_thinking_key_lazily(chunks):
    class FaultyParser(Parser):
        def start_block(self, index, block):
            self.blocks[index] = {"type": "thinking"} if block["type"] == "thinking" else block

        def append_thinking(self, index, text):
            self.blocks[index]["thinking"] = self.blocks[index].get("thinking", "") + text

    return FaultyParser().parse_events(read_events(chunks))


def share_thinking_accumulator(chunks):
    class FaultyParser(Parser):
        accumulated_text = ""

        def append_thinking(self, index, text):
            self.accumulated_text = self.blocks[index]["thinking"] = self.accumulated_text + text

    return FaultyParser().parse_events(read_events(chunks))


def store_deltas_as_blocks(chunks):
    class FaultyParser(Parser):
        def append_thinking(self, index, text):
            if self.blocks[index]["thinking"]:
                self.blocks[index, len(self.blocks)] = self.blocks[index]
            self.blocks[index] = {"type": "thinking", "thinking": text, "signature": ""}

    return FaultyParser().parse_events(read_events(chunks))


def double_thinking_text(chunks):
    class FaultyParser(Parser):
        def set_signature(self, index, signature):
            self.append_thinking(index, self.blocks[index]["thinking"])
            super().set_signature(index, signature)

    return FaultyParser().parse_events(read_events(chunks))


def keep_incomplete_blocks(chunks):
    parser, data = Parser(), b""
    with contextlib.suppress(ConnectionError):
        for chunk in chunks:
            data += chunk
    with contextlib.suppress(ConnectionError):
        parser.parse_events(decode_events(data.decode()))
    return list(parser.blocks.values())


def decode_chunks_separately(chunks):
    return Parser().parse_events(decode_events("".join(chunk.decode(errors="replace") for chunk in chunks)))


def parse_chunks_separately(chunks):
    def generate_events():
        for chunk in list(chunks):
            with contextlib.suppress(ValueError):
                yield from decode_events(chunk.decode(errors="ignore"))

    return Parser().parse_events(generate_events())
