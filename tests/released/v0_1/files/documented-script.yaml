format: thinkcheck-script
version: 1
replies:
  - rate: 0.1
    error: {status: 529}
  - times: always
    tokens_per_second: 50
  - when: {text: weather}
    content:
      - {type: thinking}
      - {type: tool_use, name: lookup, input: {word: rain}}
  - when: {tool: lookup}
    sequence:
      - disconnect: {inside: thinking}
      - content: [{type: thinking}, {type: text, text: Take an umbrella.}]
