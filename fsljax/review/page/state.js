// The server's state. `store.latest` drives the header. `store.displayed` drives the grid, and can be older.

export const NONE_LABEL = "_none";
export const NONE_TITLE = "None of them";

export const store = { latest: null, displayed: null };

export class ReviewState {
  #rowIndices;

  constructor(json) {
    Object.assign(this, json);
    this.#rowIndices = new Map(json.cards.id.map((id, index) => [id, index]));
  }

  // Returns an object with the fields of `Card` in groups.py, or undefined.
  getCard(id) {
    const index = this.#rowIndices.get(id);
    if (index === undefined) return undefined;
    return Object.fromEntries(Object.entries(this.cards).map(([field, column]) => [field, column[index]]));
  }
}

// The label that confirming `card` saves, or null.
export function getProposedLabel(card) {
  return card.label ?? card.predicted;
}

export function formatLabel(label) {
  return label === NONE_LABEL ? NONE_TITLE : label;
}
