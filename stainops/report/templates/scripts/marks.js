// The reader's decisions that the dataset does not have yet. The browser keeps them across reloads.

const KEPT_UNDER = `stainops marks ${location.pathname}`;
// A spreadsheet takes a cell that starts so for a formula. `stainops review` removes the guard again.
const NEEDS_GUARD = /^[=+\-@'\s]/;

class Marks extends EventTarget {
  #slides;
  #marks = new Map();
  areKept = true;

  constructor(slides) {
    super();
    this.#slides = slides;
    this.#load();
    this.#store();
    addEventListener("storage", () => this.#load()); // the same report in another tab
    addEventListener("beforeunload", event => !this.areKept && this.unsaved && event.preventDefault());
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

  /** A slide's decision and note: as marked here, or else as the dataset has them. */
  of(slide) {
    const { decision = "undecided", note = "" } = this.#marks.get(slide.id) ?? slide;
    return { decision, note };
  }

  set(slide, change) {
    const mark = { ...this.of(slide), ...change, over: recorded(slide) };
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
    const table = new Blob(["\ufeff", ...lines], { type: "text/csv" }); // Excel reads UTF-8 only after a BOM
    const link = { href: URL.createObjectURL(table), download: "decisions.csv" };
    Object.assign(document.createElement("a"), link).click();
    for (const mark of this.#marks.values()) mark.saved = true;
    this.#store();
  }

  #load() {
    try {
      const kept = JSON.parse(localStorage.getItem(KEPT_UNDER)) ?? [];
      const found = kept.map(([id, mark]) => [this.#named(id), mark]);
      const pending = found.filter(([slide, mark]) => slide && isPending(mark, slide));
      this.#marks = new Map(pending.map(([slide, mark]) => [slide.id, mark]));
    } catch {
      this.areKept = false;
    }
    this.dispatchEvent(new Event("change"));
  }

  /** A run may have renamed a slide since it was marked. */
  #named(id) {
    return this.#slides.get(id) ?? [...this.#slides.values()].find(slide => slide.formerIds?.includes(id));
  }

  #store() {
    try {
      if (this.size) localStorage.setItem(KEPT_UNDER, JSON.stringify([...this.#marks]));
      else localStorage.removeItem(KEPT_UNDER);
    } catch {
      this.areKept = false;
    }
    this.dispatchEvent(new Event("change"));
  }
}

function recorded({ decision, note, decided }) {
  return JSON.stringify([decision, note, decided]);
}

function isApplied(mark, { decision = "undecided", note = "" }) {
  return mark.decision === decision && mark.note.trim() === note;
}

/** A saved mark gives way to a later decision, or saving again would undo that. */
function isPending(mark, slide) {
  return !isApplied(mark, slide) && !(mark.saved && mark.over !== recorded(slide));
}

function csvCell(text) {
  return `"${NEEDS_GUARD.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
}
