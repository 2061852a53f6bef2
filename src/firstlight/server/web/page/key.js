// Asks for the API key, and keeps it until the tab closes.

import { recall, remember } from "./storage.js";

const dialog = document.getElementById("key-dialog");
const input = document.getElementById("key");
let key = recall("sessionStorage", "key") ?? "";

dialog.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  key = input.value.trim();
  remember("sessionStorage", "key", key);
  dialog.close("given");
});

export const hasKey = () => key !== "";

/** Not Authorization, which a proxy's own login may need. A header holds bytes, so the key goes as UTF-8. */
export function keyHeaders() {
  const bytes = Array.from(new TextEncoder().encode(key), (byte) => String.fromCharCode(byte));
  return key ? { "X-Api-Key": bytes.join("") } : {};
}

/** Resolves to whether a key was given. */
export function askForKey() {
  document.getElementById("key-wrong").hidden = !key;
  [input.value, dialog.returnValue] = ["", ""];
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "given"), { once: true });
  });
}
