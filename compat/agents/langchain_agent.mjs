// LangChain.js's agent, with a checkpointer for its memory.
import { ChatAnthropic } from "@langchain/anthropic";
import { MemorySaver } from "@langchain/langgraph";
import { createAgent, tool } from "langchain";
import { z } from "zod";

const stream = process.argv.includes("--stream");
const questions = Array.from({ length: process.env.THINKCHECK_PROMPT_COUNT ?? 2 }, (_, index) => `What is term ${index}?`);
const thinking = { type: "adaptive", display: process.argv.includes("--summarized") ? "summarized" : "omitted" };

const lookup = tool(({ word }) => `No entry for ${word}.`, {
  name: "lookup",
  description: "Look a word up in the glossary.",
  schema: z.object({ word: z.string(), limit: z.number().int().optional() }),
});

const agent = createAgent({
  model: new ChatAnthropic({ model: "claude-opus-5-5", maxTokens: 4096, thinking }),
  tools: [lookup, { type: "web_search_20250305", name: "web_search" }],
  systemPrompt: "You explain words.",
  checkpointer: new MemorySaver(),
});

const config = { configurable: { thread_id: "1" } };
for (const question of questions) {
  const turn = { messages: [{ role: "user", content: question }] };
  if (stream) {
    for await (const [token] of await agent.stream(turn, { ...config, streamMode: "messages" })) {
      process.stdout.write(token.text);
    }
  } else {
    console.log((await agent.invoke(turn, config)).messages.at(-1).text);
  }
}
