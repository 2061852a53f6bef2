// The box in which a message is written, with its buttons.

import { Pictures } from "./pictures.js";

const form = document.getElementById("composer");
const input = document.getElementById("message");
const button = document.getElementById("send");
const touch = matchMedia("(pointer: coarse)");

// Enter and Escape belong to the input method while it composes. Safari ends that first, and leaves only the 229.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export class Composer {
  #isBusy = false;

  /** `onSend` gets a question, and returns whether it took it. */
  constructor(about, onSend, onStop) {
    this.pictures = new Pictures(about, (text) => this.#warn(text));
    this.onSend = onSend;
    form.hidden = false;
    button.addEventListener("click", ({ detail: clicks }) => {
      if (!this.#isBusy) this.#send();
      else if (clicks < 2) onStop(); // a double click on Send is not a wish to stop
    });
    input.addEventListener("input", () => this.#fit());
    input.addEventListener("keydown", (event) => {
      // A phone has no Shift+Enter, so there Enter makes a new line.
      const sends = event.ctrlKey || event.metaKey || !(event.shiftKey || touch.matches);
      if (event.key !== "Enter" || isComposing(event) || !sends) return;
      event.preventDefault();
      this.#send();
    });
    this.focus();
  }

  set busy(isBusy) {
    this.#isBusy = isBusy;
    button.title = isBusy ? "Stop" : "Send";
    button.setAttribute("aria-label", button.title);
    button.querySelector("use").setAttribute("href", isBusy ? "#stop-icon" : "#send-icon");
  }

  /** Not on a phone, where the keyboard would cover the reply. */
  focus() {
    if (!touch.matches) input.focus();
  }

  /** Puts a question back, before whatever has been written since. */
  restore({ text, pictures }) {
    input.value = [text, input.value].filter(Boolean).join("\n\n");
    this.pictures.waiting = [...pictures, ...this.pictures.waiting];
    this.#fit();
    input.focus();
  }

  async #send() {
    await this.pictures.ready;
    const question = { text: input.value.trim() && input.value.trimEnd(), pictures: this.pictures.waiting };
    if (this.#isBusy || !(question.text || question.pictures.length) || !this.onSend(question)) return;
    [input.value, this.pictures.waiting] = ["", []];
    this.#warn("");
    this.#fit();
    this.focus();
  }

  #warn(text) {
    document.getElementById("warning").textContent = text;
  }

  #fit() {
    input.style.height = "auto";
    input.style.height = `${input.scrollHeight}px`;
  }
}
