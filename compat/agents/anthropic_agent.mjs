// The official TypeScript SDK: its tool runner, on a thread.
import Anthropic from "@anthropic-ai/sdk";
import { betaZodTool } from "@anthropic-ai/sdk/helpers/beta/zod";
import { z } from "zod";

const stream = process.argv.includes("--stream");
const questions = Array.from({ length: process.env.THINKCHECK_PROMPT_COUNT ?? 2 }, (_, index) => `What is term ${index}?`);
const thinking = { type: "adaptive", display: process.argv.includes("--summarized") ? "summarized" : "omitted" };

const lookup = betaZodTool({
  name: "lookup",
  description: "Look a word up in the glossary.",
  inputSchema: z.object({ word: z.string(), limit: z.number().int().optional() }),
  run: ({ word }) => `No entry for ${word}.`,
});

const thread = new Anthropic().beta.messages.thread({
  model: "claude-opus-5-5",
  max_tokens: 4096,
  system: "You explain words.",
  thinking,
  tools: [lookup, { type: "web_search_20250305", name: "web_search" }],
});
for (const question of questions) {
  thread.append({ role: "user", content: question });
  const reply = await thread.toolRunner({ stream }).runUntilDone();
  console.log(reply.content.at(-1));
}
