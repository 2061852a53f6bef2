// One question and its reply, on the screen.

import { copy } from "./copy.js";
import { Markdown } from "./markdown.js";
import { thumbnail } from "./pictures.js";

const count = (number) => number.toLocaleString("en");
const SHORTEST_TIMING = 50; // ms; over less, the network's bursts would decide the speed

export class Turn {
  answer = "";
  #asked = performance.now();
  #first = null; // {time, tokens} of the first chunk, and of the latest
  #latest = null;
  #promptTokens = 0;
  #finishReason = null;

  /** A question is {text, pictures}. `modelName` is shown under the reply, if given. */
  constructor(question, modelName) {
    [this.question, this.modelName] = [question, modelName];
    this.element = document.getElementById("turn").content.firstElementChild.cloneNode(true);
    this.#part("question").textContent = question.text;
    this.#part("pictures").append(...question.pictures.map(thumbnail));
    this.content = new Markdown(this.#part("answer"));
    this.reasoning = new Markdown(this.#part("thoughts"));
    this.#part("copy").addEventListener("click", ({ target }) => copy(this.answer, target));
  }

  #part(name) {
    return this.element.querySelector(`.${name}`);
  }

  /** The user's message, in the API's form. */
  get message() {
    const { text, pictures } = this.question;
    const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text };
  }

  /** A turn with no answer is left out, so that a message which the server refused cannot fail every later one. */
  get history() {
    return this.answer ? [this.message, { role: "assistant", content: this.answer }] : [];
  }

  receive({ choices: [choice], usage }) {
    const { content, reasoning } = choice?.delta ?? {};
    if (reasoning) this.#part("reasoning").hidden = false;
    this.reasoning.append(reasoning ?? "");
    this.content.append(content ?? "");
    this.answer += content ?? "";
    this.#finishReason = choice?.finish_reason ?? this.#finishReason;
    if (usage && usage.completion_tokens !== this.#latest?.tokens) {
      this.#latest = { time: performance.now(), tokens: usage.completion_tokens };
      this.#first ??= this.#latest;
      this.#promptTokens = usage.prompt_tokens;
    }
  }

  show(isOpen) {
    const isThinking = isOpen && !this.answer;
    this.reasoning.show(isThinking);
    this.content.show(isOpen);
    this.element.setAttribute("aria-busy", isOpen);
    this.#part("reasoning summary").firstChild.data = isThinking ? "Reasoning…" : "Reasoning";
    this.#part("copy").hidden = !this.answer;
    this.#part("speed").textContent = [this.modelName, ...this.#figures()].filter(Boolean).join(" · ");
  }

  /** The speed leaves out the wait for the first token, which is the prompt's. */
  #figures() {
    if (!this.#first) return [];
    const [first, { time, tokens }] = [this.#first, this.#latest];
    const from = time - first.time >= SHORTEST_TIMING ? first : { time: this.#asked, tokens: 0 };
    const speed = ((tokens - from.tokens) * 1000) / (time - from.time);
    const wait = (first.time - this.#asked) / 1000;
    const total = `${count(tokens)} ${tokens === 1 ? "token" : "tokens"}`;
    return [`${speed.toFixed(1)} tokens/s`, total, `first after ${wait.toFixed(2)} s`];
  }

  /** Shows the whole reply, and returns what there is to say about its end. */
  finish({ isStopped, failure, context }) {
    const ending = failure ?? (isStopped ? "Stopped." : this.#naturalEnding(context));
    const note = this.#part("note");
    note.textContent = ending;
    note.classList.toggle("error", Boolean(failure));
    this.#part("left-out").hidden = Boolean(this.answer);
    this.show(false);
    return ending;
  }

  #naturalEnding(context) {
    if (this.#finishReason !== "length") return this.answer ? "" : "The model ended without an answer.";
    const { tokens } = this.#latest;
    return this.#promptTokens + tokens >= context
      ? `The reply was cut: the chat fills the model's context of ${count(context)} tokens. Start a new chat.`
      : `The reply was cut at ${count(tokens)} tokens. Raise “Max tokens” in the settings, and retry.`;
  }
}
