// A mark is a decision that the reader has made and the dataset does not have yet.
// Marks are kept in localStorage, so that they survive a reload.

const STORAGE_KEY = `stainops marks ${location.pathname}`;
// A spreadsheet would run such a cell as a formula. `stainops review` removes the apostrophe again.
const NEEDS_APOSTROPHE = /^[=+\-@'\s]/;

class Marks extends EventTarget {
  #slides;
  #marks = new Map();
  areStored = true;

  constructor(slides) {
    super();
    this.#slides = slides;
    this.#load();
    this.#store();
    addEventListener("storage", () => this.#load()); // The report may be open in another tab too.
    addEventListener("beforeunload", event => !this.areStored && this.unsaved && event.preventDefault());
  }

  get size() {
    return this.#marks.size;
  }

  get unsaved() {
    return [...this.#marks.values()].filter(mark => !mark.saved).length;
  }

  has(slide) {
    return this.#marks.has(slide.id);
  }

  /** Return a slide's decision and note: as marked here, or else as the dataset has them. */
  of(slide) {
    const { decision = "undecided", note = "" } = this.#marks.get(slide.id) ?? slide;
    return { decision, note };
  }

  set(slide, change) {
    // `over` is what the dataset said of the slide when the mark was made.
    const mark = { ...this.of(slide), ...change, over: datasetDecision(slide) };
    if (isApplied(mark, slide)) this.#marks.delete(slide.id);
    else this.#marks.set(slide.id, mark);
    this.#store();
  }

  discard() {
    this.#marks.clear();
    this.#store();
  }

  /** Download the table that `stainops review` applies. */
  save() {
    const rows = [...this.#marks].map(([id, mark]) => [id, mark.decision, mark.note.trim()].map(csvCell));
    const lines = [["slide", "decision", "note"], ...rows].map(row => `${row.join(",")}\r\n`);
    const table = new Blob(["\ufeff", ...lines], { type: "text/csv" }); // Excel reads UTF-8 only after a BOM.
    const link = { href: URL.createObjectURL(table), download: "decisions.csv" };
    Object.assign(document.createElement("a"), link).click();
    for (const mark of this.#marks.values()) mark.saved = true;
    this.#store();
  }

  #load() {
    try {
      const stored = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? [];
      const found = stored.map(([id, mark]) => [this.#findSlide(id), mark]);
      const pending = found.filter(([slide, mark]) => slide && isPending(mark, slide));
      this.#marks = new Map(pending.map(([slide, mark]) => [slide.id, mark]));
    } catch {
      this.areStored = false;
    }
    this.dispatchEvent(new Event("change"));
  }

  /** Find a slide by its present or a former ID, as a run may have renamed it since it was marked. */
  #findSlide(id) {
    return this.#slides.get(id) ?? [...this.#slides.values()].find(slide => slide.formerIds?.includes(id));
  }

  #store() {
    try {
      if (this.size) localStorage.setItem(STORAGE_KEY, JSON.stringify([...this.#marks]));
      else localStorage.removeItem(STORAGE_KEY);
    } catch {
      this.areStored = false;
    }
    this.dispatchEvent(new Event("change"));
  }
}

function datasetDecision({ decision, note, decided }) {
  return JSON.stringify([decision, note, decided]);
}

function isApplied(mark, { decision = "undecided", note = "" }) {
  return mark.decision === decision && mark.note.trim() === note;
}

/**
 * Return whether a mark still has to be applied. A saved mark is dropped once the dataset has a
 * newer decision, because saving it again would undo that decision.
 */
function isPending(mark, slide) {
  return !isApplied(mark, slide) && !(mark.saved && mark.over !== datasetDecision(slide));
}

function csvCell(text) {
  return `"${NEEDS_APOSTROPHE.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
}
