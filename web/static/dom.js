// Builds elements. Strings always become text nodes, so no name or label is ever read as markup.

const SVG = "http://www.w3.org/2000/svg";
const SERIES_COLOURS = 6;

export const byId = (id) => document.getElementById(id);

/** html("p.quiet", "text", child, …). Children that are null or false are left out. */
export function html(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.flat().filter(Boolean));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

export function styled(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
  return element;
}

/** Replaces only the children that differ, so that text which is being selected stays. */
export function fill(parent, ...children) {
  const wanted = children.flat().filter(Boolean);
  wanted.forEach((child, index) => {
    const present = parent.childNodes[index];
    if (!present) parent.append(child);
    else if (!present.isEqualNode(child)) {
      const isSameShell = present.cloneNode().isEqualNode(child.cloneNode());
      if (isSameShell) fill(present, [...child.childNodes]);
      else present.replaceWith(child);
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Each board and each model keeps its colour for as long as the page is open. */
function palette(prefix) {
  const names = [];
  return (name) => {
    if (!names.includes(name)) names.push(name);
    return `var(--${prefix}-${names.indexOf(name) % SERIES_COLOURS})`;
  };
}
export const boardColour = palette("board");
export const modelColour = palette("model");

export const dot = (colour) => styled(html("i.dot"), { background: colour });

export const percent = (ratio) => `${(100 * ratio).toFixed(2)}%`;

export const figure = (value) => (value == null ? "–" : value.toFixed(value >= 20 ? 0 : 1));

export function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return `${Math.round(seconds / 3600)} h`;
}

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** The daemon's messages put commands and keys between backticks. */
export const withCode = (text) =>
  text.split("`").map((part, index) => (index % 2 ? html("code", part) : part));
