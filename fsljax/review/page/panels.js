// The header, the list of groups, and the class buttons of the footer and the viewer.

import { createElement, formatCount, formatNumber, getElement } from "./dom.js?token=__TOKEN__";
import { NONE_LABEL, NONE_TITLE, formatLabel, getProposedLabel, store } from "./state.js?token=__TOKEN__";

export function renderHeader(state) {
  const { imageCount, pendingCount, finetuning } = state;
  const readCount = imageCount - pendingCount;
  const parts = [
    pendingCount ? `Reading photos: ${formatNumber(readCount)} of ${formatNumber(imageCount)}` : formatCount(imageCount, "photo"),
    `${formatNumber(state.labelledCount)} labelled by you`,
    `${formatNumber(state.unlabelledCount)} left`,
  ];
  getElement("status").textContent = parts.join(" · ");
  getElement("estimate").textContent = state.estimateText;
  getElement("advice").textContent = state.advice;
  getElement("finetuning").textContent = finetuning ? `Fine-tuning: ${finetuning.percent}%` : state.finetuningText;

  const progress = getElement("progress");
  progress.hidden = !pendingCount && !finetuning;
  if (!progress.hidden) progress.value = finetuning ? finetuning.percent / 100 : readCount / imageCount;

  for (const [id, verb] of [["undo", "Undo"], ["redo", "Redo"]]) {
    getElement(id).disabled = !state[id];
    getElement(id).title = state[id] ? `${verb} ${state[id].description}` : "";
  }
  const finetuneButton = getElement("finetune");
  finetuneButton.disabled = finetuning ? finetuning.isCancelled : !state.isFitted;
  if (!finetuning) finetuneButton.textContent = "Fine-tune";
  else finetuneButton.textContent = finetuning.isCancelled ? "Stopping…" : "Cancel fine-tuning";
  getElement("save").disabled = !state.isFitted;
  for (const id of ["csv", "copy"]) getElement(id).disabled = !state.isFitted || pendingCount > 0;
  getElement("copy").title = `Copy the photos into ${state.outputDirectory}`;
}

export function renderGroupList({ commands, selection }) {
  const { groups, classes } = store.displayed;
  const lockedNames = new Set(classes.filter(({ isLocked }) => isLocked).map(({ name }) => name));
  const items = groups.map((group) => {
    const remainingCount = group.pendingIds.length;
    const jumpButton = createElement("button", {
      className: "jump",
      name: `jump ${group.key}`,
      title: group.title,
      onclick: () => commands.enqueue(() => selection.moveToGroup(group.key)),
    },
    createElement("span", { className: "truncated" }, group.title),
    createElement("span", { className: "count" }, remainingCount ? `${formatNumber(remainingCount)} left` : formatDone(group)));
    const item = createElement("li", { className: group.className === null ? "special" : "" }, jumpButton);
    if (group.className !== null && !lockedNames.has(group.className)) {
      item.append(createElement("button", {
        className: "edit",
        name: `edit ${group.key}`,
        title: "Rename, merge or delete",
        ariaLabel: `Change ${group.className}`,
        onclick: () => commands.editClass(group.className),
      }, "✎"));
    }
    return item;
  });
  selection.replaceChildren(getElement("groups"), items);
}

function formatDone(group) {
  return group.className !== null && group.ids.length ? "✓" : formatNumber(group.ids.length);
}

export function renderChoices({ commands, selection }) {
  const { classes, isFitted } = store.displayed;
  const layout = JSON.stringify([classes, isFitted]);
  const byShortcut = classes.toSorted((first, second) => (first.shortcut ?? 10) - (second.shortcut ?? 10));
  for (const parent of [getElement("choices"), getElement("viewer-choices")]) {
    if (parent.renderedLayout === layout) continue;
    parent.renderedLayout = layout;
    const buttons = byShortcut.map(({ name, shortcut }) => createChoice(shortcut, name, () => commands.labelTargets(name)));
    const nameText = classes.length ? "Other class…" : "Name its class…";
    buttons.push(createChoice("L", nameText, () => commands.labelTargetsByName(), isFitted ? "" : "primary"));
    buttons.push(createChoice("0", NONE_TITLE, () => commands.labelTargets(NONE_LABEL)));
    if (isFitted) buttons.unshift(createChoice("Enter", "Confirm", () => commands.confirmTargets(), "primary confirm"));
    selection.replaceChildren(parent, buttons);
  }
}

// Names what the class buttons apply to, and the class that confirming would save.
export function renderTarget({ selection }) {
  const card = store.displayed.getCard(selection.cursorId);
  const label = card ? getProposedLabel(card) : null;
  getElement("target").textContent = selection.selectedCount ? `${selection.selectedCount} selected` : "This photo";
  getElement("grid").setAttribute("aria-activedescendant", card ? `image-${card.id}` : "");
  const confirmText = getElement("viewer-choices").querySelector(".confirm span");
  if (confirmText) confirmText.textContent = label === null ? "Confirm" : `Confirm as ${formatLabel(label)}`;
}

function createChoice(shortcut, text, onclick, className = "") {
  const button = createElement("button", { name: `${shortcut} ${text}`, title: text, className, onclick });
  if (shortcut) button.append(createElement("kbd", { ariaHidden: true }, shortcut));
  button.append(createElement("span", {}, text));
  return button;
}
