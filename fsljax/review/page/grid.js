// A virtualised grid of groups of cards: only the cards near the viewport exist in the document.

const GAP = 10;
const MIN_CARD_WIDTH = 170;
const IMAGE_ASPECT_RATIO = 4 / 3;
const MIN_IMAGE_HEIGHT = 60;
const CAPTION_HEIGHT = 58;
const HEADING_HEIGHT = 58;
const OVERSCAN = 400;

export class Grid {
  cells = []; // { id, group, column, top } for each card, in reading order
  #groups = [];
  #groupTops = new Map();
  #cardElements = new Map();
  #headingElements = [];
  #cardWidth = 0;
  #cardHeight = 0;
  #scroller;
  #canvas;
  #renderer;

  // `renderer.createHeading(group)` returns an element. So does `renderer.renderCard(id, element)`, which updates
  // `element` if there is one.
  constructor(scroller, canvas, renderer) {
    this.#scroller = scroller;
    this.#canvas = canvas;
    this.#renderer = renderer;
    scroller.addEventListener("scroll", () => this.renderCards());
    new ResizeObserver(() => {
      this.#computeLayout();
      this.renderCards();
    }).observe(scroller);
  }

  setGroups(groups) {
    this.#groups = groups;
    this.#headingElements.forEach((element) => element.remove());
    this.#headingElements = groups.map((group) => this.#canvas.appendChild(this.#renderer.createHeading(group)));
    this.#computeLayout();
  }

  renderCards() {
    const minTop = this.#scroller.scrollTop - this.#cardHeight - OVERSCAN;
    const maxTop = this.#scroller.scrollTop + this.#scroller.clientHeight + OVERSCAN;
    const unusedElements = this.#cardElements;
    this.#cardElements = new Map();
    for (const { id, column, top } of this.cells) {
      if (top < minTop || top > maxTop) continue;
      const element = this.#renderer.renderCard(id, unusedElements.get(id));
      if (!unusedElements.delete(id)) this.#canvas.append(element);
      element.style.width = `${this.#cardWidth}px`;
      element.style.height = `${this.#cardHeight}px`;
      element.style.translate = `${column * (this.#cardWidth + GAP)}px ${top}px`;
      this.#cardElements.set(id, element);
    }
    for (const element of unusedElements.values()) {
      element.querySelector("img").removeAttribute("src"); // cancels a pending request
      element.remove();
    }
  }

  findIndex(id) {
    return this.cells.findIndex((cell) => cell.id === id);
  }

  // Returns the index of the nearest cell in the row above (`direction` -1) or below (1).
  findVerticalNeighbor(index, direction) {
    const origin = this.cells[index];
    const getDistance = (candidate) => Math.abs(this.cells[candidate].column - origin.column);
    let nearest = index;
    for (let candidate = index + direction; this.cells[candidate]; candidate += direction) {
      const { top } = this.cells[candidate];
      if (top === origin.top) continue;
      if (nearest !== index && top !== this.cells[nearest].top) break;
      if (nearest === index || getDistance(candidate) < getDistance(nearest)) nearest = candidate;
    }
    return nearest;
  }

  isVisible(index) {
    const offset = this.cells[index].top - this.#scroller.scrollTop;
    return offset > -this.#cardHeight / 2 && offset < this.#scroller.clientHeight - this.#cardHeight / 4;
  }

  scrollToCell(index) {
    const { top } = this.cells[index];
    const minScrollTop = top + this.#cardHeight + GAP - this.#scroller.clientHeight;
    this.#scroller.scrollTop = Math.max(minScrollTop, Math.min(this.#scroller.scrollTop, top - HEADING_HEIGHT));
  }

  scrollToGroup(key) {
    this.#scroller.scrollTop = this.#groupTops.get(key) ?? this.#scroller.scrollTop;
  }

  #computeLayout() {
    const width = this.#canvas.clientWidth + GAP;
    const columnCount = Math.max(1, Math.floor(width / (MIN_CARD_WIDTH + GAP)));
    this.#cardWidth = width / columnCount - GAP;
    // In a short window the image shrinks, so that a heading and a whole card fit.
    const availableHeight = this.#scroller.clientHeight - HEADING_HEIGHT - CAPTION_HEIGHT - GAP;
    const imageHeight = Math.min(Math.round(this.#cardWidth / IMAGE_ASPECT_RATIO), availableHeight);
    this.#cardHeight = Math.max(imageHeight, MIN_IMAGE_HEIGHT) + CAPTION_HEIGHT;

    const rowHeight = this.#cardHeight + GAP;
    let groupTop = 0;
    this.cells = [];
    this.#groups.forEach((group, groupIndex) => {
      this.#groupTops.set(group.key, groupTop);
      this.#headingElements[groupIndex].style.translate = `0 ${groupTop}px`;
      group.ids.forEach((id, index) => {
        const top = groupTop + HEADING_HEIGHT + Math.floor(index / columnCount) * rowHeight;
        this.cells.push({ id, group, column: index % columnCount, top });
      });
      groupTop += HEADING_HEIGHT + Math.ceil(group.ids.length / columnCount) * rowHeight;
    });
    this.#canvas.style.height = `${groupTop + GAP}px`;
  }
}
