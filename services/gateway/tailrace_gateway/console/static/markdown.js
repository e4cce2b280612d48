// Turns the Markdown that models write into elements. HTML stays text, and an image becomes a link.

import { codeBlock, element, table } from "./dom.js";

const MAX_DEPTH = 8;
const FENCE = /^(\s*)(`{3,}|~{3,})\s*([^`\s]*)[^`]*$/;
const HEADING = /^(#{1,6})\s+(.*)$/;
const RULE = /^\s*([-*_])(\s*\1){2,}\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const TABLE_RULE = /^(?=.*-)(?=.*\|)[\s|:-]+$/;
const SAFE_URL = /^(https?:\/\/|mailto:)/i;
// The lengths are bounded, so that a long line of stray marks does not take quadratic time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]|#])/,
    /(?<ticks>`{1,2})(?<code>[^`].{0,2000}?)\k<ticks>/,
    /(?<image>!?)\[(?<label>[^\]\n]{0,500})\]\((?<url>[^\s()]{1,2000})\)/,
    /\*\*(?<strong>[^\s*].{0,1000}?)\*\*/,
    /~~(?<del>\S.{0,1000}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,1000}?)(?<!\s)\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

// Each reader takes its block's lines off the front of `lines`.
function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const made = [];
  while (lines.length) {
    if (lines[0].trim()) made.push((readerFor(lines) ?? readParagraph)(lines, depth));
    else lines.shift();
  }
  return made;
}

function readerFor([line, next = ""]) {
  if (FENCE.test(line)) return readCode;
  if (HEADING.test(line)) return readHeading;
  if (RULE.test(line)) return readRule;
  if (QUOTE.test(line)) return readQuote;
  if (ITEM.test(line)) return readList;
  if (line.includes("|") && TABLE_RULE.test(next)) return readTable;
  return null;
}

function takeWhile(lines, test) {
  const taken = [];
  while (lines.length && test(lines[0])) taken.push(lines.shift());
  return taken;
}

function indentOf(line) {
  return line.length - line.trimStart().length;
}

function dedent(line, width) {
  return line.slice(Math.min(width, indentOf(line)));
}

// A block that is still streaming has no closing fence yet, and runs to the end.
function readCode(lines) {
  const [, indent, fence, language] = FENCE.exec(lines.shift());
  const code = takeWhile(lines, (line) => !line.trim().startsWith(fence));
  lines.shift();
  return codeBlock(code.map((line) => dedent(line, indent.length)).join("\n"), language);
}

function readHeading(lines) {
  const [, marks, text] = HEADING.exec(lines.shift());
  return element(`h${Math.min(6, marks.length + 1)}`, {}, ...inline(text));
}

function readRule(lines) {
  lines.shift();
  return element("hr");
}

function readQuote(lines, depth) {
  const quoted = takeWhile(lines, (line) => QUOTE.test(line));
  const inner = quoted.map((line) => line.replace(QUOTE, ""));
  return element("blockquote", {}, ...blocks(inner, depth + 1));
}

function readList(lines, depth) {
  const isNumbered = (marker) => /\d/.test(marker);
  const [, indent, first] = ITEM.exec(lines[0]);
  const list = isNumbered(first) ? element("ol", { start: parseInt(first) }) : element("ul");
  while (lines.length) {
    const item = ITEM.exec(lines[0]);
    if (!item || isNumbered(item[2]) !== isNumbered(first)) break;
    const width = item[0].length;
    const opening = lines.shift().slice(width);
    const rest = takeWhile(lines, (line) => !line.trim() || indentOf(line) > indent.length);
    const inner = [opening, ...rest.map((line) => dedent(line, width))];
    list.append(element("li", {}, ...blocks(inner, depth + 1)));
  }
  return list;
}

function readTable(lines) {
  const cellsOf = (line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return cells.map((cell) => inline(cell.trim()));
  };
  const [heading, , ...rows] = takeWhile(lines, (line) => line.includes("|"));
  return table(cellsOf(heading), rows.map(cellsOf));
}

function readParagraph(lines) {
  const own = [lines.shift(), ...takeWhile(lines, (line) => line.trim() && !readerFor(lines))];
  return element("p", {}, ...inline(own.join("\n")));
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const made = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    made.push(text.slice(end, match.index), span(match, depth));
    end = match.index + match[0].length;
  }
  return [...made, text.slice(end)];
}

function span(match, depth) {
  const { escaped, code, image, label, url } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (url) {
    if (!SAFE_URL.test(url)) return match[0];
    const link = { href: url, title: url, target: "_blank", rel: "noopener noreferrer" };
    return element("a", link, ...inline(image ? `Image: ${label}` : label || url, depth + 1));
  }
  const tag = ["strong", "del", "em"].find((name) => match.groups[name]);
  return element(tag, {}, ...inline(match.groups[tag], depth + 1));
}
