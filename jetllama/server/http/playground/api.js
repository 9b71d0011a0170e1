// Calls to the server, and the form that asks for its key.

import { byId, onSubmit } from "./dom.js";

export const UNREACHABLE = "The server is not answering.";
const CHAT_ROUTE = "v1/chat/completions";
let key = sessionStorage.getItem("key") ?? ""; // It lasts until the page is closed.

function askForKey(problem) {
  if (problem) byId("key-prompt").textContent = problem;
  byId("key-form").hidden = false;
  byId("key").focus();
  byId("key").select();
}

export function onNewKey(action) {
  onSubmit(byId("key-form"), () => {
    const typed = byId("key").value.trim();
    if (!/^[ -~]+$/.test(typed)) return askForKey("A key has only ASCII characters; check your keyboard's layout");
    key = typed;
    sessionStorage.setItem("key", key);
    action();
  });
}

const refusal = ({ message, code }) => Object.assign(new Error(message), { code });

// `fetch` and its streams give a TypeError when the network fails.
function explain(error) {
  throw error instanceof TypeError ? new Error(UNREACHABLE) : error;
}

async function call(route, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const reply = await fetch(route, { ...options, headers }).catch(explain);
  if (reply.status === 401) askForKey(key && "That key was refused; try again");
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw refusal(body?.error ?? { message: `The server answered ${reply.status}.` });
}

export async function listModels() {
  const { data } = await (await call("v1/models")).json();
  if (byId("key-form").contains(document.activeElement)) byId("message").focus();
  byId("key-form").hidden = true;
  return data;
}

// Gives a function from a metric's name to its value.
export async function readMetrics() {
  const text = await (await call("metrics", { signal: AbortSignal.timeout(5000) })).text();
  return (name) => Number(text.match(new RegExp(`^${name} (.+)$`, "m"))?.[1]);
}

export async function* streamChat(body, signal) {
  const reply = await call(CHAT_ROUTE, { method: "POST", body: JSON.stringify(body), signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part; !(part = await reader.read().catch(explain)).done; ) {
    const frames = (unread + part.value).split("\n\n");
    unread = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      if (frame.startsWith(":")) continue; // It only keeps the connection alive.
      const chunk = JSON.parse(frame.slice("data: ".length));
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer ended.");
}

// The body goes in a quoted here-document, where the shell expands nothing. No line of JSON is `JSON`.
export function asCurl(body) {
  const url = new URL(CHAT_ROUTE, location.href).href.replaceAll("'", "%27");
  const lines = [`curl --no-buffer '${url}'`, "-H 'Content-Type: application/json'"];
  if (key) lines.push('-H "Authorization: Bearer $JETLLAMA_API_KEY"');
  lines.push(`--data-binary @- <<'JSON'\n${JSON.stringify(body, null, 2)}\nJSON\n`);
  return lines.join(" \\\n  ");
}
