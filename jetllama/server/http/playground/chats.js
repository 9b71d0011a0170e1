// Chats, which the browser keeps. IndexedDB has room for images, and each chat is a record of its own.
//
// A chat has `exchanges`, of which those before `firstSent` are left out of requests. An exchange has
// `asked`, a list of messages; the `answer` so far; and how it went: `state`, `figures` and `error`.

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const database = (async () => {
  const opening = indexedDB.open("jetllama");
  opening.onupgradeneeded = () => opening.result.createObjectStore("chats", { keyPath: "id" });
  return resultOf(opening);
})();

async function inStore(mode, makeRequest) {
  const transaction = (await database).transaction("chats", mode);
  const request = makeRequest(transaction.objectStore("chats"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const newChat = () => ({ id: `${Date.now()}-${Math.random()}`, firstSent: 0, exchanges: [] });
export const saveChat = (chat) => inStore("readwrite", (store) => store.put({ ...chat, savedAt: Date.now() }));
export const deleteChat = (chat) => inStore("readwrite", (store) => store.delete(chat.id));

// The newest is first.
export async function loadChats() {
  const chats = await inStore("readonly", (store) => store.getAll());
  for (const exchange of chats.flatMap((chat) => chat.exchanges)) {
    if (exchange.state === "running") Object.assign(exchange, { state: "done", figures: "interrupted" });
  }
  return chats.sort((first, second) => second.savedAt - first.savedAt);
}

const partsOf = ({ content }) => (Array.isArray(content) ? content : [{ type: "text", text: content }]);
const askedParts = (exchange) => exchange.asked.flatMap(partsOf);
export const textOf = (exchange) => askedParts(exchange).flatMap((part) => part.text ?? []).join("\n");
export const imagesOf = (exchange) => askedParts(exchange).flatMap((part) => part.image_url?.url ?? []);
export const titleOf = (chat) => (chat.exchanges.length ? textOf(chat.exchanges[0]).slice(0, 40) || "An image" : "A new chat");
export const isFromUser = (exchange) => exchange.asked[0].role === "user";
export const hasAnswer = ({ answer }) => Boolean(answer.content || answer.reasoning_content || answer.tool_calls.length);

export function userMessage(text, images) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

export function newExchange(asked) {
  return { asked, answer: { content: "", reasoning_content: "", tool_calls: [] }, state: "running", figures: "" };
}

// What the model is shown: the answered exchanges, and then the last one's question.
export function messagesOf(chat) {
  const earlier = chat.exchanges.slice(chat.firstSent, -1).filter(hasAnswer);
  const turns = earlier.flatMap(({ asked, answer: { content, tool_calls } }) => [
    ...asked,
    { role: "assistant", content, ...(tool_calls.length && { tool_calls }) },
  ]);
  return [...turns, ...chat.exchanges.at(-1).asked];
}

// A later place to begin from, which leaves out about a quarter. There is none if only the last turn is left.
export function laterStart(chat) {
  const starts = chat.exchanges.flatMap((each, index) => (index > chat.firstSent && isFromUser(each) ? index : []));
  return starts[Math.floor(starts.length / 4)];
}
