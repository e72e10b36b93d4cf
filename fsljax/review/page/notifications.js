// The acknowledgement line in the footer and the viewer, and the error bar.

import { createElement, getElement } from "./dom.js?token=__TOKEN__";

const errorsBySource = { connection: [], command: [], server: [] };
const dismissedErrors = new Set(); // each stays hidden for as long as its source keeps reporting it

export function showMessage(text) {
  for (const id of ["message", "viewer-message"]) getElement(id).textContent = text;
}

// Replaces the errors from `source`, which is a key of `errorsBySource`.
export function setErrors(source, texts) {
  if (JSON.stringify(texts) === JSON.stringify(errorsBySource[source])) return;
  for (const text of errorsBySource[source]) {
    if (!texts.includes(text)) dismissedErrors.delete(text);
  }
  errorsBySource[source] = texts;
  renderErrors();
}

function listVisibleErrors() {
  return [...new Set(Object.values(errorsBySource).flat())].filter((text) => !dismissedErrors.has(text));
}

function renderErrors() {
  const texts = listVisibleErrors();
  getElement("error-list").replaceChildren(...texts.map((text) => createElement("p", {}, text)));
  getElement("errors").hidden = !texts.length;
}

getElement("dismiss").addEventListener("click", () => {
  listVisibleErrors().forEach((text) => dismissedErrors.add(text));
  renderErrors();
});
