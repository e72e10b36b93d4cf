// The dialog that shows the cursor's image enlarged, beside its nearest examples.

import { buildUrl, fetchNearestExamples } from "./api.js?token=__TOKEN__";
import { formatCaption } from "./cards.js?token=__TOKEN__";
import { createElement, getElement } from "./dom.js?token=__TOKEN__";
import { showMessage } from "./notifications.js?token=__TOKEN__";
import { store } from "./state.js?token=__TOKEN__";

export class Viewer {
  #dialog = getElement("viewer");
  #selection;

  constructor(selection) {
    this.#selection = selection;
    getElement("viewer-close").addEventListener("click", () => this.close());
  }

  get isOpen() {
    return this.#dialog.open;
  }

  open() {
    if (this.isOpen || !store.displayed.getCard(this.#selection.cursorId)?.can_label) return;
    showMessage(""); // it would seem to describe this image
    this.#selection.openDialog(this.#dialog);
    this.render();
  }

  close() {
    this.#selection.closeDialog(this.#dialog);
  }

  async render() {
    if (!this.isOpen) return;
    const card = store.displayed.getCard(this.#selection.cursorId);
    if (!card) {
      this.close();
      return;
    }
    const titleParts = new Set([card.name, formatCaption(card), card.badge, card.error].filter(Boolean));
    getElement("viewer-title").textContent = [...titleParts].join(" · ");
    const image = getElement("enlarged");
    const url = buildUrl(`image/${card.id}`, { large: "" });
    if (image.getAttribute("src") !== url) {
      image.removeAttribute("src"); // the previous image would stay visible until this one has loaded
      image.src = url;
      getElement("nearest").replaceChildren();
    }

    const examples = await fetchNearestExamples(card.id).catch(() => []);
    if (card.id !== this.#selection.cursorId) return;
    const figures = examples.map(({ id, label }) => createElement("figure", {},
      createElement("img", { src: buildUrl(`image/${id}`), alt: "" }),
      createElement("figcaption", { className: "truncated" }, label)));
    if (!figures.length) figures.push(createElement("p", { className: "note" }, "There are none yet."));
    getElement("nearest").replaceChildren(...figures);
  }
}
