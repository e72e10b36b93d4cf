// The modal dialog that asks for a name or a choice.

import { createElement, getElement } from "./dom.js?token=__TOKEN__";

export class Prompt {
  #selection;

  constructor(selection) {
    this.#selection = selection;
  }

  // Resolves when the dialog closes. If the callback of a choice throws, the dialog stays open and shows the error.
  //   input:   { value, suggestions } adds a text field, whose trimmed value the callbacks receive.
  //   choices: [{ text, run }]. Enter activates the first, unless `isCancelDefault`.
  ask({ title, note = "", input = null, choices, isCancelDefault = false }) {
    const dialog = getElement("prompt");
    const field = getElement("name");
    const errorElement = getElement("prompt-error");
    getElement("prompt-title").textContent = title;
    getElement("prompt-note").textContent = note;
    errorElement.textContent = "";
    field.hidden = !input;
    field.value = input?.value ?? "";
    const options = (input?.suggestions ?? []).map((value) => createElement("option", { value }));
    getElement("name-suggestions").replaceChildren(...options);

    return new Promise((resolve) => {
      let isRunning = false;
      const close = () => {
        this.#selection.closeDialog(dialog);
        resolve();
      };
      const runChoice = async (choice) => {
        if (isRunning) return;
        isRunning = true;
        try {
          await choice.run(field.value.trim());
          close();
        } catch (error) {
          errorElement.textContent = error.message;
        }
        isRunning = false;
      };
      const buttons = choices.map((choice) => createElement("button", { onclick: () => runChoice(choice) }, choice.text));
      const cancelButton = createElement("button", { onclick: close }, "Cancel");
      const defaultButton = isCancelDefault ? cancelButton : buttons[0];
      defaultButton.className = "primary";
      getElement("prompt-choices").replaceChildren(...buttons, cancelButton);
      field.onkeydown = (event) => {
        if (event.key !== "Enter" || event.isComposing) return;
        event.preventDefault();
        if (!event.repeat) runChoice(choices[0]);
      };
      // The close event of an earlier prompt can arrive after this one has opened.
      dialog.onclose = () => {
        if (!dialog.open) resolve();
      };
      this.#selection.openDialog(dialog, input ? field : defaultButton);
    });
  }
}
