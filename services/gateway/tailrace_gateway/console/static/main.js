// Asks for a key if the server needs one, switches between the views, and polls the server.

import { connectionLost, key, send } from "./api.js";
import { Chat } from "./chat.js";
import { byId } from "./dom.js";
import { Fleet } from "./fleet.js";

const POLL_MILLISECONDS = 1000;
const POLL_TIMEOUT_MILLISECONDS = 5000;
const PRINTABLE_ASCII = /^[ -~]+$/;
const WRONG_KEY = "The server does not accept this key.";

const chat = new Chat();
const fleet = new Fleet();
let state = "connecting"; // or "locked", or "open"

function show() {
  const view = location.hash === "#fleet" ? "fleet" : "chat";
  byId("key-form").hidden = state !== "locked";
  byId("views").hidden = state !== "open";
  byId("forget-key").hidden = state !== "open" || !key.get();
  for (const link of byId("views").children) {
    const name = link.hash.slice(1);
    link.ariaCurrent = name === view ? "page" : null;
    byId(`${name}-view`).hidden = state !== "open" || name !== view;
  }
}

function lock(reason) {
  chat.close();
  fleet.close();
  key.set("");
  state = "locked";
  show();
  byId("notice").textContent = "";
  byId("key-error").textContent = reason;
  byId("key").focus();
}

function chatModels(models) {
  return Object.entries(models)
    .filter(([, model]) => model.generates !== false)
    .flatMap(([name, model]) => [name, ...new Set(model.engines.flatMap((each) => each.adapters))]);
}

async function refresh() {
  const keyUsed = key.get();
  let health;
  try {
    const response = await send("health", { signal: AbortSignal.timeout(POLL_TIMEOUT_MILLISECONDS) });
    health = await response.json();
    if (!health.status) throw connectionLost(); // It is a proxy's error.
  } catch {
    byId("notice").textContent = "The server cannot be reached. Trying again…";
    return;
  }
  if (key.get() !== keyUsed) return;
  // Without a valid key, /health has only a status.
  if (!health.models) {
    lock(keyUsed ? WRONG_KEY : "");
    return;
  }
  const cause = health.error ?? Object.values(health.models).find((model) => model.error)?.error;
  const trouble = `Not every model can answer now: ${cause ?? "an engine is stalled or restarting"}.`;
  byId("notice").textContent = health.status === "ok" ? "" : trouble;
  fleet.update(health.models);
  chat.setModels(chatModels(health.models));
  if (state !== "open") {
    state = "open";
    show();
    chat.open();
    byId("message").focus();
  }
}

async function poll() {
  try {
    const isNeeded = key.get() || state !== "locked";
    if (isNeeded && (state !== "open" || !document.hidden)) await refresh();
  } finally {
    setTimeout(poll, POLL_MILLISECONDS);
  }
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  const given = byId("key").value.trim();
  byId("key").value = "";
  if (!PRINTABLE_ASCII.test(given)) {
    lock(WRONG_KEY);
    return;
  }
  key.set(given);
  refresh();
};
byId("forget-key").onclick = () => lock("");
addEventListener("hashchange", show);
poll();
