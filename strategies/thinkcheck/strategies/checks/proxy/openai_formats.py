"""OpenAI's chat completions and Responses formats, as a client writes requests and reads replies."""

from abc import ABC, abstractmethod
from typing import Any

from thinkcheck.common.text import format_value
from thinkcheck.strategies.checks.proxy.upstream import parse_json_object
from thinkcheck.wire import sse
from thinkcheck.wire.codec import JSON


class InvalidReplyError(ValueError):
    """A client cannot read the response. The message is a clause that says why."""


class OpenAIFormat(ABC):
    """An item is a chat message, or an input or output item of the Responses API."""

    path: str

    @abstractmethod
    def build_body(self, request: JSON, items: list[JSON]) -> JSON:
        """Return a body with the history `items`, and the other fields of the Messages request `request`."""

    @abstractmethod
    def build_message(self, role: str, text: str) -> JSON: ...

    @abstractmethod
    def build_tool_result(self, call_id: str, text: str) -> JSON: ...

    @abstractmethod
    def list_call_ids(self, items: list[JSON]) -> list[str]: ...

    @abstractmethod
    def _get_items(self, response: JSON) -> list[JSON]: ...

    @abstractmethod
    def _accumulate_items(self, events: list[JSON]) -> list[JSON]: ...

    def parse_reply(self, data: bytes, is_streamed: bool) -> list[JSON]:
        """Return the items of the response body `data` that a client resends, or raise `InvalidReplyError`."""
        if not is_streamed:
            return self._get_items(parse_json_object(data))
        try:
            events = sse.decode_events(data)
        except ValueError:
            raise InvalidReplyError("an event of the stream is not a JSON object") from None
        for event in events:
            if event.get("error") or event.get("type") in ("error", "response.failed"):
                raise InvalidReplyError(f"the stream has an error: {format_value(event, 200)}")
        return self._accumulate_items(events)


class ChatFormat(OpenAIFormat):
    path = "/v1/chat/completions"

    def build_body(self, request: JSON, items: list[JSON]) -> JSON:
        system = [self.build_message("system", request["system"])] if "system" in request else []
        body = {"model": request["model"], "max_tokens": request["max_tokens"], "messages": system + items}
        tools = [{"type": "function", "function": _convert_tool(tool)} for tool in request.get("tools", ())]
        return body | {"tools": tools} if tools else body

    def build_message(self, role: str, text: str) -> JSON:
        return {"role": role, "content": text}

    def build_tool_result(self, call_id: str, text: str) -> JSON:
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    def list_call_ids(self, items: list[JSON]) -> list[str]:
        return [str(call.get("id")) for call in _list_objects(items[0].get("tool_calls"))]

    def _get_items(self, response: JSON) -> list[JSON]:
        match response:
            case {"choices": [{"message": dict(message)}, *_]} if message:
                return [message]
        raise InvalidReplyError("the response has no `choices.0.message`")

    def _accumulate_items(self, events: list[JSON]) -> list[JSON]:
        choices = [choice for event in events for choice in _list_objects(event.get("choices"))]
        deltas = [choice["delta"] for choice in choices if isinstance(choice.get("delta"), dict)]
        if not deltas:
            raise InvalidReplyError("the stream has no `choices.0.delta`")
        message: JSON = {}
        for delta in deltas:
            merge_delta(message, delta)
        if any(call.get("index") != index for index, call in enumerate(_list_objects(message.get("tool_calls")))):
            raise InvalidReplyError("OpenAI's SDK requires each entry of `tool_calls` to have an `index`, from 0")
        # The Python SDK would concatenate a repeated role. The TypeScript SDK does not.
        return [message | {"role": "assistant"}]


class ResponsesFormat(OpenAIFormat):
    path = "/v1/responses"

    def build_body(self, request: JSON, items: list[JSON]) -> JSON:
        body = {"model": request["model"], "max_output_tokens": request["max_tokens"], "input": items}
        # A stateless client asks for the reasoning that it must resend.
        body |= {"store": False, "include": ["reasoning.encrypted_content"]}
        body |= {"instructions": request["system"]} if "system" in request else {}
        tools = [{"type": "function", **_convert_tool(tool), "strict": False} for tool in request.get("tools", ())]
        return body | {"tools": tools} if tools else body

    def build_message(self, role: str, text: str) -> JSON:
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    def build_tool_result(self, call_id: str, text: str) -> JSON:
        return {"type": "function_call_output", "call_id": call_id, "output": text}

    def list_call_ids(self, items: list[JSON]) -> list[str]:
        return [str(item.get("call_id")) for item in items if item.get("type") == "function_call"]

    def _get_items(self, response: JSON) -> list[JSON]:
        if not (items := _list_objects(response.get("output"))):
            raise InvalidReplyError("the response has no `output` items")
        return items

    def _accumulate_items(self, events: list[JSON]) -> list[JSON]:
        """Return the output of the final event or, as OpenAI's SDK does if it has none, the finished items."""
        finished_items: dict[int, JSON] = {}
        for event in events:
            match event:
                case {"type": "response.output_item.done", "item": dict(item)}:
                    index = event.get("output_index")
                    finished_items[index if isinstance(index, int) else len(finished_items)] = item
                case {"type": "response.completed", "response": dict(response)}:
                    if response.get("output") is None:
                        response["output"] = [finished_items[index] for index in sorted(finished_items)]
                    return self._get_items(response)
        raise InvalidReplyError("the stream has no `response.completed` event")


def merge_delta(target: JSON, delta: JSON) -> None:
    """Merge `delta` into `target` by the rules of `accumulate_delta` in OpenAI's Python SDK.

    Strings and numbers are added, objects are merged, `index` and `type` are replaced, and any other value is kept.
    """
    for key, value in delta.items():
        current = target.get(key)
        if current is None and _has_indexed_entry(value):
            current = target[key] = []
        match current, value:
            case None, _:
                target[key] = value
            case _ if key in ("index", "type"):
                target[key] = current if value is None else value
            case (str(), str()) | (int() | float(), int() | float()):
                target[key] += value
            case dict(), dict():
                merge_delta(current, value)
            case list(), list():
                _merge_list(key, current, value)


def _merge_list(key: str, target: list[Any], entries: list[Any]) -> None:
    has_only_scalars = all(isinstance(entry, str | int | float) for entry in target)
    if has_only_scalars and (target or not _has_indexed_entry(entries)):
        target += entries
        return
    for entry in entries:
        match entry:
            case {"index": int(index)} if index >= len(target):
                target.append(entry)
            case {"index": int(index)} if index >= 0 and isinstance(target[index], dict):
                merge_delta(target[index], entry)
            case _:
                problem = f"an entry of {format_value(key)} has no valid `index`"
                raise InvalidReplyError(f"OpenAI's Python SDK cannot merge the deltas, because {problem}")


def _has_indexed_entry(value: object) -> bool:
    return any("index" in entry for entry in _list_objects(value))


def _list_objects(value: object) -> list[JSON]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def _convert_tool(tool: JSON) -> JSON:
    return {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool["input_schema"]}
