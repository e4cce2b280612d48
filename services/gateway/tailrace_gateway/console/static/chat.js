// The chat view. Its conversation is saved in the tab, so that a reload goes on where it was.

import { newAnswer, streamAnswer } from "./answers.js";
import { key } from "./api.js";
import { Attachments } from "./attachments.js";
import { byId, codeBlock, element } from "./dom.js";
import { asCurl, asPython } from "./snippets.js";
import { AnswerView, questionView } from "./turns.js";

const SAVED_ITEM = "tailrace.chat";
const SAVED_VERSION = 1;
const NUMBER_SETTINGS = ["temperature", "top_p", "max_tokens", "seed"];
const NEAR_END_PIXELS = 80;

export class Chat {
  constructor() {
    this.settings = byId("settings");
    this.transcript = byId("transcript");
    this.message = byId("message");
    this.attachments = new Attachments();
    this.turns = [];
    this.savedModel = "";
    this.stopper = null; // an AbortController, while an answer streams
    this.isOpen = false;
    this.listen();
    byId("settings-panel").open = matchMedia("(min-width: 800px)").matches;
  }

  listen() {
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      this.sendMessage();
    };
    this.message.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.sendMessage();
    };
    byId("chat-view").onkeydown = (event) => {
      if (event.key === "Escape") this.stopper?.abort();
    };
    byId("stop").onclick = () => this.stopper?.abort();
    byId("new-chat").onclick = () => this.clear();
    byId("show-code").onclick = () => this.showCode();
    this.settings.onsubmit = (event) => event.preventDefault();
    this.settings.oninput = () => this.settings.tools.setCustomValidity("");
    addEventListener("pagehide", () => this.save());
  }

  // Show what was saved. Call it only once the server has accepted the key.
  open() {
    const saved = JSON.parse(sessionStorage.getItem(SAVED_ITEM));
    this.isOpen = true;
    if (saved?.version === SAVED_VERSION) {
      this.turns = saved.turns;
      this.savedModel = saved.settings.model;
      this.message.value = saved.draft;
      this.attachments.set(saved.draftImages ?? []);
      for (const [name, value] of Object.entries(saved.settings)) this.settings[name].value = value;
    }
    if (this.turns.at(-1)?.state === "open") this.stream(null);
    else this.draw();
  }

  // Leave nothing for whoever gives the next key.
  close() {
    this.isOpen = false;
    this.savedModel = "";
    this.settings.reset();
    this.settings.model.replaceChildren();
    this.clear();
    this.clearDraft();
    byId("code").close();
    byId("snippets").replaceChildren();
    sessionStorage.removeItem(SAVED_ITEM);
  }

  clear() {
    this.stopper?.abort();
    this.stopper = null;
    this.turns = [];
    this.draw();
    this.save();
  }

  setModels(names) {
    const select = this.settings.model;
    const listed = [...select.options].map((option) => option.value);
    if (JSON.stringify(listed) === JSON.stringify(names)) return;
    const chosen = select.value || this.savedModel;
    select.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
    if (names.includes(chosen)) select.value = chosen;
    if (!this.turns.length) this.draw();
  }

  save() {
    if (!this.isOpen) return;
    const settings = Object.fromEntries(new FormData(this.settings));
    const drafts = { draft: this.message.value, draftImages: this.attachments.urls };
    const saved = { version: SAVED_VERSION, turns: this.turns, settings, ...drafts };
    try {
      sessionStorage.setItem(SAVED_ITEM, JSON.stringify(saved));
    } catch {
      sessionStorage.removeItem(SAVED_ITEM); // It is too large, and an older copy would mislead.
    }
  }

  sendMessage() {
    const question = this.draft();
    if (question && this.ask([...this.turns, question])) this.clearDraft();
  }

  // Returns the turn that Send would add, or null if it would be empty.
  draft() {
    const content = this.message.value.trim();
    const images = this.attachments.urls;
    return content || images.length ? { role: "user", content, images } : null;
  }

  clearDraft() {
    this.message.value = "";
    this.attachments.set([]);
  }

  // Returns whether the request was made.
  ask(turns) {
    const body = !this.stopper && this.requestBody(turns);
    if (!body) return false;
    this.turns = [...turns, newAnswer()];
    this.stream(body);
    return true;
  }

  async stream(body) {
    const stopper = new AbortController();
    this.stopper = stopper;
    const view = this.draw();
    this.message.focus();
    let frame = 0;
    await streamAnswer(view.answer, body, stopper.signal, () => {
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        this.keepingEndInView(() => view.update());
      });
    });
    cancelAnimationFrame(frame);
    if (this.stopper !== stopper) return; // The chat has been cleared.
    this.stopper = null;
    this.keepingEndInView(() => this.finish(view));
    this.save();
  }

  // Returns null, after pointing at it, if a setting is not valid.
  requestBody(turns) {
    const fields = this.settings;
    const tools = parseTools(fields.tools);
    if (!fields.checkValidity()) {
      byId("settings-panel").open = true;
      fields.reportValidity();
      return null;
    }
    const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
    const body = { model: fields.model.value, messages: [...system, ...turns.flatMap(messagesOf)] };
    for (const name of NUMBER_SETTINGS) {
      if (fields[name].value) body[name] = fields[name].valueAsNumber;
    }
    return tools ? { ...body, tools } : body;
  }

  // It is the request that Send would make, or else the last one.
  showCode() {
    const draft = this.draft();
    const isNew = draft || !this.turns.length;
    const question = draft ?? { role: "user", content: "Hello" };
    const body = this.requestBody(isNew ? [...this.turns, question] : this.turns.slice(0, -1));
    if (!body) return;
    const request = [new URL("v1", document.baseURI).href, body, Boolean(key.get())];
    const blocks = [codeBlock(asCurl(...request), "curl"), codeBlock(asPython(...request), "Python")];
    byId("snippets").replaceChildren(...blocks);
    byId("code").showModal();
  }

  // Returns the last answer's view.
  draw() {
    let last = null;
    const views = this.turns.map((turn) => {
      if (turn.role === "user") return questionView(turn);
      last = new AnswerView(turn);
      return last.root;
    });
    const model = this.settings.model.value;
    const hint = model ? `Ask ${model} anything.` : "This server has no model that can chat.";
    this.transcript.replaceChildren(...views);
    if (!last) this.transcript.append(element("p", { className: "hint empty" }, hint));
    if (last && !this.stopper) this.finish(last);
    this.showButtons();
    this.transcript.scrollTop = this.transcript.scrollHeight;
    return last;
  }

  finish(view) {
    view.update();
    view.addActions({
      onRetry: () => this.ask(this.turns.slice(0, -1)),
      onResults: (results) => {
        view.answer.calls.forEach((call, index) => (call.result = results[index]));
        this.ask(this.turns);
      },
    });
    this.showButtons();
  }

  showButtons() {
    const hadFocus = document.activeElement === byId("stop");
    byId("send").hidden = Boolean(this.stopper);
    byId("stop").hidden = !this.stopper;
    if (hadFocus) this.message.focus();
  }

  // A reader who has scrolled up is left there.
  keepingEndInView(change) {
    const box = this.transcript;
    const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_END_PIXELS;
    change();
    if (wasAtEnd) box.scrollTop = box.scrollHeight;
  }
}

function parseTools(field) {
  try {
    return field.value.trim() ? [JSON.parse(field.value)].flat() : null;
  } catch (error) {
    field.setCustomValidity(`The tools are not valid JSON: ${error.message}`);
    return null;
  }
}

// Images come first, so that another question about them finds them in the prefix cache.
function contentOf({ content, images }) {
  if (!images?.length) return content;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return content ? [...parts, { type: "text", text: content }] : parts;
}

// A call that got no result is left out, since templates expect one for each.
function messagesOf(turn) {
  const message = { role: turn.role, content: contentOf(turn) };
  const answered = (turn.calls ?? []).filter((call) => call.result !== undefined);
  if (!answered.length) return [message];
  message.tool_calls = answered.map((call) => {
    return { id: call.id, type: "function", function: { name: call.name, arguments: call.arguments } };
  });
  const results = answered.map((call) => {
    return { role: "tool", tool_call_id: call.id, content: call.result };
  });
  return [message, ...results];
}
