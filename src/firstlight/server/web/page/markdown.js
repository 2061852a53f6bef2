// Shows Markdown that is still arriving. Only the blocks that can still change are read again.

import { parseBlocks } from "./blocks.js";
import { patch } from "./tree.js";

// A last line that may yet become a list's marker, a fence or a table's rule, and would flicker until then.
const UNDECIDED = /^[\s>]{0,40}(?:[-=|: ]{1,200}|[*_+#`~ ]{1,7}|\d{1,3}[.)]?)$/;

export class Markdown {
  #rest = ""; // the text after the settled blocks
  #trees = []; // what is shown for it

  constructor(element) {
    this.element = element;
  }

  append(text) {
    this.#rest += text;
  }

  /** `isOpen` says that more may come. */
  show(isOpen) {
    const lastLine = this.#rest.lastIndexOf("\n") + 1;
    const waits = isOpen && UNDECIDED.test(this.#rest.slice(lastLine));
    const { trees, settled } = parseBlocks(waits ? this.#rest.slice(0, lastLine) : this.#rest, isOpen);
    patch(this.element, this.#trees, trees);
    this.#trees = trees.slice(settled.blocks);
    this.#rest = this.#rest.slice(settled.length);
  }
}
