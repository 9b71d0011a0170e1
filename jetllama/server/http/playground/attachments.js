// The images that will go with the next message. They are chosen, or pasted into it.

import { byId, element } from "./dom.js";

const shown = byId("attachments");

const dataUrlOf = (file) =>
  new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result); // It is null if the file cannot be read.
    reader.readAsDataURL(file);
  });

// One at a time, or a small file would overtake a large one, and change which image is "the first".
async function attach(files) {
  for (const file of files) {
    const src = await dataUrlOf(file);
    if (!src) continue;
    const button = element("button", { type: "button", title: "Remove" });
    button.append(element("img", { src, alt: `Remove ${file.name}` }));
    button.addEventListener("click", () => button.remove());
    shown.append(button);
  }
}

export const attachedImages = () => [...shown.querySelectorAll("img")].map((image) => image.src);
export const clearAttachments = () => shown.replaceChildren();

byId("attach").addEventListener("click", () => byId("images").click());
byId("images").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
});
byId("message").addEventListener("paste", ({ clipboardData }) => {
  if (!byId("attach").hidden) attach([...clipboardData.files].filter((file) => file.type.startsWith("image/")));
});
