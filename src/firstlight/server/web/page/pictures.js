// The pictures that wait to be sent, each {name, url}: picked, pasted or dropped.

import { build, node } from "./tree.js";

const tray = document.getElementById("tray");
const picker = document.getElementById("picker");
const TYPES = picker.accept.split(",");

export function thumbnail({ name, url }) {
  return build(node("img", [], { src: url, alt: name }));
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

export class Pictures {
  #waiting = [];
  /** Resolves when every file so far has been read. */
  ready = Promise.resolve();

  constructor(about, warn) {
    [this.about, this.warn] = [about, warn];
    const attach = document.getElementById("attach");
    attach.hidden = !about.max_pictures;
    attach.addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#add(picker.files);
      picker.value = ""; // so that the same file can be picked again
    });
    document.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // An office program copies text together with a picture of it.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#add(files);
    });
    for (const kind of ["dragover", "drop"]) {
      document.addEventListener(kind, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault(); // or the browser would leave the chat to show the file
        if (kind === "drop") this.#add(event.dataTransfer.files);
      });
    }
  }

  get waiting() {
    return this.#waiting;
  }

  set waiting(pictures) {
    this.#waiting = pictures;
    tray.replaceChildren(...pictures.map((picture) => this.#removable(picture)));
  }

  #removable(picture) {
    const label = `Remove ${picture.name}`;
    const button = build(node("button", [], { type: "button", title: label, "aria-label": label }));
    button.append(thumbnail(picture));
    button.addEventListener("click", () => {
      this.waiting = this.waiting.filter((other) => other !== picture);
      document.getElementById("message").focus();
    });
    return button;
  }

  #add([...files]) {
    this.ready = this.ready.then(async () => {
      const refusals = new Set();
      for (const file of files) refusals.add(this.#refusal(file) ?? (await this.#read(file)));
      this.warn([...refusals].join(" ").trim());
    });
  }

  #refusal({ name, type, size }) {
    const { max_pictures: most, max_request_bytes: bytes } = this.about;
    const largest = (bytes * 3) / 4; // in base64, three bytes take four
    if (!most) return "This model takes only text.";
    if (!TYPES.includes(type)) return `${name} is not a PNG, JPEG, WebP, GIF or BMP picture.`;
    if (size > largest) return `${name} is larger than the limit of ${largest >> 20} MiB.`;
    if (this.waiting.length >= most) return `This server takes at most ${most} ${most > 1 ? "pictures" : "picture"}.`;
    return null;
  }

  async #read(file) {
    try {
      const picture = { name: file.name, url: await dataUrl(file) };
      this.waiting = [...this.waiting, picture];
      return "";
    } catch {
      return `${file.name} cannot be read.`;
    }
  }
}
