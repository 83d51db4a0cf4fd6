// Brings the page up to date in place. What has not changed keeps its element, and with it the user's
// selection, focus, typing and scroll position.
"use strict";

// What tells an element from its siblings from one refresh to the next.
function identity(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const link = node.matches("tr, li, article") && node.querySelector(".button[href], a");
  const heading = node.matches("section") && node.querySelector("h2");
  const chart = node.matches(".plot") && node.firstElementChild;
  // Any further class is a state, such as a badge's tone.
  return `${node.nodeName} ${link ? link.hash : heading ? heading.textContent : chart ? chart.ariaLabel : node.classList[0]}`;
}

const inUse = (node) => node.contains(document.activeElement) || node.contains(getSelection().anchorNode);

function patchChildren(parent, fresh) {
  const unused = new Set(parent.childNodes);
  const alike = new Map();
  for (const node of unused) alike.set(identity(node), []);
  for (const node of [...unused].reverse()) alike.get(identity(node)).push(node);
  const wanted = [...fresh.childNodes];
  const kept = wanted.map((node) => alike.get(identity(node))?.pop());
  for (const node of kept) unused.delete(node);
  const children = wanted.map((node, at) => {
    // A heading may hold a figure, which changes.
    const old = kept[at] ?? (node.nodeName === "SECTION" && [...unused].find((one) => one.nodeName === "SECTION"));
    if (!old) return node;
    unused.delete(old);
    patch(old, node);
    return old;
  });
  for (const node of unused) node.remove();
  // An element that is moved loses the focus and the selection, so the others move around it.
  let next = parent.firstChild;
  for (const node of children) {
    if (node === next || inUse(node)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) return patchText(old, fresh.data);
  if (old.matches(".chart")) {
    old.dataset.figure = fresh.dataset.figure;
    old.style.height = fresh.style.height;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

// Word by word, so that a selection survives in a sentence whose figures change.
function patchText(node, text) {
  if (node.data === text) return;
  const [before, after] = [node.data, text].map((one) => one.split(/(\s+)/));
  let at = 0;
  for (const [index, word] of after.entries()) {
    if (word !== before[index]) node.replaceData(at, before[index]?.length ?? 0, word);
    at += word.length;
  }
  node.deleteData(at, node.length);
}
