// The spans of Markdown, as nodes. HTML is not among them: it stays text.

import { element } from "./dom.js";

const MAX_DEPTH = 6;
const SAFE_PROTOCOLS = ["http:", "https:", "mailto:"];

// Each is a pattern and what becomes of its match. Lengths are bounded, so that unclosed marks cost little.
const STYLES = [
  [/\\([!-/:-@[-`{-~])/y, ([, character]) => character],
  [/(?<!`)(`{1,8})(?!`)(.{1,1000}?)(?<!`)\1(?!`)/sy, ([, , code]) => element("code", {}, code)],
  [/\*\*(?!\s)(.{1,1000}?)(?<![\s\\])\*\*(?!\*)/sy, styled("strong")],
  [/(?<!\w)__(?!\s)(.{1,1000}?)(?<![\s\\])__(?!\w)/sy, styled("strong")],
  [/(?<!\w)\*(?![\s*])(.{1,1000}?)(?<![\s\\*])\*(?!\*)/sy, styled("em")],
  [/(?<!\w)_(?![\s_])(.{1,1000}?)(?<![\s\\_])_(?!\w)/sy, styled("em")],
  [/~~(?!\s)(.{1,1000}?)(?<!\s)~~/sy, styled("del")],
];
const LINKS = [
  // An image becomes a link too: to load it would tell its host what the model chose to put in the address.
  [
    /!?\[([^[\]]{0,1000})\]\(((?:[^\s()]|\([^\s()]*\)){1,2000})(?: "[^"]{0,200}")?\)/y,
    ([written, label, address], depth) => link(address, spans(label || address, STYLES, depth + 1)) ?? written,
  ],
  [/<((?:https?|mailto):[^\s<>]{1,2000})>/y, ([written, address]) => link(address, address) ?? written],
  [/\bhttps?:\/\/[^\s<>"]{0,2000}[\w/=#]/y, ([address]) => link(address, address) ?? address],
];
const MAY_START_A_SPAN = /[\\`*_~![<]|http/g;

export function inline(text) {
  return spans(text, [...STYLES, ...LINKS], 0);
}

function spans(text, rules, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let done = 0;
  for (const { index } of text.matchAll(MAY_START_A_SPAN)) {
    for (const [pattern, draw] of rules) {
      if (index < done) break;
      pattern.lastIndex = index;
      const match = pattern.exec(text);
      if (!match) continue;
      nodes.push(text.slice(done, index), draw(match, depth, rules));
      done = index + match[0].length;
    }
  }
  return [...nodes, text.slice(done)];
}

function styled(tag) {
  return ([, text], depth, rules) => element(tag, {}, spans(text, rules, depth + 1));
}

/** Null unless the browser's own parser finds a whole address of a harmless kind. */
function link(address, label) {
  if (!URL.canParse(address)) return null;
  const { href, protocol } = new URL(address);
  if (!SAFE_PROTOCOLS.includes(protocol)) return null;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
