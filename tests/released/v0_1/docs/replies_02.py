from agent import Agent
from thinkcheck.mockserver import MockServer


def repeat_the_result(prompt):
    for tool, result in prompt.tool_results:
        return {"content": [{"type": "thinking"}, {"type": "text", "text": f"{tool} says: {result}"}]}


look_up = [{"type": "thinking"}, {"type": "tool_use", "name": "lookup", "input": {"word": "seal"}}]

with MockServer() as mock:
    mock.script({"when": {"text": "seal"}, "content": look_up}, repeat_the_result)
    assert Agent(base_url=mock.url).run("What is a seal?") == "lookup says: No entry for seal."
