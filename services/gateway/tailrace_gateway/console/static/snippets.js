// Writes a chat request as curl and as Python. The key itself is never in them.

const KEY_VARIABLE = "TAILRACE_API_KEY";

function shellQuoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

export function asCurl(baseUrl, body, needsKey) {
  return [
    `curl ${shellQuoted(`${baseUrl}/chat/completions`)}`,
    needsKey && `-H "Authorization: Bearer $${KEY_VARIABLE}"`,
    "-H 'Content-Type: application/json'",
    `-d ${shellQuoted(JSON.stringify(body, null, 2))}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}

// JSON's strings and numbers are Python's too.
function python(value, indent = "") {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  const inner = `${indent}    `;
  if (Array.isArray(value)) {
    return `[\n${value.map((each) => `${inner}${python(each, inner)},\n`).join("")}${indent}]`;
  }
  const pairs = Object.entries(value).map(([name, each]) => {
    return `${python(name)}: ${python(each, indent)}`;
  });
  return `{${pairs.join(", ")}}`;
}

export function asPython(baseUrl, body, needsKey) {
  const key = needsKey ? `os.environ["${KEY_VARIABLE}"]` : '"none"';
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${python(baseUrl)}, api_key=${key})`,
    "answer = client.chat.completions.create(",
    ...Object.entries(body).map(([name, value]) => `    ${name}=${python(value, "    ")},`),
    ")",
    "print(answer.choices[0].message.content)",
  ].join("\n");
}
