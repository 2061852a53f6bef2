// The choice of model, the system prompt and the sampling settings. Each field is named as the API names it.

import { get } from "./api.js";
import { recall, remember } from "./storage.js";

const form = document.getElementById("settings");
const choice = document.getElementById("model");
const fields = [...form.elements].filter(({ name }) => name);

export class Settings {
  /** An empty field stands for its default, which it shows. */
  constructor(about) {
    this.about = about;
    const name = `settings of ${about.model}`;
    const kept = recall("localStorage", name) ?? {};
    for (const field of fields) {
      field.value = kept[field.name] ?? "";
      if (field.name in about.defaults) field.placeholder = about.defaults[field.name];
    }
    form.elements.max_tokens.max = about.context;
    form.elements.reasoning_effort.closest("label").hidden = !about.reasons;
    form.addEventListener("input", () => remember("localStorage", name, Object.fromEntries(new FormData(form))));
    form.addEventListener("reset", () => remember("localStorage", name, {}));
    form.addEventListener("submit", (event) => event.preventDefault());
    form.hidden = false;
  }

  /** Adapters can be loaded and unloaded while the server runs. Other names of the model itself are no choice. */
  async listModels() {
    const { data } = await get("v1/models");
    const names = [this.about.model, ...data.filter(({ parent }) => parent).map(({ id }) => id)];
    // One that is gone stays chosen, so that the server says so, and no other model answers in its place.
    const chosen = choice.value || names[0];
    choice.replaceChildren(...[...new Set([...names, chosen])].map((name) => new Option(name, name)));
    choice.value = chosen;
    choice.hidden = !this.hasChoiceOfModel;
    document.getElementById("model-name").hidden = this.hasChoiceOfModel;
  }

  get hasChoiceOfModel() {
    return choice.length > 1;
  }

  /** If a field is wrong, calls `reveal` and has the browser point at it. */
  check(reveal) {
    if (form.checkValidity()) return true;
    reveal();
    return form.reportValidity();
  }

  /** The request's fields, and `system`. */
  get request() {
    const given = fields.filter(({ value, parentElement }) => value.trim() && !parentElement.hidden);
    const values = given.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]);
    return { model: choice.value, ...this.about.defaults, ...Object.fromEntries(values) };
  }
}
