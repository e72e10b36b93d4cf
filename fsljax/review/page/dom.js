// DOM and text helpers. Class and file names reach the document only as text nodes and properties, never as markup.

export function getElement(id) {
  return document.getElementById(id);
}

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function formatNumber(value) {
  return value.toLocaleString("en");
}

export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}
