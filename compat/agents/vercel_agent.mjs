// Vercel's AI SDK. Its base URL usually ends in /v1; the mock serves it either way.
import { anthropic } from "@ai-sdk/anthropic";
import { isStepCount, tool, ToolLoopAgent } from "ai";
import { z } from "zod";

const stream = process.argv.includes("--stream");
const questions = Array.from({ length: process.env.THINKCHECK_PROMPT_COUNT ?? 2 }, (_, index) => `What is term ${index}?`);
const thinking = { type: "adaptive", display: process.argv.includes("--summarized") ? "summarized" : "omitted" };

const agent = new ToolLoopAgent({
  model: anthropic("claude-opus-5-5"),
  instructions: "You explain words.",
  providerOptions: { anthropic: { thinking } },
  stopWhen: isStepCount(10),
  tools: {
    lookup: tool({
      description: "Look a word up in the glossary.",
      inputSchema: z.object({ word: z.string(), limit: z.number().int().optional() }),
      execute: async ({ word }) => `No entry for ${word}.`,
    }),
    web_search: anthropic.tools.webSearch_20250305(),
  },
});

const messages = [];
for (const question of questions) {
  messages.push({ role: "user", content: question });
  const result = await (stream ? agent.stream({ messages }) : agent.generate({ messages }));
  console.log(await result.text);
  messages.push(...(await result.responseMessages));
}
