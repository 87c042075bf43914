// Helpers that build every element. A string always becomes a text node, so data is never parsed as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child !== false));
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const byId = (id) => document.getElementById(id);

function formatNumber(value) {
  if (value === null) return "–";
  const size = Math.abs(value);
  const isExtreme = size >= 1e6 || (size > 0 && size < 1e-3);
  return isExtreme ? Number(value.toPrecision(3)).toExponential() : String(Number(value.toPrecision(4)));
}

/** Return the index of the entry of `steps` that is nearest to `step`. */
function nearest(steps, step) {
  return steps.reduce((best, each, at) => (Math.abs(each - step) < Math.abs(steps[best] - step) ? at : best), 0);
}
