// The entry point: it connects the modules, and polls the server's state.

import { fetchState } from "./api.js?token=__TOKEN__";
import { createHeading, renderCard } from "./cards.js?token=__TOKEN__";
import { Commands } from "./commands.js?token=__TOKEN__";
import { getElement } from "./dom.js?token=__TOKEN__";
import { Grid } from "./grid.js?token=__TOKEN__";
import { bindInput } from "./input.js?token=__TOKEN__";
import { setErrors, showMessage } from "./notifications.js?token=__TOKEN__";
import { renderChoices, renderGroupList, renderHeader, renderTarget } from "./panels.js?token=__TOKEN__";
import { SelectionController } from "./selection.js?token=__TOKEN__";
import { ReviewState, store } from "./state.js?token=__TOKEN__";
import { Viewer } from "./viewer.js?token=__TOKEN__";

const POLL_INTERVAL_MS = 400;
const IDLE_DELAY_MS = 1200;

const grid = new Grid(getElement("grid"), getElement("canvas"), {
  createHeading: (group) => createHeading(group, context),
  renderCard: (id, element) => renderCard(id, element, context),
});
const selection = new SelectionController(grid, renderSelection);
const viewer = new Viewer(selection);
const commands = new Commands(selection, (json, followImage) => {
  receiveState(json);
  displayLatestState(followImage);
});
const context = { commands, selection, viewer };
let lastInputTime = -Infinity;

function receiveState(json) {
  if (store.latest && json.version < store.latest.version) return; // a newer response has overtaken it
  if (json.notice && json.notice.id !== store.latest?.notice?.id) showMessage(json.notice.text);
  store.latest = new ReviewState(json);
  renderHeader(store.latest);
  setErrors("server", json.problems);
}

function displayLatestState(followImage) {
  store.displayed = store.latest;
  renderGroupList(context);
  renderChoices(context);
  selection.setGroups(store.displayed.groups, followImage);
  getElement("grid").dataset.version = store.displayed.version;
}

function renderSelection() {
  grid.renderCards();
  renderTarget(context);
  viewer.render();
}

// Images must not move while the user is choosing one.
function isUserActive() {
  if (selection.selectedCount || viewer.isOpen || commands.queueLength) return true;
  return grid.cells.length > 0 && performance.now() - lastInputTime < IDLE_DELAY_MS;
}

async function pollState() {
  try {
    const json = await fetchState(store.latest?.version);
    setErrors("connection", []);
    if (json) receiveState(json);
    if (store.displayed !== store.latest && !isUserActive()) displayLatestState(true);
  } catch (error) {
    setErrors("connection", [error.message]);
  }
  setTimeout(pollState, POLL_INTERVAL_MS);
}

function recordInput() {
  lastInputTime = performance.now();
}

for (const type of ["keydown", "pointerdown"]) document.addEventListener(type, recordInput);
for (const type of ["pointermove", "wheel"]) getElement("grid").addEventListener(type, recordInput, { passive: true });
bindInput(context);
pollState();
