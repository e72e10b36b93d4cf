// The only owner of the cursor, the selection and the keyboard focus. No other module changes any of them.

import { getElement } from "./dom.js?token=__TOKEN__";

export class SelectionController {
  #cursorIndex = 0;
  #selectedIds = new Set();
  #range = null; // while Shift extends the selection: { anchorIndex, baseIds }
  #hasMoved = false;
  #grid;
  #onChange;

  constructor(grid, onChange) {
    this.#grid = grid;
    this.#onChange = onChange;
    this.#installFocusPolicy();
  }

  get cursorId() {
    return this.#grid.cells[this.#cursorIndex]?.id;
  }

  get selectedCount() {
    return this.#selectedIds.size;
  }

  isSelected(id) {
    return this.#selectedIds.has(id);
  }

  // Returns the images that a labelling command applies to: the selection, or else the cursor's image.
  getTargets() {
    const targets = { visibleIds: [], hiddenIds: [] };
    this.#grid.cells.forEach(({ id }, index) => {
      const isTarget = this.selectedCount ? this.isSelected(id) : index === this.#cursorIndex;
      if (isTarget) targets[this.#grid.isVisible(index) ? "visibleIds" : "hiddenIds"].push(id);
    });
    return targets;
  }

  // Lays out new groups, and clears the selection. After a label the cursor keeps its offset in its group, and so
  // reaches the next image. With `followImage` it stays on its image instead, unless the user has never moved it.
  setGroups(groups, followImage) {
    const previousCell = this.#grid.cells[this.#cursorIndex];
    const wasVisible = previousCell && this.#grid.isVisible(this.#cursorIndex);
    this.#grid.setGroups(groups);
    this.#hasMoved ||= !followImage;
    let index = 0;
    if (previousCell && this.#hasMoved) {
      index = followImage ? this.#grid.findIndex(previousCell.id) : -1;
      if (index < 0) index = this.#findSameOffset(previousCell);
    }
    this.#cursorIndex = this.#clampIndex(index);
    const isScrolledOut = wasVisible && this.#grid.cells.length && !this.#grid.isVisible(this.#cursorIndex);
    if (isScrolledOut && !followImage) this.#grid.scrollToCell(this.#cursorIndex);
    this.clearSelection();
  }

  clearSelection() {
    this.#selectedIds.clear();
    this.#range = null;
    this.#onChange();
  }

  moveCursor(index, extendSelection = false) {
    if (!this.#grid.cells.length) return;
    if (extendSelection) this.#range ??= { anchorIndex: this.#cursorIndex, baseIds: [...this.#selectedIds] };
    else this.#range = null;
    this.#cursorIndex = this.#clampIndex(index);
    this.#hasMoved = true;
    if (this.#range) {
      const { anchorIndex, baseIds } = this.#range;
      const start = Math.min(anchorIndex, this.#cursorIndex);
      const end = Math.max(anchorIndex, this.#cursorIndex) + 1;
      this.#selectedIds = new Set([...baseIds, ...this.#grid.cells.slice(start, end).map((cell) => cell.id)]);
    }
    this.#grid.scrollToCell(this.#cursorIndex);
    this.#onChange();
  }

  moveHorizontally(offset, extendSelection) {
    this.moveCursor(this.#cursorIndex + offset, extendSelection);
  }

  moveVertically(direction, extendSelection) {
    if (!this.#grid.cells.length) return;
    this.moveCursor(this.#grid.findVerticalNeighbor(this.#cursorIndex, direction), extendSelection);
  }

  // Searches forwards from the cursor, and wraps around. Returns whether any image satisfies `predicate`.
  moveToNext(predicate) {
    const { cells } = this.#grid;
    for (let offset = 1; offset <= cells.length; offset++) {
      const index = (this.#cursorIndex + offset) % cells.length;
      if (!predicate(cells[index].id)) continue;
      this.#selectedIds.clear();
      this.moveCursor(index);
      return true;
    }
    return false;
  }

  moveToGroup(key) {
    const index = this.#grid.cells.findIndex((cell) => cell.group.key === key);
    if (index >= 0) this.moveCursor(index);
    this.#grid.scrollToGroup(key);
    this.resetFocus();
  }

  // Does not scroll, so that nothing moves under the pointer. Returns whether the image is still in the grid.
  pointAt(id) {
    const index = this.#grid.findIndex(id);
    if (index < 0) return false;
    this.#cursorIndex = index;
    this.#range = null;
    this.#hasMoved = true;
    this.#onChange();
    return true;
  }

  extendTo(id) {
    const index = this.#grid.findIndex(id);
    if (index >= 0) this.moveCursor(index, true);
  }

  revealCursor() {
    this.moveCursor(this.#cursorIndex);
  }

  toggleCursor() {
    const id = this.cursorId;
    if (id !== undefined && !this.#selectedIds.delete(id)) this.#selectedIds.add(id);
    this.#range = null;
    this.#onChange();
  }

  selectGroup() {
    this.#grid.cells[this.#cursorIndex]?.group.ids.forEach((id) => this.#selectedIds.add(id));
    this.#range = null;
    this.#onChange();
  }

  // Gives the focus to the element in which Enter confirms and Space selects.
  resetFocus() {
    if (getElement("prompt").open) return;
    getElement(getElement("viewer").open ? "viewer" : "grid").focus({ preventScroll: true });
  }

  openDialog(dialog, focusTarget = dialog) {
    dialog.showModal();
    focusTarget.focus();
    focusTarget.select?.();
  }

  closeDialog(dialog) {
    dialog.close();
    this.resetFocus();
  }

  // If the focused button is among the replaced children, its successor with the same `name` gets the focus.
  replaceChildren(parent, children) {
    const focusedName = parent.contains(document.activeElement) ? document.activeElement.name : null;
    parent.replaceChildren(...children);
    if (focusedName === null) return;
    const successor = [...parent.querySelectorAll("button")].find((button) => button.name === focusedName);
    if (successor) successor.focus();
    else this.resetFocus();
  }

  // If the group has become too short or is gone, returns the index of the cell that follows it.
  #findSameOffset({ id, group }) {
    const offset = group.ids.indexOf(id);
    const start = this.#grid.cells.findIndex((cell) => cell.group.key === group.key);
    if (start < 0) return this.#cursorIndex - offset;
    return start + Math.min(offset, this.#grid.cells[start].group.ids.length);
  }

  #clampIndex(index) {
    return Math.max(0, Math.min(index, this.#grid.cells.length - 1));
  }

  // A clicked button must not keep the focus, or the next Enter or Space would activate it again. One that was reached
  // with Tab keeps it, as keyboard users expect.
  #installFocusPolicy() {
    document.addEventListener("mousedown", (event) => {
      if (!event.target.closest("button, summary") || event.target.closest("#prompt")) return;
      event.preventDefault();
      this.resetFocus();
    });
    for (const dialog of document.querySelectorAll("dialog")) {
      dialog.addEventListener("close", () => this.resetFocus());
    }
    this.resetFocus();
  }
}
