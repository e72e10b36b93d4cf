// What the user can do. Commands run in sequence, so that a fast second key press acts on the result of the first.

import { ConnectionError, StaleRequestError, downloadFile, fetchState, postCommand } from "./api.js?token=__TOKEN__";
import { formatCount, getElement } from "./dom.js?token=__TOKEN__";
import { setErrors, showMessage } from "./notifications.js?token=__TOKEN__";
import { Prompt } from "./prompt.js?token=__TOKEN__";
import { getProposedLabel, store } from "./state.js?token=__TOKEN__";

export class Commands {
  queueLength = 0;
  isPromptQueued = false; // keys typed meanwhile are meant for the prompt, and must not run commands
  #queue = Promise.resolve();
  #selection;
  #prompt;
  #displayState;

  // `displayState(json, followImage)` renders a state from the server.
  constructor(selection, displayState) {
    this.#selection = selection;
    this.#prompt = new Prompt(selection);
    this.#displayState = displayState;
  }

  enqueue(task) {
    this.queueLength++;
    this.#queue = this.#queue.then(task).catch(reportError).finally(() => this.queueLength--);
  }

  labelTargets(label) {
    this.enqueue(() => this.#withTargets((cards) => this.#sendLabels(cards, () => label)));
  }

  confirmTargets() {
    this.enqueue(() => this.#withTargets((cards) => this.#sendLabels(cards, getProposedLabel)));
  }

  labelTargetsByName() {
    this.#enqueuePrompt(async () => {
      let targets = [];
      await this.#withTargets((cards) => (targets = cards));
      if (targets.length) await this.#askForLabel(targets);
    });
  }

  // `card` is as it was rendered, so that the server can detect a stale label.
  labelCard(card, label) {
    this.enqueue(() => {
      this.#selection.pointAt(card.id);
      return this.#sendLabels([card], () => label);
    });
  }

  labelCardByName(card) {
    this.#enqueuePrompt(() => {
      this.#selection.pointAt(card.id);
      return this.#askForLabel([card]);
    });
  }

  confirmCards(cards) {
    this.enqueue(() => this.#sendLabels(cards, getProposedLabel));
  }

  moveToNextUnlabelled() {
    this.enqueue(() => {
      const isUnlabelled = (id) => {
        const card = store.displayed.getCard(id);
        return card.can_label && card.label === null;
      };
      if (!this.#selection.moveToNext(isUnlabelled)) showMessage("No photo is waiting for a label.");
    });
  }

  undo() {
    this.enqueue(() => this.#send("undo", { transaction_id: store.latest.undo?.id ?? null }));
  }

  redo() {
    this.enqueue(() => this.#send("redo", { transaction_id: store.latest.redo?.id ?? null }));
  }

  toggleFinetuning() {
    const name = store.latest.finetuning ? "cancel_finetuning" : "finetune";
    this.enqueue(() => this.#send(name, {}, true));
  }

  addClass() {
    const choices = [{ text: "Add", run: (name) => this.#send("add_class", { name }, true) }];
    this.#enqueuePrompt(() => this.#prompt.ask({ title: "New class", input: {}, choices }));
  }

  editClass(name) {
    const otherNames = listClassNames().filter((other) => other !== name);
    const rename = (text) => this.#send("rename_class", { name, new_name: text }, true);
    let nextPrompt = null;
    const choices = [{ text: "Rename", run: rename }];
    if (otherNames.length) {
      choices.push({ text: "Merge into…", run: () => (nextPrompt = this.#describeMergePrompt(name, otherNames)) });
    }
    choices.push({ text: "Delete class", run: () => this.#send("delete_class", { name }, true) });
    this.#enqueuePrompt(async () => {
      const note = "Merging and deleting lose no file, and can be undone.";
      await this.#prompt.ask({ title: `Change “${name}”`, note, input: { value: name }, choices });
      if (nextPrompt) await this.#prompt.ask(nextPrompt);
    });
  }

  copyImages() {
    this.#startExport("Copying…", async () => (await postCommand("copy")).message);
  }

  download(name) {
    this.#startExport(`Preparing ${name}…`, async () => {
      await downloadFile(name);
      return `Downloaded ${name}.`;
    });
  }

  // An export starts after the queued commands, and does not delay later ones.
  #startExport(progressMessage, run) {
    this.enqueue(() => {
      setErrors("command", []);
      showMessage(progressMessage);
      run().then(showMessage, reportError);
    });
  }

  #enqueuePrompt(task) {
    this.isPromptQueued = true;
    this.enqueue(() => {
      this.isPromptQueued = false;
      return task();
    });
  }

  #describeMergePrompt(name, targetNames) {
    const choices = targetNames.map((targetName) => ({
      text: targetName,
      run: () => this.#send("merge_class", { name, target_name: targetName }, true),
    }));
    return { title: `Merge “${name}” into which class?`, choices, isCancelDefault: true };
  }

  #askForLabel(cards) {
    const suggestions = listClassNames();
    const run = (text) => {
      const label = suggestions.find((name) => name.toLowerCase() === text.toLowerCase()) ?? text;
      return this.#sendLabels(cards, () => label, true);
    };
    const title = `Class of ${formatCount(cards.length, "photo")}`;
    return this.#prompt.ask({ title, input: { suggestions }, choices: [{ text: "Label", run }] });
  }

  // Calls `use(cards)` with the images to label. One that is out of view is included only with the user's consent.
  async #withTargets(use) {
    const useIds = (ids) => use(ids.map((id) => store.displayed.getCard(id)).filter((card) => card?.can_label));
    if (getElement("viewer").open) return useIds([this.#selection.cursorId]);
    const { visibleIds, hiddenIds } = this.#selection.getTargets();
    if (!hiddenIds.length) return useIds(visibleIds);
    if (!this.#selection.selectedCount) {
      this.#selection.revealCursor();
      return showMessage("Nothing was labelled, because this photo was out of view. Try again now that you see it.");
    }
    const allIds = [...visibleIds, ...hiddenIds];
    const choices = [{ text: `Label all ${allIds.length}`, run: () => useIds(allIds) }];
    if (visibleIds.length) choices.unshift({ text: `Only the ${visibleIds.length} in view`, run: () => useIds(visibleIds) });
    const title = `${formatCount(hiddenIds.length, "selected photo")} ${hiddenIds.length === 1 ? "is" : "are"} out of view`;
    return this.#prompt.ask({ title, choices, isCancelDefault: !visibleIds.length });
  }

  async #sendLabels(cards, getLabel, createClass = false) {
    const labels = cards.map((card) => [card.id, getLabel(card), card.label]).filter(([, label]) => label !== null);
    if (!labels.length) return showMessage("Nothing was labelled. Choose a photo, and then its class.");
    if (labels.length > 1) showMessage(`Saving ${formatCount(labels.length, "label")}…`);
    return this.#send("label", { labels, create_class: createClass });
  }

  async #send(name, parameters, followImage = false) {
    setErrors("command", []);
    try {
      const json = await postCommand(name, parameters);
      this.#displayState(json, followImage);
      showMessage(json.message);
    } catch (error) {
      showMessage("");
      if (error instanceof StaleRequestError) this.#displayState(await fetchState(), true);
      throw error;
    }
  }
}

function listClassNames() {
  return store.displayed.classes.map(({ name }) => name);
}

function reportError(error) {
  showMessage(getElement("viewer").open ? error.message : ""); // the viewer covers the error bar
  setErrors(error instanceof ConnectionError ? "connection" : "command", [error.message]);
}
