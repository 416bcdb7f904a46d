// Markdown as nodes. markdown-it parses it, told to leave alone the marks that models mean literally.

import { element, iconButton } from "../dom.js";
import MarkdownIt from "../vendor/markdown-it.js";

const PATH_OR_TEX = /[a-z]:\\|\\[a-z\d\\]/i;
const ESCAPABLE = /[*_`#|~$]/;
const END_OF_OPERAND = /[\p{Script=Latin}\p{Script=Greek}\d)\]}/]/u;
const HEADING = /^h(\d)$/;
const MAX_DEPTH = 100;

const parser = new MarkdownIt({ html: false, linkify: true, maxNesting: MAX_DEPTH });
// Without these rules a picture is a link, and `&lt;` and `[1]: source` stay as they were written.
parser.disable(["image", "entity", "reference"]);
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);
parser.inline.ruler.before("escape", "literal_backslash", literalBackslash);

parser.inline.State = class extends parser.inline.State {
  hasPathOrTex = PATH_OR_TEX.test(this.src);

  /** `x**2`, `(a)*(b)`, `src/*.py` and `__init__` are no emphasis. */
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const before = this.src[start - 1] ?? " ";
    const after = this.src[start + run.length] ?? " ";
    const isDunder = this.src.startsWith("__", start);
    const isInGlob = before === "/" && /\S/.test(after);
    if (isDunder || END_OF_OPERAND.test(before)) run.can_open = false;
    if (isInGlob || /\d/.test(after)) run.can_close = false;
    return run;
  }
};

export function markdown(text) {
  const tokens = parser.parse(text, {});
  const isTooDeep = tokens.some(({ level }) => level >= MAX_DEPTH - 1); // the parser has dropped what lies deeper
  return isTooDeep ? rawText(text) : build(tokens);
}

export const rawText = (text) => element("pre", { class: "raw" }, text);

/** A backslash is text, unless it hides one of Markdown's own marks in a paragraph that has no other use for it. */
function literalBackslash(state, isSilent) {
  if (state.src[state.pos] !== "\\") return false;
  const next = state.src.slice(state.pos + 1, Math.min(state.pos + 2, state.posMax));
  if (ESCAPABLE.test(next) && !state.hasPathOrTex) return false;
  const literal = `\\${next.trim()}`;
  if (!isSilent) state.pending += literal;
  state.pos += literal.length;
  return true;
}

/** The tokens are a flat list, in which some open an element and some close it. */
function build(tokens) {
  const root = document.createDocumentFragment();
  const open = [root];
  for (const token of tokens) {
    const parent = open.at(-1);
    if (token.nesting < 0) open.pop();
    else if (token.nesting === 0) parent.append(leaf(token));
    else if (token.hidden || open.length > MAX_DEPTH) open.push(parent);
    else open.push(openIn(parent, token));
  }
  root.normalize();
  return root;
}

function openIn(parent, token) {
  const node = element(tagOf(token), attributesOf(token));
  parent.append(token.tag === "table" ? element("div", { class: "table", tabindex: 0 }, node) : node);
  return node;
}

/** The page's own headings take the first two levels. */
function tagOf({ tag }) {
  return tag.replace(HEADING, (_, level) => `h${Math.min(Number(level) + 2, 6)}`);
}

function attributesOf(token) {
  if (token.tag === "a") {
    const href = token.attrGet("href");
    return { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  }
  // The Content-Security-Policy forbids the style by which a column is aligned.
  return { start: token.attrGet("start"), class: token.attrGet("style")?.replace("text-align:", "") };
}

function leaf({ type, content, children, info }) {
  if (type === "inline") return build(children);
  if (type === "fence" || type === "code_block") return codeBlock(content.replace(/\n$/, ""), info.trim());
  if (type === "code_inline") return element("code", {}, content);
  if (type === "softbreak" || type === "hardbreak") return element("br");
  if (type === "hr") return element("hr");
  return content;
}

function codeBlock(code, language) {
  return element(
    "div",
    { class: "code" },
    element("div", { class: "bar", "data-language": language }, iconButton("copy", "Copy code", "copy-code")),
    element("pre", { tabindex: 0 }, element("code", {}, code)),
  );
}
