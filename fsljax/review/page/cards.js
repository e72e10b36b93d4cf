// The elements in the grid: group headings and image cards.

import { buildUrl } from "./api.js?token=__TOKEN__";
import { createElement, formatNumber } from "./dom.js?token=__TOKEN__";
import { formatLabel, getProposedLabel, store } from "./state.js?token=__TOKEN__";

export function formatCaption(card) {
  if (card.label !== null) return `✓ ${formatLabel(card.label)}`;
  return card.predicted === null ? card.name : `${card.percent}% ${card.predicted}`;
}

export function createHeading(group, { commands }) {
  const total = formatNumber(group.ids.length);
  const progress = group.pendingIds.length ? `${formatNumber(group.pendingIds.length)} of ${total} left` : total;
  const title = createElement("h2", {},
    createElement("span", { className: "truncated" }, group.title),
    createElement("span", { className: "count" }, progress));
  const note = createElement("p", { className: "note truncated", title: group.note }, group.note);
  const heading = createElement("div", { className: "group" }, title, note);
  heading.dataset.key = group.key;

  const state = store.displayed;
  if (state.isFitted && group.pendingIds.length && getProposedLabel(state.getCard(group.pendingIds[0])) !== null) {
    heading.append(createElement("button", {
      tabIndex: -1,
      title: "Accept the class shown on each of these photos",
      onclick: () => commands.confirmCards(group.pendingIds.map((id) => state.getCard(id))),
    }, group.pendingIds.length === 1 ? "Confirm" : `Confirm all ${formatNumber(group.pendingIds.length)}`));
  }
  return heading;
}

export function renderCard(id, existingElement, context) {
  const element = existingElement ?? createCard(id, context);
  element.classList.toggle("current", id === context.selection.cursorId);
  element.ariaSelected = context.selection.isSelected(id);
  if (element.renderedState === store.displayed) return element;
  element.renderedState = store.displayed;

  // Replacing a button between mousedown and mouseup would lose the click.
  const card = store.displayed.getCard(id);
  const serializedCard = JSON.stringify(card);
  if (element.serializedCard === serializedCard) return element;
  element.serializedCard = serializedCard;

  const caption = element.querySelector(".caption");
  caption.textContent = formatCaption(card);
  caption.classList.toggle("labelled", card.label !== null);
  element.querySelector(".badge").textContent = card.badge;
  element.querySelector(".actions").replaceChildren(...createLabelButtons(card, context));
  element.title = card.error || card.name;
  element.ariaLabel = `${card.name}: ${caption.textContent} ${card.badge}`.trim();
  return element;
}

function createCard(id, { commands, selection, viewer }) {
  const enlarge = () => commands.enqueue(() => selection.pointAt(id) && viewer.open());
  const onclick = (event) => {
    if (event.target.closest("button")) return;
    commands.enqueue(() => {
      if (event.shiftKey) selection.extendTo(id);
      else if (selection.pointAt(id)) selection.toggleCursor();
    });
  };
  return createElement("div", { id: `image-${id}`, className: "card", role: "option", onclick },
    createElement("img", { src: buildUrl(`image/${id}`), alt: "", draggable: false, ondblclick: enlarge }),
    createElement("div", { className: "caption truncated", dir: "auto" }),
    createElement("div", { className: "actions" }),
    createElement("span", { className: "badge truncated" }),
    createButton("⤢", "Enlarge", enlarge, "enlarge"));
}

function createLabelButtons(card, { commands }) {
  if (!card.can_label) return [];
  const createLabelButton = (text, label, className) =>
    createButton(text, `Label as ${formatLabel(label)}`, () => commands.labelCard(card, label), className);
  const buttons = [];
  const proposedLabel = getProposedLabel(card);
  const isPending = card.label === null || (card.badge && card.alternative);
  const confirmText = card.label === null ? "✓" : "Keep";
  if (proposedLabel !== null && isPending) buttons.push(createLabelButton(confirmText, proposedLabel, "confirm"));
  if (card.alternative !== null) buttons.push(createLabelButton(`→ ${card.alternative}`, card.alternative, ""));
  else buttons.push(createButton("Name…", "Name its class", () => commands.labelCardByName(card), ""));
  return buttons;
}

function createButton(text, description, onclick, className) {
  return createElement("button", { className, title: description, ariaLabel: description, tabIndex: -1, onclick }, text);
}
