// Builds elements. A string always becomes a text node, so no text is ever parsed as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function button(label, onclick) {
  return element("button", { type: "button", onclick }, label);
}

export function codeBlock(text, title) {
  const code = element("code", {}, text);
  const copy = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(text);
      copy.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no clipboard, unless it is on loopback.
      getSelection().selectAllChildren(code);
      copy.textContent = "Selected: press Ctrl-C";
    }
  });
  const caption = element("figcaption", {}, element("span", {}, title), copy);
  return element("figure", { className: "code" }, caption, element("pre", { tabIndex: 0 }, code));
}

export function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, ...cell)));
  const head = element("thead", {}, row("th", headings));
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return element("div", { className: "scrolls" }, element("table", {}, head, body));
}
