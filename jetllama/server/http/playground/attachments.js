// The images that will go with the next message. They are chosen, or pasted into it.

import { byId, element } from "./dom.js";

const shown = byId("attachments");

function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => {
      const button = element("button", { type: "button", title: "Remove" });
      button.append(element("img", { src: reader.result, alt: `Remove ${file.name}` }));
      button.addEventListener("click", () => button.remove());
      shown.append(button);
    };
    reader.readAsDataURL(file);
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
