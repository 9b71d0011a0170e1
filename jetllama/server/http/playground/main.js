// What the page's controls do. chats.js keeps the data, exchanges.js shows it, and answering.js fills it in.

import { answerExchange } from "./answering.js";
import { asCurl, listModels, onNewKey } from "./api.js";
import { attachedImages, clearAttachments } from "./attachments.js";
import * as store from "./chats.js";
import { byId, copyOnClick, element, onSubmit, submitOnEnter } from "./dom.js";
import { showExchanges } from "./exchanges.js";
import { watchServer } from "./monitor.js";
import { areSettingsValid, offerAdapters, requestBody } from "./settings.js";

const SAVE_EVERY_MS = 1000;
let chats = [];
let chat = store.newChat();
let running = null; // The AbortController of the answer that is coming.

const show = (options) => showExchanges(chat, actions, options);

function warnOfStorage() {
  byId("status").textContent = "This browser is not keeping chats, so they will be gone after a reload.";
}

function showChatList() {
  const listed = chats.includes(chat) ? chats : [chat, ...chats];
  byId("chats").replaceChildren(
    ...listed.map((each) => element("option", { value: each.id, textContent: store.titleOf(each), selected: each === chat })),
  );
}

function save(changed) {
  if (chats.includes(changed)) store.saveChat(changed).catch(warnOfStorage);
}

function open(other) {
  running?.abort();
  chat = other;
  sessionStorage.setItem("chat", chat.id);
  showChatList();
  show({ toEnd: true });
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement === byId(controller ? "send" : "stop")) byId("message").focus();
  byId("send").disabled = Boolean(controller);
  byId("stop").disabled = !controller;
}

// Once the user has chosen to leave out old turns, as many go as must.
async function answerLast(asking, signal) {
  const exchange = asking.exchanges.at(-1);
  let frame;
  const showSoon = () => (frame ??= requestAnimationFrame(() => ((frame = null), show())));
  for (;;) {
    const body = requestBody(store.messagesOf(asking));
    byId("curl").textContent = asCurl(body);
    byId("last-request").hidden = false;
    await answerExchange(exchange, body, signal, showSoon);
    const start = store.laterStart(asking);
    if (!(exchange.isFull && exchange.error && asking.firstSent && start)) return;
    asking.firstSent = start;
  }
}

async function run(asking) {
  setRunning(new AbortController());
  const saving = setInterval(() => save(asking), SAVE_EVERY_MS);
  await answerLast(asking, running.signal);
  clearInterval(saving);
  asking.exchanges.at(-1).state = "done";
  setRunning(null);
  save(asking);
  show();
}

// Asks in place of the exchange at `index`. Returns whether it could.
function ask(asked, index = chat.exchanges.length) {
  if (running || !areSettingsValid()) return false;
  if (index < chat.exchanges.length - 1) { // The later exchanges stay, in the chat that had them.
    chat = { ...store.newChat(), firstSent: chat.firstSent, exchanges: structuredClone(chat.exchanges) };
  }
  chat.exchanges.splice(index, Infinity, store.newExchange(asked));
  chat.firstSent = Math.min(chat.firstSent, index);
  chats = [chat, ...chats.filter((each) => each !== chat)];
  save(chat);
  open(chat);
  run(chat);
  if (document.activeElement === document.body) byId("message").focus(); // Its control has gone.
  return true;
}

const actions = {
  retry: () => ask(chat.exchanges.at(-1).asked, chat.exchanges.length - 1),
  edit: (exchange, text) => ask([store.userMessage(text, store.imagesOf(exchange))], chat.exchanges.indexOf(exchange)),
  shorten() {
    chat.firstSent = store.laterStart(chat);
    actions.retry();
  },
  sendResults(results) {
    const calls = chat.exchanges.at(-1).answer.tool_calls;
    if (ask(calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: results[index] })))) {
      byId("message").focus();
    }
  },
};

function sendMessage() {
  const [text, images] = [byId("message").value.trim(), attachedImages()];
  const last = chat.exchanges.at(-1);
  const repeatsFailure = last && !store.hasAnswer(last) && store.textOf(last) === text;
  if ((text || images.length) && ask([store.userMessage(text, images)], chat.exchanges.length - Boolean(repeatsFailure))) {
    byId("message").value = "";
    clearAttachments();
  }
}

async function showModel() {
  const cards = await listModels().catch(() => null);
  byId("model").textContent = cards?.[0].id ?? "not connected";
  if (!cards) return;
  byId("attach").hidden = !cards[0].input_modalities.includes("image");
  offerAdapters(cards);
}

onSubmit(byId("composer"), sendMessage);
submitOnEnter(byId("message"));
copyOnClick(byId("copy-curl"), () => byId("curl").textContent);
onNewKey(showModel);
byId("stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
byId("chats").addEventListener("change", ({ target }) => open(chats.find(({ id }) => id === target.value) ?? chat));
byId("new-chat").addEventListener("click", () => {
  open(store.newChat());
  byId("message").focus();
});
byId("delete-chat").addEventListener("click", () => {
  if (chat.exchanges.length && !confirm(`Delete the chat "${store.titleOf(chat)}"?`)) return;
  store.deleteChat(chat).catch(warnOfStorage);
  chats = chats.filter((each) => each !== chat);
  open(store.newChat());
});

// A reload returns to its chat. A new tab starts another, so that two do not write over each other.
chats = (await store.loadChats().catch(warnOfStorage)) ?? [];
open(chats.find(({ id }) => id === sessionStorage.getItem("chat")) ?? chat);
watchServer(showModel);
