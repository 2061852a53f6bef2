// Makes DOM nodes from plain data. A string only ever becomes a text node.

export function node(tag, children = [], attributes = {}) {
  return { tag, children, attributes };
}

export function build(tree) {
  if (typeof tree === "string") return document.createTextNode(tree);
  const element = document.createElement(tree.tag);
  for (const [name, value] of Object.entries(tree.attributes)) element.setAttribute(name, value);
  for (const child of tree.children) element.append(build(child));
  return element;
}

/**
 * Turns the last children of `parent`, which were built from the trees `old`, into `trees`.
 * What is the same stays in place, and so does the reader's selection in it.
 */
export function patch(parent, old, trees) {
  let current = null;
  for (let count = 0; count < old.length; count++) current = current ? current.previousSibling : parent.lastChild;
  for (let index = 0; index < Math.max(old.length, trees.length); index++) {
    const [before, after, next] = [old[index], trees[index], current?.nextSibling];
    if (!current) parent.append(build(after));
    else if (after === undefined) current.remove();
    else if (isGrownText(before, after)) grow(current, after.slice(before.length));
    else if (isSameElement(before, after)) patch(current, before.children, after.children);
    else current.replaceWith(build(after));
    current = next;
  }
}

function grow(textNode, more) {
  if (more) textNode.appendData(more);
}

function isGrownText(before, after) {
  return typeof before === "string" && typeof after === "string" && after.startsWith(before);
}

function isSameElement(before, after) {
  if (!before.tag || before.tag !== after.tag) return false;
  return JSON.stringify(before.attributes) === JSON.stringify(after.attributes);
}
