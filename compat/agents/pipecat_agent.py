"""Pipecat, as a text-only pipeline. It always streams."""

import asyncio
import os

from pipecat.frames.frames import EndFrame, LLMMessagesAppendFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.anthropic.llm import AnthropicLLMService
from pipecat.workers.runner import WorkerRunner


async def run_agent():
    settings = AnthropicLLMService.Settings(model="claude-opus-5-5", system_instruction="You explain words.")
    llm = AnthropicLLMService(api_key=os.environ["ANTHROPIC_API_KEY"], settings=settings)
    user, assistant = LLMContextAggregatorPair(LLMContext())
    worker = PipelineWorker(Pipeline([user, llm, assistant]), enable_rtvi=False)
    questions = [f"What is term {index}?" for index in range(int(os.environ.get("THINKCHECK_PROMPT_COUNT", 2)))]
    errors = []

    @assistant.event_handler("on_assistant_turn_stopped")
    async def send_next_question(*_):
        if questions:
            message = {"role": "user", "content": questions.pop(0)}
            await worker.queue_frame(LLMMessagesAppendFrame([message], run_llm=True))
        else:
            await worker.queue_frame(EndFrame())

    @worker.event_handler("on_pipeline_error")
    async def record_error(_, frame):
        errors.append(frame.error)

    await send_next_question()
    runner = WorkerRunner()
    await runner.add_workers(worker)
    await runner.run()
    if errors:
        raise RuntimeError(errors[0])


asyncio.run(run_agent())
