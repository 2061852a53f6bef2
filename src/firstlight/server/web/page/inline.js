// Markdown inside a block, in one pass: emphasis, code and links. HTML and formulas stay the text that they are.

import { node } from "./tree.js";

const MAX_OPENERS = 24; // that wait for their closers, which bounds both the search and the depth
// A browser's time to wrap a word of joined letters or piled accents grows with the square of its length.
const LONGEST_WORD = 2048;
const WORD_PIECE = new RegExp(`.{1,${LONGEST_WORD}}`, "gu");
const TOKEN = /\\[!-/:-@[-`{-~\n]|`+|\*+|_+|~+|\$\$?|!?\[|\]|<(?=https?:|mailto:)|\bhttps?:\/\//g;
const TARGET = /\( ?(?:<([^<>\n]*)>|((?:[^\s()]|\([^\s()]*\)){1,4096}))(?: "[^"\n]*")? ?\)/y;
const UNFINISHED_TARGET = /\([^\s()]*$/y;
const BRACKETED_ADDRESS = /<([^\s<>]+)>/y;
const BARE_ADDRESS = /[^\s<>[\]"`\u3000-\u303f\uff00-\uffef]+/y;
// No space just inside either dollar, and no letter or digit after the last, so "$5 or $10" is no formula.
const DOLLAR_FORMULA = /\$(?!\s)[^$`\n]{1,500}(?<!\s)\$(?!\w)/y;
const FORMULA_ENDS = { "\\(": "\\)", "\\[": "\\]", $$: "$$" };

const isSpace = (character) => /\s/.test(character);
const isWord = (character) => /[\p{L}\p{N}]/u.test(character);
// ASCII only: Chinese and Japanese put no space between "**注意：**" and the next word.
const isLatinWord = (character) => /[A-Za-z0-9]/.test(character);
const isPunctuation = (character) => /[!-/:-@[-`{-~]/.test(character);

/** Null unless the address is one of the web or of mail. */
function link(address, children) {
  if (!/^(?:https?:\/\/[^/]|mailto:.)/i.test(address)) return null;
  return node("a", children, { href: address, title: address, target: "_blank", rel: "noopener noreferrer" });
}

/** An address in running text, without the punctuation of the sentence around it. */
function trimAddress(address) {
  let [end, surplus] = [address.length, address.split(")").length - address.split("(").length];
  while (".,:;!?'*_~".includes(address[end - 1]) || (address[end - 1] === ")" && surplus-- > 0)) end--;
  return address.slice(0, end);
}

/** Whether a run of *, _ or ~ can open emphasis, and whether it can close it. */
function roles(run, before, after) {
  if (run.length > 3 || (run[0] === "~" && run.length !== 2)) return [false, false];
  if (run === "*" && /[\w)]/.test(before) && /[\w(]/.test(after)) return [false, false]; // 2*3*4
  const opens = !isSpace(after) && !(isPunctuation(after) && isLatinWord(before));
  const closes = !isSpace(before) && !(isPunctuation(before) && isLatinWord(after));
  return run[0] === "_" ? [opens && !isWord(before), closes && !isWord(after)] : [opens, closes];
}

/** From the start of each run of backticks to that of the next one of its length. */
function pairBackticks(text) {
  const [next, latest] = [new Map(), new Map()];
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    next.set(latest.get(run.length), index);
    latest.set(run.length, index);
  }
  return next;
}

function joined(nodes) {
  const result = [];
  for (const item of nodes) {
    if (typeof item === "string" && typeof result.at(-1) === "string") result[result.length - 1] += item;
    else if (item) result.push(item);
  }
  return result;
}

class Parser {
  nodes = [];
  openers = []; // {mark, place}: nodes[place] is its text, which stays if nothing closes it
  missing = new Set(); // formulas' ends that the rest of the text lacks
  at = 0;

  constructor(text, isOpen) {
    [this.text, this.isOpen] = [text, isOpen];
  }

  match(pattern, from = this.at) {
    pattern.lastIndex = from;
    return pattern.exec(this.text);
  }

  parse() {
    for (let found; (found = this.match(TOKEN)); ) {
      this.nodes.push(this.text.slice(this.at, found.index));
      this.at = found.index + found[0].length;
      const result = this.read(found[0], found.index);
      this.nodes.push(result ?? found[0]);
    }
    this.nodes.push(this.text.slice(this.at));
    while (this.isOpen && this.openers.length) {
      const { mark, place } = this.openers.pop();
      if (!mark.endsWith("[") && this.nodes[place]) this.close(mark, place, this.nodes[place].length);
    }
    return joined(this.nodes);
  }

  /** The node for a token, or nothing if the token is plain text. */
  read(token, start) {
    if (token in FORMULA_ENDS) return this.formula(token, start);
    if (token === "$") return this.dollarFormula(start);
    if (token[0] === "\\") return token[1];
    if (token[0] === "`") return this.code(token, start);
    if (token.endsWith("[")) return this.open(token);
    if (token === "]") return this.closeBracket();
    return "*_~".includes(token[0]) ? this.emphasis(token, start) : this.address(token, start);
  }

  open(mark, isTwoSided = false) {
    this.openers.push({ mark, place: this.nodes.length, isTwoSided });
    if (this.openers.length > MAX_OPENERS) this.openers.shift();
  }

  formula(token, start) {
    const end = this.missing.has(token) ? -1 : this.text.indexOf(FORMULA_ENDS[token], this.at);
    if (end < 0) return void this.missing.add(token);
    this.at = end + 2;
    return this.text.slice(start, this.at);
  }

  dollarFormula(start) {
    const text = this.match(DOLLAR_FORMULA, start)?.[0] ?? "$";
    this.at = start + text.length;
    return text;
  }

  code(run, start) {
    this.backticks ??= pairBackticks(this.text);
    const end = this.backticks.get(start) ?? (this.isOpen ? this.text.length : null);
    if (end === null) return null;
    const code = this.text.slice(this.at, end);
    this.at = Math.min(end + run.length, this.text.length);
    const isPadded = code.trim() && code.startsWith(" ") && code.endsWith(" ");
    return code && node("code", [isPadded ? code.slice(1, -1) : code]);
  }

  emphasis(run, start) {
    const [opens, closes] = roles(run, this.text[start - 1] ?? " ", this.text[this.at] ?? " ");
    // CommonMark's rule of three, by which the ** in "*a**b**c*" does not close the *.
    const fits = ({ mark, isTwoSided }) =>
      mark[0] === run[0] && !((opens || isTwoSided) && mark.length + run.length === 3);
    let left = run.length;
    for (let index; closes && left && (index = this.openers.findLastIndex(fits)) >= 0; ) {
      const { mark, place } = this.openers[index];
      const count = Math.min(left, this.nodes[place].length);
      this.close(mark, place, count);
      this.openers.length = index + (this.nodes[place] ? 1 : 0);
      left -= count;
    }
    if (left && opens) this.open(run, closes);
    return run.slice(0, left);
  }

  /** Wraps all that follows an opener, and uses up `count` of its characters. */
  close(mark, place, count) {
    let inner = joined(this.nodes.splice(place + 1));
    if (count > 1) inner = [node(mark[0] === "~" ? "del" : "strong", inner)];
    this.nodes[place] = this.nodes[place].slice(count);
    this.nodes.push(count % 2 ? node("em", inner) : inner[0]);
  }

  /** A picture becomes a link too, so that nothing is fetched without a click. */
  closeBracket() {
    const index = this.openers.findLastIndex(({ mark }) => mark.endsWith("["));
    if (index < 0) return null;
    const [{ place }] = this.openers.splice(index, 1);
    if (this.isOpen && this.match(UNFINISHED_TARGET)) {
      this.at = this.text.length;
      return (this.nodes[place] = "");
    }
    const target = this.match(TARGET);
    const result = target && link(target[1] ?? target[2], []);
    if (!result) return null;
    const label = joined(this.nodes.splice(place).slice(1));
    result.children = label.length ? label : [result.attributes.href];
    this.at += target[0].length;
    this.openers = this.openers.slice(0, index).filter(({ mark }) => !mark.endsWith("[")); // links do not nest
    return result;
  }

  address(token, start) {
    if (this.openers.some(({ mark }) => mark.endsWith("["))) return null;
    const found = this.match(token === "<" ? BRACKETED_ADDRESS : BARE_ADDRESS, start);
    if (!found) return null;
    const address = found[1] ?? trimAddress(found[0]);
    this.at = start + (found[1] ? found[0] : address).length;
    return link(address, [address]) ?? this.text.slice(start, this.at);
  }
}

export function breakUp(word) {
  return word.length > LONGEST_WORD ? word.match(WORD_PIECE).join(" ") : word;
}

/** If the text `isOpen`, what it leaves unfinished is shown as it will be, and not as stray marks. */
export function parseInline(text, isOpen) {
  const decided = isOpen ? text.replace(/[*_~]{1,3}$/, "") : text;
  return new Parser(decided.replace(/\S+/g, breakUp), isOpen).parse();
}
