// Asks the server for an exchange's answer, and fills it in as it comes.

import { streamChat } from "./api.js";

function addDelta(answer, delta) {
  answer.content += delta.content ?? "";
  answer.reasoning_content += delta.reasoning_content ?? "";
  for (const { index, id, function: part } of delta.tool_calls ?? []) {
    answer.tool_calls[index] ??= { id, type: "function", function: { name: part.name, arguments: "" } };
    answer.tool_calls[index].function.arguments += part.arguments ?? "";
  }
}

function figures({ sentAt, firstAt, lastAt, usage, ending }) {
  const parts = firstAt ? [`first token ${Math.round(firstAt - sentAt)} ms`] : [];
  if (usage?.completion_tokens > 1 && lastAt > firstAt) {
    parts.push(`${((1000 * (usage.completion_tokens - 1)) / (lastAt - firstAt)).toFixed(1)} tokens/s`);
  }
  if (usage) parts.push(`${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`);
  return [...parts, ending].filter(Boolean).join(" · ");
}

// `onChange` is called as the answer grows. `isFull` is set if the conversation has outgrown the context.
export async function answerExchange(exchange, body, signal, onChange) {
  const run = { sentAt: performance.now() };
  Object.assign(exchange, { error: "", isFull: false });
  try {
    for await (const { choices: [choice], usage } of streamChat(body, signal)) {
      run.usage = usage ?? run.usage;
      if (!choice) continue;
      run.lastAt = performance.now();
      run.firstAt ??= run.lastAt;
      if (choice.finish_reason === "length") run.ending = "cut at the limit";
      addDelta(exchange.answer, choice.delta);
      onChange();
    }
    exchange.isFull = Boolean(run.ending) && run.usage.completion_tokens !== body.max_tokens;
    if (exchange.isFull) run.ending = "cut, since the context is full";
  } catch (error) {
    if (signal.aborted) run.ending = "stopped";
    else Object.assign(exchange, { error: error.message, isFull: error.code === "context_length_exceeded" });
  }
  exchange.figures = figures(run);
}
