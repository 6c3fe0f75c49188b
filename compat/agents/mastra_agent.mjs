// Mastra's agent, with its default memory: a window of the last messages. `--working-memory` adds working memory.
import { anthropic } from "@ai-sdk/anthropic";
import { Agent } from "@mastra/core/agent";
import { createTool } from "@mastra/core/tools";
import { LibSQLStore } from "@mastra/libsql";
import { Memory } from "@mastra/memory";
import { z } from "zod";

const stream = process.argv.includes("--stream");
const questions = Array.from({ length: process.env.THINKCHECK_PROMPT_COUNT ?? 2 }, (_, index) => `What is term ${index}?`);
const thinking = { type: "adaptive", display: process.argv.includes("--summarized") ? "summarized" : "omitted" };

const agent = new Agent({
  id: "glossary",
  name: "Glossary",
  model: anthropic("claude-opus-5-5"),
  instructions: "You explain words.",
  memory: new Memory({
    storage: new LibSQLStore({ id: "memory", url: ":memory:" }),
    options: { workingMemory: { enabled: process.argv.includes("--working-memory") } },
  }),
  tools: {
    lookup: createTool({
      id: "lookup",
      description: "Look a word up in the glossary.",
      inputSchema: z.object({ word: z.string(), limit: z.number().int().optional() }),
      execute: async ({ word }) => `No entry for ${word}.`,
    }),
    web_search: anthropic.tools.webSearch_20250305(),
  },
});

const options = { memory: { thread: "1", resource: "1" }, providerOptions: { anthropic: { thinking } } };
for (const question of questions) {
  const result = await (stream ? (await agent.stream(question, options)).getFullOutput() : agent.generate(question, options));
  if (result.error) throw result.error;
  console.log(result.text);
}
