// An answer's Markdown as elements. Its HTML stays text, and nothing in it can run or be fetched.

import { copyOnClick, element } from "./dom.js";

const TAGS = "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul";
const ALLOWED = {
  ALLOWED_TAGS: TAGS.split(" "),
  ALLOWED_ATTR: ["href", "start", "align"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};
const escaped = (text) => text.replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
const renderer = {
  image: ({ href, text }) => `<a href="${escaped(href)}">${escaped(text || href)}</a>`,
  checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
};
// With no rules for HTML, a tag is read as ordinary text.
const tokenizer = { html: () => undefined, tag: () => undefined };
const parser = new marked.Marked({ breaks: true, renderer, tokenizer });

export function renderMarkdown(text) {
  const fragment = DOMPurify.sanitize(parser.parse(text), ALLOWED);
  for (const link of fragment.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const block of fragment.querySelectorAll("pre")) {
    const frame = element("div", { className: "code" });
    const button = element("button", { type: "button", textContent: "Copy code" });
    copyOnClick(button, () => block.textContent);
    block.replaceWith(frame);
    frame.append(block, button);
  }
  return fragment;
}
