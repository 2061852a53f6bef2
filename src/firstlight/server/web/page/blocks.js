// Markdown's blocks, in one pass over the lines. A tree's nodes are strings, and {tag, attributes, children}.

import { breakUp, parseInline } from "./inline.js";
import { node } from "./tree.js";

const MAX_DEPTH = 24; // of lists and quotes, which bounds the work for a line; deeper markers are text
const FENCE = /^(?:(`{3,})([^`]*)|(~{3,})(.*))$/s;
const HEADING = /^(#{1,6})(?:[ \t]|$)/;
const ITEM = /^(?:([-*+])|(\d{1,9})([.)]))(?:[ \t]|$)/;
const TASK = /^\[([ xX])\] /;

const nextColumn = (column, character) => (character === "\t" ? column + 4 - (column % 4) : column + 1);
const isSpace = (character) => character === " " || character === "\t";

function indentOf(line) {
  let column = 0;
  for (let at = 0; isSpace(line[at]); at++) column = nextColumn(column, line[at]);
  return column;
}

/** Removes up to `columns` of indentation. Further tabs stay, since code may need them. */
function dedent(line, columns) {
  let [at, column] = [0, 0];
  while (column < columns && isSpace(line[at])) column = nextColumn(column, line[at++]);
  return " ".repeat(Math.max(0, column - columns)) + line.slice(at);
}

function isRule(text) {
  return /^(?:-[- \t]*|\*[* \t]*|_[_ \t]*)$/.test(text) && text.replace(/[ \t]/g, "").length >= 3;
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (cells[0] === "") cells.shift();
  if (cells.at(-1) === "") cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** The columns' alignments, if `line` is the rule under the table head `head`. */
function alignments(line, head) {
  const cells = line.includes("|") ? cellsOf(line) : [];
  if (!cells.length || !cells.every((cell) => /^:?-+:?$/.test(cell))) return null;
  if (cells.length !== cellsOf(head).length) return null;
  return cells.map((cell) => (!cell.endsWith(":") ? "" : cell.startsWith(":") ? "center" : "right"));
}

class Parser {
  root = { children: [] };
  containers = [this.root]; // the open quotes and list items, outermost first
  leaf = null; // the open paragraph, code or table

  add(block) {
    this.containers.at(-1).children.push(block);
    this.leaf = block.lines ? block : null;
    return block;
  }

  read(whole) {
    let [line, depth] = this.enter(whole);
    const isInside = depth === this.containers.length;
    if (isInside && this.leaf?.fence) return this.continueFence(line);
    if (isInside && this.leaf?.kind === "code" && (indentOf(line) >= 4 || !line.trim())) {
      return this.leaf.lines.push(dedent(line, 4));
    }
    const paragraph = this.leaf?.kind === "p" ? this.leaf : null;
    if (paragraph && isInside && this.underline(paragraph, line)) return;
    if (paragraph && !this.interrupts(line, isInside)) return paragraph.lines.push(line.trimStart());
    if (isInside && this.leaf?.kind === "table" && line.includes("|") && !this.interrupts(line, true)) {
      return this.leaf.lines.push(line);
    }
    [this.containers.length, this.leaf] = [depth, null];
    this.openLeaf(this.openContainers(line));
  }

  /** Takes the marks of the open containers off a line. Returns the rest, and how many containers go on. */
  enter(line) {
    let depth = 1;
    for (; depth < this.containers.length; depth++) {
      const container = this.containers[depth];
      if (container.kind === "blockquote") {
        if (!/^ {0,3}>/.test(line)) break;
        line = dedent(line.trimStart().slice(1), 1);
      } else {
        if (indentOf(line) < container.leastIndent && line.trim()) break;
        line = dedent(line, container.indent);
      }
    }
    return [line, depth];
  }

  continueFence(line) {
    const { fence, indent, lines } = this.leaf;
    const text = line.trim();
    if (indentOf(line) < indent + 4 && text.startsWith(fence) && !text.replaceAll(fence[0], "")) this.leaf = null;
    else lines.push(dedent(line, indent));
  }

  /** A line under a paragraph may make it a heading, or make its last line the head of a table. */
  underline(paragraph, line) {
    if (indentOf(line) >= 4) return false;
    if (/^(?:=+|--+)$/.test(line.trim())) {
      [paragraph.kind, this.leaf] = [line.includes("=") ? "h1" : "h2", null];
      return true;
    }
    const columns = alignments(line, paragraph.lines.at(-1));
    if (!columns) return false;
    const table = { kind: "table", columns, lines: [paragraph.lines.pop()] };
    if (paragraph.lines.length) this.add(table);
    else Object.assign(paragraph, table);
    return true;
  }

  interrupts(line, isInside) {
    const text = line.trimStart();
    if (!text) return true;
    if (indentOf(line) >= 4) return false;
    const item = ITEM.exec(text);
    // In the middle of a paragraph, "1984. " is a sentence's end.
    const isItem = item && (!isInside || (text.trimEnd().length > item[0].length && Number(item[2] ?? 1) < 100));
    return isItem || text[0] === ">" || FENCE.test(text) || HEADING.test(text) || isRule(text);
  }

  openContainers(line) {
    while (this.containers.length <= MAX_DEPTH && indentOf(line) < 4) {
      const text = line.trimStart();
      const item = isRule(text) ? null : ITEM.exec(text);
      if (item) {
        line = this.openItem(item, indentOf(line), text);
      } else if (text[0] === ">") {
        this.containers.push(this.add({ kind: "blockquote", children: [] }));
        line = dedent(text.slice(1), 1);
      } else break;
    }
    return line;
  }

  openItem([mark, bullet, number, ending], before, text) {
    const [width, sign] = [mark.trimEnd().length, bullet ?? ending];
    const rest = text.slice(width).replace(/^\t/, " ");
    const gap = rest.trim() && indentOf(rest) <= 4 ? indentOf(rest) : 1;
    let list = this.containers.at(-1).children.at(-1);
    if (list?.sign !== sign) list = this.add({ kind: bullet ? "ul" : "ol", sign, first: number, children: [] });
    // Models often indent by two under "1. ", where CommonMark wants three.
    const item = { kind: "li", indent: before + width + gap, leastIndent: before + 2, children: [] };
    list.children.push(item);
    this.containers.push(item);
    return dedent(rest, gap).replace(TASK, (_, tick) => (tick === " " ? "☐ " : "☑ "));
  }

  openLeaf(line) {
    const [text, indent] = [line.trimStart(), indentOf(line)];
    if (!text) return;
    const [fence, heading] = [FENCE.exec(text), HEADING.exec(text)];
    if (fence) {
      const language = (fence[2] ?? fence[4]).trim();
      this.add({ kind: "code", fence: fence[1] ?? fence[3], indent, language, lines: [] });
    } else if (indent >= 4) {
      this.add({ kind: "code", language: "", lines: [dedent(line, 4)] });
    } else if (heading) {
      const title = text.slice(heading[1].length).trimEnd().replace(/ #+$/, "");
      this.add({ kind: `h${heading[1].length}`, lines: [title] });
      this.leaf = null;
    } else {
      this.add(isRule(text) ? { kind: "hr", children: [] } : { kind: "p", lines: [text] });
    }
  }
}

function codeTree({ fence, language, lines }) {
  const text = lines.join("\n").replace(/\p{M}+/gu, breakUp); // code does not wrap, so only accents are costly
  const code = fence ? text : text.trimEnd();
  const copy = node("button", ["Copy"], { type: "button", "data-action": "copy-code" });
  const caption = node("figcaption", [node("span", [language]), copy]);
  return node("figure", [caption, node("pre", [node("code", [code])], { tabindex: "0" })]);
}

function tableTree({ columns, lines }, isOpen) {
  const rows = lines.map((line, row) => {
    const cells = cellsOf(line).map((cell, column, all) => {
      const content = parseInline(cell, isOpen && row === lines.length - 1 && column === all.length - 1);
      return node(row ? "td" : "th", content, columns[column] ? { class: columns[column] } : {});
    });
    return node("tr", cells);
  });
  const table = node("table", [node("thead", rows.slice(0, 1)), node("tbody", rows.slice(1))]);
  return node("div", [table], { class: "table", tabindex: "0" });
}

/** `growing` is the block to which more text may come. */
function treeOf(block, growing) {
  const { kind, lines, children, first } = block;
  if (kind === "code") return codeTree(block);
  if (kind === "table") return tableTree(block, block === growing);
  if (block === growing && kind === "p" && lines.length === 1 && lines[0][0] === "|") {
    return tableTree({ columns: [], lines }, true); // a head whose rule has yet to come
  }
  if (lines) return node(kind, parseInline(lines.join("\n").trim(), block === growing), { dir: "auto" });
  const trees = children.map((child) => treeOf(child, growing));
  return node(kind, trees, kind === "ol" ? { start: String(Number(first)) } : {});
}

/**
 * A tree for each block of `text`, to which more may come if `isOpen`.
 * No further text can change the first `settled.blocks` of them, which take `settled.length` characters.
 */
export function parseBlocks(text, isOpen) {
  const [parser, lines] = [new Parser(), text.split("\n")];
  const blocks = parser.root.children;
  let [settled, length, followsBlank] = [{ blocks: 0, length: 0 }, 0, false];
  if (lines.at(-1) === "") lines.pop();
  for (const line of lines) {
    const before = blocks.length;
    parser.read(line.replace(/\r$/, ""));
    const isWhole = length + line.length < text.length;
    if (followsBlank && isWhole && blocks.length > before) settled = { blocks: before, length };
    [length, followsBlank] = [length + line.length + 1, !line.trim()];
  }
  let last = blocks.at(-1);
  while (last?.children?.length) last = last.children.at(-1);
  const growing = isOpen && (last === parser.leaf || !text.endsWith("\n")) ? last : null;
  return { trees: blocks.map((block) => treeOf(block, growing)), settled };
}
