// Maps key presses and clicks to commands.

import { getElement } from "./dom.js?token=__TOKEN__";
import { NONE_LABEL, store } from "./state.js?token=__TOKEN__";

export function bindInput(context) {
  const { commands } = context;
  const clickHandlers = {
    undo: () => commands.undo(),
    redo: () => commands.redo(),
    finetune: () => commands.toggleFinetuning(),
    csv: () => commands.download("labels.csv"),
    save: () => commands.download("classifier.fsl"),
    copy: () => commands.copyImages(),
    add: () => commands.addClass(),
  };
  for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).addEventListener("click", handler);
  document.addEventListener("keydown", (event) => handleKeyDown(event, context));
  suppressDoubleClicks();
}

// After a click on a button another image moves under the pointer, and a double click's second half would act on it.
function suppressDoubleClicks() {
  let isSuppressing = false;
  const filterClick = (event) => {
    if (event.type === "click" && event.detail <= 1) {
      isSuppressing = Boolean(event.target.closest("button:not(#undo, #redo)"));
    } else if (isSuppressing) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  for (const type of ["click", "dblclick"]) document.addEventListener(type, filterClick, { capture: true });
}

function handleKeyDown(event, context) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if ((key === "Enter" || key === " ") && event.target.closest("button, summary")) {
    if (event.repeat) event.preventDefault();
    return;
  }
  const isInPrompt = event.target.closest("#prompt") || getElement("prompt").open || context.commands.isPromptQueued;
  if (!store.displayed || isInPrompt || event.altKey) return;

  const hasModifier = event.ctrlKey || event.metaKey;
  const navigate = hasModifier ? undefined : getNavigationHandler(key, event.shiftKey, context);
  const runCommand = hasModifier ? getModifiedHandler(key, event.shiftKey, context) : getHandler(key, context);
  if (!navigate && !runCommand) return;
  event.preventDefault();
  if (navigate) context.commands.enqueue(navigate);
  else if (!event.repeat) runCommand(); // a held key must not label further images
}

function getNavigationHandler(key, extendSelection, { selection }) {
  return {
    ArrowLeft: () => selection.moveHorizontally(-1, extendSelection),
    ArrowRight: () => selection.moveHorizontally(1, extendSelection),
    ArrowUp: () => selection.moveVertically(-1, extendSelection),
    ArrowDown: () => selection.moveVertically(1, extendSelection),
    Home: () => selection.moveCursor(0, extendSelection),
    End: () => selection.moveCursor(Infinity, extendSelection),
  }[key];
}

function getModifiedHandler(key, hasShift, { commands }) {
  if (key === "y" || (key === "z" && hasShift)) return () => commands.redo();
  return key === "z" ? () => commands.undo() : undefined;
}

function getHandler(key, { commands, selection, viewer }) {
  const shortcutClass = store.displayed.classes.find(({ shortcut }) => shortcut === key);
  if (shortcutClass) return () => commands.labelTargets(shortcutClass.name);
  return {
    " ": () => commands.enqueue(() => selection.toggleCursor()),
    a: () => commands.enqueue(() => selection.selectGroup()),
    e: () => commands.enqueue(() => viewer.open()),
    Escape: () => commands.enqueue(() => (viewer.isOpen ? viewer.close() : selection.clearSelection())),
    Enter: () => commands.confirmTargets(),
    0: () => commands.labelTargets(NONE_LABEL),
    l: () => commands.labelTargetsByName(),
    n: () => commands.moveToNextUnlabelled(),
    u: () => commands.undo(),
    r: () => commands.redo(),
  }[key];
}
