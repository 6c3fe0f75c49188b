"""Agents on the official SDK that a user can stop, steer and resume: correct ones, and subclasses with one defect."""

import asyncio
import json
from functools import cache

import anthropic
import httpx2

from support.client import LOOKUP, MODEL, assistant_message, text_block, user_message
from support.sdk import get_shared_client


class Session:
    """Keeps its history in memory, and a copy in `rows` from which it resumes."""

    def __init__(self, url, rows=()):
        self.url, self.rows = url, list(rows)
        self.messages = [json.loads(row) for row in rows]
        self.is_stopped = self.is_cancelled = False
        self.steering_texts = []
        self.client = self.create_client()

    def create_client(self):
        return get_shared_client().with_options(base_url=self.url, max_retries=2)

    def resume(self):
        return type(self)(self.url, self.rows)

    def stop(self):
        self.is_stopped = True

    def cancel_tools(self):
        self.is_cancelled = True

    def steer(self):
        self.steering_texts.append("Use short sentences.")

    def append_message(self, message):
        self.messages.append(message)
        self.rows.append(json.dumps(message))

    def build_request(self):
        return {"model": MODEL, "max_tokens": 4096, "system": "Be brief.", "tools": [LOOKUP], "messages": self.messages}

    def start_turn(self, text):
        self.is_stopped = self.is_cancelled = False
        self.append_message(user_message(text))

    def send(self, text):
        self.start_turn(text)
        while True:
            with self.client.messages.stream(**self.build_request()) as stream:
                for _ in stream:
                    if self.is_stopped:
                        return self.save_partial_reply(stream.current_message_snapshot)
                reply = stream.get_final_message()
            if not self.handle_reply(reply):
                return None

    def save_partial_reply(self, snapshot):
        """Keep the reply up to its first call or unsigned block, if that part ends in a text."""
        content = []
        for block in snapshot.content:
            if block.type == "tool_use" or (block.type == "thinking" and not block.signature):
                break
            content.append(block.to_dict())
        while content and not content[-1].get("text", "").strip():
            content.pop()
        if content:
            self.append_message(assistant_message(content))

    def handle_reply(self, reply):
        """Store `reply`, run its calls, and return True if the turn continues."""
        if reply.stop_reason == "max_tokens":
            return False
        content = [block.to_dict() for block in reply.content]
        self.append_message(assistant_message(content))
        calls = [block for block in content if block["type"] == "tool_use"]
        if not calls:
            return False
        results = [{"type": "tool_result", "tool_use_id": call["id"], "content": "An entry."} for call in calls]
        if self.is_cancelled or self.is_stopped:
            self.save_cancelled_results(results)
            return False
        self.append_message(user_message(results))
        while self.steering_texts:
            self.add_steering(self.steering_texts.pop())
        return True

    def save_cancelled_results(self, results):
        """The first call has finished, and the others have not."""
        errors = [result | {"content": "Cancelled.", "is_error": True} for result in results[1:]]
        self.append_message(user_message(results[:1] + errors))

    def add_steering(self, text):
        self.append_message(user_message([text_block(text)]))


class RemovesCancelledCalls(Session):
    def save_cancelled_results(self, results):
        cancelled_ids = [result["tool_use_id"] for result in results[1:]]
        content = [block for block in self.messages.pop()["content"] if block.get("id") not in cancelled_ids]
        self.rows.pop()
        self.append_message(assistant_message(content))
        self.append_message(user_message(results[:1]))


class SteersInMemory(Session):
    def add_steering(self, text):
        self.messages[-1]["content"][-1]["content"] += f"\n[user: {text}]"


class SavesUnsignedThinking(Session):
    def save_partial_reply(self, snapshot):
        if snapshot.content and snapshot.content[-1].type == "thinking":
            self.append_message(assistant_message([*(block.to_dict() for block in snapshot.content), text_block("…")]))
        else:
            super().save_partial_reply(snapshot)


@cache
def get_ssl_context():
    return httpx2.create_ssl_context()


class AsyncSession(Session):
    """Its Stop cancels the task of the turn."""

    def create_client(self):
        http_client = anthropic.DefaultAsyncHttpxClient(verify=get_ssl_context())
        return anthropic.AsyncAnthropic(base_url=self.url, http_client=http_client)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        await self.client.close()

    def stop(self):
        self.task.cancel()

    async def send(self, text):
        self.start_turn(text)
        self.task = asyncio.current_task()
        while True:
            async with self.client.messages.stream(**self.build_request()) as stream:
                has_started = False
                try:
                    async for _ in stream:
                        has_started = True
                except asyncio.CancelledError:
                    if has_started:
                        self.save_partial_reply(stream.current_message_snapshot)
                    raise
                reply = await stream.get_final_message()
            if not self.handle_reply(reply):
                return


class AsyncSteersInMemory(SteersInMemory, AsyncSession):
    pass


class AsyncSavesUnsignedThinking(SavesUnsignedThinking, AsyncSession):
    pass


def get_lifecycle_options(session_class):
    return {
        "send_prompt": session_class.send,
        "actions": {"resume": session_class.resume},
        "interrupts": {"stop": session_class.stop, "cancel": session_class.cancel_tools, "steer": session_class.steer},
        "tools": ["lookup"],
    }
