// Small helpers for the page. Text from a model or a server is written as text, except in markdown.js.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

function writeToClipboard(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that comes by plain HTTP from another machine has no `navigator.clipboard`.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  return document.execCommand("copy") ? Promise.resolve() : Promise.reject();
}

export function copyOnClick(button, getText) {
  const label = button.textContent;
  button.addEventListener("click", async () => {
    button.textContent = await writeToClipboard(getText()).then(() => "Copied", () => "Not allowed");
    setTimeout(() => (button.textContent = label), 1500);
  });
}
