import assert from "node:assert/strict";
import { Agent } from "./agent.js";
import { testWithMock } from "./thinkcheck.js";

testWithMock("keeps thinking between prompts", async (mock) => {
  const agent = new Agent(mock);
  for (const prompt of ["One", "Two", "Three"]) await agent.run(prompt);
});

testWithMock("keeps thinking through a tool call", async (mock) => {
  await mock.script(
    { content: [{ type: "thinking" }, { type: "tool_use", name: "lookup", input: { word: "prefix" } }] },
    { content: [{ type: "thinking" }, { type: "text", text: "It has no entry." }] },
  );
  assert.equal(await new Agent(mock).run("What is a prefix?"), "It has no entry.");
});
