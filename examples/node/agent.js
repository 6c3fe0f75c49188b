// A small agent on the official SDK.
import Anthropic from "@anthropic-ai/sdk";

const LOOKUP = {
  name: "lookup",
  description: "Look a word up in the glossary.",
  input_schema: { type: "object", properties: { word: { type: "string" } }, required: ["word"] },
};

export class Agent {
  messages = [];

  constructor({ baseURL, apiKey }) {
    this.client = new Anthropic({ baseURL, apiKey, authToken: null });
  }

  async run(prompt) {
    this.messages.push({ role: "user", content: prompt });
    while (true) {
      const request = { model: "claude-opus-5-5", max_tokens: 4096, tools: [LOOKUP], messages: this.messages };
      const { content } = await this.client.messages.stream(request).finalMessage();
      this.messages.push({ role: "assistant", content });
      const calls = content.filter((block) => block.type === "tool_use");
      if (calls.length === 0) return content.at(-1).text;
      const results = calls.map(({ id }) => ({ type: "tool_result", tool_use_id: id, content: "No entry." }));
      this.messages.push({ role: "user", content: results });
    }
  }
}
