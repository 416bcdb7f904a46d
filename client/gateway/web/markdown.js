// The blocks of the Markdown that models write, as nodes. Unfinished text is drawn as far as it goes.

import { element } from "./dom.js";
import { inline } from "./inline.js";

// Deeper nesting is shown as it was written, so that no answer can exhaust the stack.
const MAX_DEPTH = 12;

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER_CELL = /^:?-+:?$/;

// Each is a test for the start of a block, and a function that takes the block off the front of the lines.
const BLOCKS = [
  [([line]) => FENCE.test(line), codeBlock],
  [([line]) => HEADING.test(line), heading],
  [([line]) => RULE.test(line), rule],
  [([line]) => QUOTE.test(line), quote],
  [([line]) => ITEM.test(line), list],
  [startsTable, table],
];

export function markdown(text) {
  const spaced = text.replace(/^\t+/gm, (tabs) => "    ".repeat(tabs.length));
  return blocks(spaced.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  while (lines.length > 0) {
    if (isBlank(lines[0])) lines.shift();
    else nodes.push((readerOf(lines) ?? paragraph)(lines, depth));
  }
  return nodes;
}

function readerOf(lines) {
  return BLOCKS.find(([starts]) => starts(lines))?.[1];
}

function paragraph(lines) {
  const own = takeWhile(lines, ([line]) => !isBlank(line) && !readerOf(lines));
  return element("p", {}, inline(own.map((line) => line.trim()).join("\n")));
}

function codeBlock(lines) {
  const [, indent, fence] = FENCE.exec(lines.shift());
  const closing = new RegExp(`^ *${fence}+ *$`);
  const code = takeWhile(lines, ([line]) => !closing.test(line)).map((line) => outdent(line, indent.length));
  lines.shift();
  return element("pre", { tabindex: 0 }, element("code", {}, code.join("\n")));
}

function heading(lines) {
  const [, marks, text] = HEADING.exec(lines.shift());
  // The first two levels are the page's own.
  return element(`h${Math.min(marks.length + 2, 6)}`, {}, inline(text));
}

function rule(lines) {
  lines.shift();
  return element("hr");
}

function quote(lines, depth) {
  const quoted = takeWhile(lines, ([line]) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, blocks(quoted, depth + 1));
}

function list(lines, depth) {
  const [, , start] = ITEM.exec(lines[0]);
  const isSibling = (line = "") => ITEM.test(line) && !RULE.test(line) && !ITEM.exec(line)[2] === !start;
  const items = [];
  while (isSibling(lines[0])) items.push(listItem(lines, depth));
  return element(start ? "ol" : "ul", { start }, items);
}

function listItem(lines, depth) {
  const [marker, indent] = ITEM.exec(lines[0]);
  const first = lines.shift().slice(marker.length);
  // Models indent by two, three or four spaces, whatever the width of the marker.
  const rest = takeWhile(lines, ([line]) => isBlank(line) || line.search(/\S/) >= indent.length + 2);
  return element("li", {}, blocks([first, ...rest.map((line) => outdent(line, marker.length))], depth + 1));
}

function startsTable([head, divider = ""]) {
  return head.includes("|") && divider.includes("|") && cells(divider).every((cell) => DIVIDER_CELL.test(cell));
}

function table(lines) {
  const [heads, dividers] = lines.splice(0, 2).map(cells);
  const alignments = dividers.map((cell) => cell.endsWith(":") && (cell.startsWith(":") ? "centre" : "right"));
  const row = (tag, texts) =>
    element("tr", {}, texts.map((text, column) => element(tag, { class: alignments[column] }, inline(text))));
  const rows = takeWhile(lines, ([line]) => line.includes("|")).map((line) => row("td", cells(line)));
  const grid = element("table", {}, element("thead", {}, row("th", heads)), element("tbody", {}, rows));
  return element("div", { class: "table", tabindex: 0 }, grid);
}

function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function takeWhile(lines, holds) {
  const taken = [];
  while (lines.length > 0 && holds(lines)) taken.push(lines.shift());
  return taken;
}

function outdent(line, width) {
  return line.slice(Math.min(line.search(/[^ ]|$/), width));
}

function isBlank(line) {
  return line.trim() === "";
}
