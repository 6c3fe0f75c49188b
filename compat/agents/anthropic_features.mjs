// The official TypeScript SDK: a manual tool loop, with tool search, code execution, compaction and fallbacks.
import Anthropic from "@anthropic-ai/sdk";

const stream = process.argv.includes("--stream");
const questions = Array.from({ length: process.env.THINKCHECK_PROMPT_COUNT ?? 2 }, (_, index) => `What is term ${index}?`);
const thinking = { type: "adaptive", display: process.argv.includes("--summarized") ? "summarized" : "omitted" };
const input_schema = { type: "object", properties: { word: { type: "string" } }, required: ["word"] };
const messages = [];
const params = {
  model: "claude-opus-5-5",
  max_tokens: 4096,
  thinking,
  tools: [
    { name: "lookup", input_schema, allowed_callers: ["direct", "code_execution_20260120"] },
    { name: "translate", input_schema, defer_loading: true },
    { type: "code_execution_20260120", name: "code_execution" },
    { type: "tool_search_tool_regex_20251119", name: "tool_search_tool_regex" },
  ],
  context_management: { edits: [{ type: "compact_20260112" }] },
  fallbacks: "default",
  betas: ["compact-2026-01-12", "server-side-fallback-2026-07-01"],
  messages,
};

const api = new Anthropic().beta.messages;
for (const question of questions) {
  messages.push({ role: "user", content: question });
  let reply;
  do {
    reply = await (stream ? api.stream(params).finalMessage() : api.create(params));
    messages.push({ role: "assistant", content: reply.content });
    if (reply.container) params.container = reply.container.id;
    if (reply.stop_reason === "tool_use") {
      const calls = reply.content.filter((block) => block.type === "tool_use");
      const content = calls.map(({ id }) => ({ type: "tool_result", tool_use_id: id, content: "No entry." }));
      messages.push({ role: "user", content });
    }
  } while (["tool_use", "pause_turn"].includes(reply.stop_reason));
  console.log(reply.content.at(-1));
}
