// Shows a chat's exchanges. A view is changed in place, so that focus, folds and what is typed in it stay.

import { hasAnswer, imagesOf, isFromUser, laterStart, textOf } from "./chats.js";
import { byId, copyOnClick, element, fromTemplate, onSubmit, submitOnEnter } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const OUTGROWN = "The conversation has outgrown the model's context.";
const views = new WeakMap(); // By exchange.

class ExchangeView {
  #shownText = "";

  // `actions` are `edit`, `retry`, `shorten` and `sendResults`.
  constructor(exchange, actions) {
    this.exchange = exchange;
    this.root = fromTemplate("exchange");
    this.#part(".user .text").textContent = textOf(exchange);
    this.#part(".images").append(...imagesOf(exchange).map((src) => element("img", { src, alt: "An attached image" })));
    this.#part(".retry").addEventListener("click", actions.retry);
    this.#part(".shorten").addEventListener("click", actions.shorten);
    copyOnClick(this.#part(".copy"), () => exchange.answer.content);
    const calls = this.#part(".calls");
    onSubmit(calls, () => actions.sendResults([...calls.querySelectorAll("input")].map((input) => input.value)));
    this.#offerEditing((text) => actions.edit(exchange, text));
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }

  #offerEditing(send) {
    const [editor, textarea] = [this.#part(".editor"), this.#part(".editor textarea")];
    const show = (isEditing) => {
      editor.hidden = !isEditing;
      this.#part(".user .text").hidden = isEditing;
      (isEditing ? textarea : this.#part(".edit")).focus();
    };
    textarea.defaultValue = textOf(this.exchange);
    submitOnEnter(textarea);
    this.#part(".edit").addEventListener("click", () => show(true));
    editor.addEventListener("reset", () => show(false));
    onSubmit(editor, () => textarea.value.trim() && send(textarea.value.trim()) && editor.reset());
  }

  #showCalls(takesResults) {
    const { tool_calls: calls } = this.exchange.answer;
    const list = this.#part(".calls div");
    calls.forEach((call, index) => {
      const shown = list.children[index] ?? list.appendChild(fromTemplate("call"));
      shown.querySelector("strong").textContent = call.function.name;
      shown.querySelector("pre").textContent = call.function.arguments;
      shown.querySelector("label").hidden = !takesResults;
    });
    this.#part(".calls").hidden = !calls.length;
    this.#part(".calls button").hidden = !takesResults;
  }

  #mark(isLeftOut, hasFailed) {
    if (isLeftOut) return "left out, to make room";
    if (hasFailed) return "not answered";
    return isFromUser(this.exchange) ? "" : "results of the calls";
  }

  update(chat, index) {
    const { exchange } = this;
    const { answer } = exchange;
    const isRunning = exchange.state === "running";
    const isLatest = index === chat.exchanges.length - 1 && !isRunning;
    const hasFailed = !isRunning && !hasAnswer(exchange) && Boolean(exchange.error);
    const canShorten = isLatest && Boolean(exchange.isFull) && laterStart(chat) !== undefined;
    if (answer.content !== this.#shownText) {
      this.#shownText = answer.content;
      this.#part(".assistant .text").replaceChildren(renderMarkdown(answer.content));
    }
    this.root.classList.toggle("left-out", index < chat.firstSent);
    this.root.classList.toggle("failed", hasFailed);
    this.root.ariaBusy = isRunning;
    this.#part(".mark").textContent = this.#mark(index < chat.firstSent, hasFailed);
    this.#part("details").hidden = !answer.reasoning_content;
    setText(this.#part(".reasoning"), answer.reasoning_content);
    setText(this.#part(".error"), canShorten ? OUTGROWN : exchange.error ?? "");
    setText(this.#part(".figures"), isRunning && !hasAnswer(exchange) ? "waiting for the server…" : exchange.figures);
    this.#part(".shorten").hidden = !canShorten;
    this.#part(".retry").hidden = !isLatest;
    this.#part(".copy").hidden = isRunning || !answer.content;
    this.#part(".edit").hidden = !isFromUser(exchange);
    this.#showCalls(isLatest);
  }
}

// Writing the same text again would lose a selection in it, and have it read aloud once more.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// The view follows a growing answer unless the reader has scrolled away from it.
export function showExchanges(chat, actions, { toEnd = false } = {}) {
  const list = byId("exchanges");
  const follows = toEnd || list.scrollHeight - list.scrollTop - list.clientHeight < 40;
  chat.exchanges.forEach((exchange, index) => {
    if (!views.has(exchange)) views.set(exchange, new ExchangeView(exchange, actions));
    const view = views.get(exchange);
    view.update(chat, index);
    if (list.children[index] !== view.root) list.insertBefore(view.root, list.children[index] ?? null);
  });
  while (list.children.length > chat.exchanges.length) list.lastElementChild.remove();
  if (follows) list.scrollTop = list.scrollHeight;
}
