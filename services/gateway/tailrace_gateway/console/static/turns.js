// Draws the turns of a conversation.

import { thumbnail } from "./attachments.js";
import { button, codeBlock, element } from "./dom.js";
import { markdown } from "./markdown.js";

export function questionView(turn) {
  const images = (turn.images ?? []).map(thumbnail);
  return element("article", { className: "question", ariaLabel: "You" }, ...images, turn.content);
}

// Its parts are updated in place, so that a thought stays open while the answer streams.
export class AnswerView {
  constructor(answer) {
    this.answer = answer;
    this.reasoning = element("div");
    this.thought = element("details", {}, element("summary", {}, "Thoughts"), this.reasoning);
    this.content = element("div", { className: "content" });
    this.calls = element("div");
    this.problem = element("p", { className: "error", role: "alert" });
    this.facts = element("span", { className: "facts" });
    this.footer = element("footer", {}, this.facts);
    const parts = [this.thought, this.content, this.calls, this.problem, this.footer];
    this.root = element("article", { className: "answer", ariaLabel: "Answer" }, ...parts);
    this.update();
  }

  update() {
    const answer = this.answer;
    this.root.ariaBusy = String(answer.state === "open");
    this.thought.hidden = !answer.reasoning;
    this.reasoning.textContent = answer.reasoning.trim();
    this.content.replaceChildren(...markdown(answer.content));
    this.calls.replaceChildren(...answer.calls.flatMap(callBlocks));
    this.problem.textContent = answer.problem ?? "";
    this.facts.textContent = factsOf(answer).join(" · ");
  }

  // Only a conversation's last answer has these.
  addActions({ onRetry, onResults }) {
    this.footer.append(button("Retry", onRetry));
    if (this.answer.state === "done" && this.answer.calls.length) {
      this.calls.after(resultsForm(this.answer.calls, onResults));
    }
  }
}

function callBlocks(call) {
  const blocks = [codeBlock(call.arguments, `Tool call: ${call.name}`)];
  if (call.result !== undefined) blocks.push(codeBlock(call.result, `Result of ${call.name}`));
  return blocks;
}

function resultsForm(calls, onResults) {
  const inputs = calls.map(() => element("input"));
  const labels = calls.map((call, index) => {
    return element("label", {}, `Result of ${call.name}`, inputs[index]);
  });
  const onsubmit = (event) => {
    event.preventDefault();
    onResults(inputs.map((input) => input.value));
  };
  const submit = element("button", {}, "Send results");
  return element("form", { className: "results", onsubmit }, ...labels, submit);
}

function factsOf({ state, usage, tokensPerSecond, firstTokenSeconds, finishReason }) {
  const facts = [];
  if (state === "stopped") facts.push("Stopped");
  if (finishReason === "length") facts.push("Cut off at the token limit");
  if (!usage?.completion_tokens) return state === "open" ? ["Waiting for the first token…"] : facts;
  facts.push(`${usage.completion_tokens} tokens`);
  if (tokensPerSecond) facts.push(`${tokensPerSecond.toFixed(1)} tokens/s`);
  if (firstTokenSeconds) facts.push(`first after ${firstTokenSeconds.toFixed(2)} s`);
  const cached = usage.prompt_tokens_details.cached_tokens;
  return [...facts, `${cached} of ${usage.prompt_tokens} prompt tokens cached`];
}
