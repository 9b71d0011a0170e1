// The settings form: checked, kept in the browser, and turned into a request's fields.

import { byId, element } from "./dom.js";

const form = byId("settings");
const saved = JSON.parse(localStorage.getItem("settings") ?? "{}");

// A reader gives a field's value, or throws what is wrong with it.
function decimal(most) {
  return (text) => {
    const value = /^\d*[.,]?\d+$/.test(text) ? Number(text.replace(",", ".")) : NaN;
    if (!(value <= most)) throw new Error(`Give a number from 0 to ${most}.`);
    return value;
  };
}

function whole(least) {
  return (text) => {
    if (!/^\d{1,15}$/.test(text) || Number(text) < least) throw new Error(`Give a whole number, ${least} or more.`);
    return Number(text);
  };
}

function list(text) {
  const value = JSON.parse(text);
  if (!Array.isArray(value)) throw new Error("Give a JSON list.");
  return value;
}

const READERS = { temperature: decimal(10), top_p: decimal(1), max_tokens: whole(1), seed: whole(0), tools: list };

function readFields() {
  const fields = {};
  for (const [name, read] of Object.entries(READERS)) {
    const input = form.elements[name];
    input.setCustomValidity("");
    try {
      if (input.value.trim()) fields[name] = read(input.value.trim());
    } catch (error) {
      input.setCustomValidity(error.message);
    }
  }
  return fields;
}

// If one is wrong, this shows it and says why.
export function areSettingsValid() {
  readFields();
  if (!form.elements.tools.validity.valid) form.querySelector("details").open = true;
  return form.reportValidity();
}

export function requestBody(messages) {
  const system = form.elements.system.value.trim();
  return {
    model: form.elements.model.value || undefined,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    ...readFields(),
    stream: true,
    stream_options: { include_usage: true },
  };
}

export function offerAdapters([base, ...others]) {
  const adapters = others.filter((card) => card.parent).map((card) => card.id);
  form.elements.model.replaceChildren(
    element("option", { value: base.id, textContent: "None" }),
    ...adapters.map((id) => element("option", { value: id, textContent: id, selected: id === saved.model })),
  );
  byId("adapter-choice").hidden = !adapters.length;
}

for (const input of form.elements) input.value = saved[input.name] ?? input.value;
form.addEventListener("input", ({ target }) => {
  saved[target.name] = target.value;
  localStorage.setItem("settings", JSON.stringify(saved));
  readFields();
});
