// Streams one answer into a plain object, which can be saved and later continued.

import { ApiError, errorOf, events, keyHeader, request } from "./api.js";

const RETRY_MILLISECONDS = 1000;
const MAX_RETRIES = 30;
const PASSING_STATUSES = [0, 502, 503];

export function newAnswer() {
  return { role: "assistant", state: "open", content: "", reasoning: "", calls: [] };
}

// With no `body`, it continues the answer's stream. It calls `onChange` whenever there is news.
export async function streamAnswer(answer, body, signal, onChange) {
  // Forgetting the key stops the answer, and the cancel still needs that key.
  const cancel = { method: "DELETE", headers: keyHeader() };
  try {
    if (!body && !answer.streamId) {
      throw new ApiError("The page was reloaded before the answer began.", 400);
    }
    await readWithRetries(answer, body, signal, onChange);
    answer.state = "done";
    answer.problem = "";
  } catch (error) {
    answer.state = signal.aborted ? "stopped" : "failed";
    answer.problem = signal.aborted ? "" : error.message;
    // A resumable request runs on without its reader.
    if (answer.streamId) request(streamPath(answer), cancel).catch(() => {});
  }
}

function streamPath(answer) {
  return `v1/streams/${answer.streamId}`;
}

async function readWithRetries(answer, body, signal, onChange) {
  let retries = 0;
  for (;;) {
    const lastEventId = answer.lastEventId;
    try {
      if (answer.streamId) await resume(answer, signal, onChange);
      else await begin(answer, body, signal, onChange);
      return;
    } catch (error) {
      retries = answer.lastEventId === lastEventId ? retries + 1 : 1;
      const mayPass = answer.streamId && PASSING_STATUSES.includes(error.status);
      if (signal.aborted || !mayPass || retries > MAX_RETRIES) throw error;
      answer.problem = `${error.message} Trying again…`;
      onChange();
      await new Promise((wake) => setTimeout(wake, RETRY_MILLISECONDS));
    }
  }
}

// Only this connection is timed, since a resumed one first catches up in a burst.
async function begin(answer, body, signal, onChange) {
  const began = performance.now();
  const usage = { include_usage: true, continuous_usage_stats: true };
  // It takes no signal: without the response's stream id, the request could not be cancelled.
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, stream_options: usage, resumable: true }),
  });
  answer.streamId = response.headers.get("x-stream-id");
  signal.throwIfAborted();
  const stoppable = new Response(response.body.pipeThrough(new TransformStream(), { signal }));
  let first = null;
  for await (const event of events(stoppable)) {
    apply(answer, event);
    const now = { time: performance.now(), tokens: answer.usage?.completion_tokens };
    if (now.tokens && !first) {
      first = now;
      answer.firstTokenSeconds = (now.time - began) / 1000;
    } else if (first && now.time > first.time && now.tokens > first.tokens) {
      answer.tokensPerSecond = (1000 * (now.tokens - first.tokens)) / (now.time - first.time);
    }
    onChange();
  }
}

async function resume(answer, signal, onChange) {
  const headers = { "last-event-id": answer.lastEventId ?? "0" };
  const response = await request(streamPath(answer), { headers, signal });
  for await (const event of events(response)) {
    apply(answer, event);
    onChange();
  }
}

function apply(answer, { id, chunk }) {
  if (chunk.error) throw errorOf(chunk.error);
  answer.lastEventId = id;
  answer.problem = "";
  answer.usage = chunk.usage ?? answer.usage;
  for (const { delta, finish_reason } of chunk.choices) {
    answer.content += delta.content ?? "";
    answer.reasoning += delta.reasoning ?? "";
    answer.finishReason = finish_reason;
    for (const piece of delta.tool_calls ?? []) {
      answer.calls[piece.index] ??= { id: piece.id, name: piece.function.name, arguments: "" };
      answer.calls[piece.index].arguments += piece.function.arguments;
    }
  }
}
