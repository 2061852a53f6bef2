// The turns of a chat, and the one reply that may be arriving.

import { chat, Failure } from "./api.js";
import { following, scrollToEnd } from "./scrolling.js";
import { Turn } from "./turn.js";

const FRAME = 30; // ms
const REST = 4; // times as long as the last drawing took, so that a huge reply leaves the page responsive

const list = document.getElementById("turns");

export class Conversation {
  #turns = [];
  #running = null; // the AbortController of the reply that is arriving

  constructor(about, settings, onBusy) {
    [this.about, this.settings, this.onBusy] = [about, settings, onBusy];
  }

  async ask(question) {
    const { system, ...fields } = this.settings.request;
    const turn = new Turn(question, this.settings.hasChoiceOfModel ? fields.model : "");
    const earlier = this.#turns.flatMap(({ history }) => history);
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...earlier, turn.message];
    const running = (this.#running = new AbortController());
    this.#turns.push(turn);
    list.append(turn.element);
    scrollToEnd();
    this.#announce("");
    this.onBusy(true);
    const failure = await this.#stream(turn, { ...fields, messages }, running.signal);
    if (this.#running !== running) return; // a new chat took its place
    this.#running = null;
    const isStopped = running.signal.aborted;
    following(() => {
      const ending = turn.finish({ isStopped, failure: isStopped ? null : failure, context: this.about.context });
      this.#announce(ending || "The reply is complete.");
    });
    this.onBusy(false);
  }

  /** Returns the message of its failure, if it fails. */
  async #stream(turn, request, signal) {
    let [timer, due] = [null, 0];
    const draw = () => {
      const began = performance.now();
      following(() => turn.show(true));
      [timer, due] = [null, performance.now() + Math.max(FRAME, REST * (performance.now() - began))];
    };
    try {
      for await (const chunk of chat(request, this.about.max_request_bytes, signal)) {
        turn.receive(chunk);
        timer ??= setTimeout(draw, due - performance.now());
      }
      return null;
    } catch (error) {
      return error instanceof Failure ? error.message : `The reply could not be read: ${error.message}`;
    } finally {
      clearTimeout(timer);
    }
  }

  /** For screen readers, which would stutter if the reply itself were read out as it grows. */
  #announce(text) {
    document.getElementById("status").textContent = text;
  }

  /** Closing the connection is what makes the server drop the request. */
  stop() {
    this.#running?.abort();
  }

  /** Removes the last turn, and returns its question. */
  takeBack() {
    const turn = this.#turns.pop();
    turn.element.remove();
    return turn.question;
  }

  clear() {
    this.stop();
    [this.#turns, this.#running] = [[], null];
    list.replaceChildren();
    this.onBusy(false);
  }
}
