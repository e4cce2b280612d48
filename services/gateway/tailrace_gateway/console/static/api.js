// Calls the server that this page came from, with the user's key.

const KEY_ITEM = "tailrace.key";

// Its status is 0 if the server was not reached.
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const connectionLost = () => new ApiError("The connection to the server was lost.", 0);

export const key = {
  get: () => sessionStorage.getItem(KEY_ITEM) ?? "",
  set: (value) => sessionStorage.setItem(KEY_ITEM, value),
};

export function keyHeader() {
  return key.get() ? { authorization: `Bearer ${key.get()}` } : {};
}

// Returns the response, whatever its status.
export async function send(path, { headers = {}, ...options } = {}) {
  try {
    return await fetch(path, { ...options, headers: { ...keyHeader(), ...headers } });
  } catch {
    throw connectionLost();
  }
}

export async function request(path, options) {
  const response = await send(path, options);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw errorOf(body?.error ?? { message: `status ${response.status}` }, response.status);
}

export function errorOf(error, status = error.code) {
  return new ApiError(`The server answered with an error: ${error.message}`, status);
}

// Yields each server-sent event as {id, chunk}, and throws if the stream breaks off.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw connectionLost();
    const frames = (unread + value).split("\n\n");
    unread = frames.pop();
    for (const frame of frames) {
      const data = fieldOf(frame, "data");
      if (data === "[DONE]") return;
      if (data) yield { id: fieldOf(frame, "id"), chunk: JSON.parse(data) };
    }
  }
}

function fieldOf(frame, name) {
  const line = frame.split("\n").find((each) => each.startsWith(`${name}: `));
  return line?.slice(name.length + 2);
}
