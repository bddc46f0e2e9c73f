// A mark is a change that the reviewer has made to a slide's decision or note, and that the dataset lacks.
// The decision and the note are marked separately, so that a saved file says nothing of the one that was
// not touched. Each mark has:
//
//   value    what the reviewer wants now
//   over     what the dataset has
//   decided  the date of the dataset's decision, which shows that one was made even if it was withdrawn again
//   saved    the values that saved files hold, oldest first
//   file     the name of the last such file
//   report   when the report that saved that file was written
//
// A mark that is undone after it was saved stays, with the dataset's value, so that later files withdraw it.
// Each slide's marks have their own key in localStorage, so a tab never writes over the slides of another.

const BLANKS = { decision: "undecided", note: "" };
const STORAGE_KEY = `stainops marks ${location.pathname}`;
// A spreadsheet would run such a cell as a formula. `stainops review` removes the apostrophe again.
const NEEDS_APOSTROPHE = /^[=+\-@'\s]/;

class Marks extends EventTarget {
  #marks = new Map(); // from a slide's ID to its marks, by field
  areStored = true;

  constructor(slides) {
    super();
    this.#useStorage(splitOldMarks);
    this.#read();
    // The dataset may have changed since the marks were made: slides are renamed, forgotten or decided.
    for (const [id, marks] of [...this.#marks]) {
      const slide = slides.get(id) ?? [...slides.values()].find(each => each.formerIds?.includes(id));
      if (slide?.id !== id) this.#write(id, {});
      if (slide) this.#write(slide.id, mapMarks(marks, (mark, field) => stillPending(mark, slide, field)));
    }
    // The report may be open in another tab too. Some browsers send no storage event to a page on disk.
    for (const name of ["storage", "focus", "visibilitychange"]) addEventListener(name, () => this.#update(() => {}));
    addEventListener("beforeunload", event => !this.areStored && this.unsaved && event.preventDefault());
  }

  /** The number of slides that have a mark. */
  get size() {
    return this.#marks.size;
  }

  /** The number of slides with a mark that the last saved file lacks. */
  get unsaved() {
    return [...this.#marks.values()].filter(marks => !Object.values(marks).every(isSaved)).length;
  }

  /** The name of the last saved file. Names end in the time, so they sort by age. */
  get file() {
    return [...this.#marks.values()].flatMap(Object.values).map(mark => mark.file ?? "").sort().at(-1) ?? "";
  }

  has(slide) {
    return this.#marks.has(slide.id);
  }

  /** Return a slide's decision and note: as marked here, or else as the dataset has them. */
  of(slide) {
    const value = field => this.#marks.get(slide.id)?.[field]?.value ?? inDataset(slide, field);
    return { decision: value("decision"), note: value("note") };
  }

  set(slide, field, value) {
    this.#update(() => {
      const marks = this.#marks.get(slide.id) ?? {};
      const mark = { over: inDataset(slide, field), decided: slide.decided, saved: [], ...marks[field], value };
      this.#write(slide.id, { ...marks, [field]: (value !== mark.over || mark.saved.length > 0) && mark });
    });
  }

  /** Go back to the marks of the last saved file. */
  discardUnsaved() {
    this.#update(() => this.#changeAll(mark => mark.saved.length > 0 && { ...mark, value: mark.saved.at(-1) }));
  }

  /** Take the saved marks off the page, so that later files say nothing of them. */
  clearSaved() {
    this.#update(() => this.#changeAll(mark => !isSaved(mark) && mark));
  }

  /** Download the table that `stainops review` applies. */
  save() {
    this.#update(() => {
      if (!this.size) return;
      const file = newFileName(this.file), report = CATALOGUE.written;
      const link = { href: URL.createObjectURL(decisionTable(this.#marks)), download: file };
      Object.assign(document.createElement("a"), link).click();
      this.#changeAll(mark => ({ ...mark, file, report, saved: isSaved(mark) ? mark.saved : [...mark.saved, mark.value] }));
    });
  }

  /** Make a change, starting from what other tabs have stored, and tell the page. */
  #update(change) {
    this.#read();
    change();
    this.dispatchEvent(new Event("change"));
  }

  #changeAll(change) {
    for (const [id, marks] of [...this.#marks]) this.#write(id, mapMarks(marks, change));
  }

  #read() {
    this.#useStorage(() => {
      const prefix = `${STORAGE_KEY} `, keys = Object.keys(localStorage).filter(key => key.startsWith(prefix)).sort();
      this.#marks = new Map(keys.map(key => [key.slice(prefix.length), JSON.parse(localStorage.getItem(key)) ?? {}]));
    });
  }

  /** Replace a slide's marks. A field whose mark is false is left out. */
  #write(id, marks) {
    const kept = Object.fromEntries(Object.entries(marks).filter(([, mark]) => mark)), key = `${STORAGE_KEY} ${id}`;
    if (Object.keys(kept).length) this.#marks.set(id, kept);
    else this.#marks.delete(id);
    this.#useStorage(() => (this.#marks.has(id) ? localStorage.setItem(key, JSON.stringify(kept)) : localStorage.removeItem(key)));
  }

  /** Once storage has failed, because it is blocked or full, the marks are kept in memory alone. */
  #useStorage(use) {
    try {
      if (this.areStored) use();
    } catch {
      this.areStored = false;
    }
  }
}

const inDataset = (slide, field) => slide[field] ?? BLANKS[field];
const isSaved = mark => mark.value === mark.saved.at(-1);
const mapMarks = (marks, change) =>
  Object.fromEntries(Object.entries(marks).map(([field, mark]) => [field, change(mark, field)]));

/** Return a mark as it stands against the slide in the dataset, or false if there is nothing left to apply. */
function stillPending(mark, slide, field) {
  const present = inDataset(slide, field);
  const hasChanged = present !== mark.over || (field === "decision" && slide.decided !== mark.decided);
  const isDecidedByAnother = hasChanged && !mark.saved.includes(present);
  // To save such a mark again would undo the other person's decision.
  if (isSaved(mark) && isDecidedByAnother) return false;
  const isUndone = mark.value === mark.over;
  const value = isUndone && isDecidedByAnother ? present : mark.value;
  // The dataset agrees with an undone mark from the start, so only a newer report shows that its file was applied.
  const isApplied = value === present && (!mark.saved.length || (isSaved(mark) && mark.report !== CATALOGUE.written));
  return !isApplied && { ...mark, value, over: present, decided: slide.decided };
}

/** Convert the marks that a report of version 0.2 kept, which were all under one key. */
function splitOldMarks() {
  for (const [id, old] of JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? []) {
    const [decision, note, decided] = JSON.parse(old.over), marks = {};
    for (const field of Object.keys(BLANKS)) {
      const value = old[field].trim(), over = inDataset({ decision, note }, field);
      if (value !== over) marks[field] = { value, over, decided: decided ?? undefined, saved: old.saved ? [value] : [] };
    }
    localStorage.setItem(`${STORAGE_KEY} ${id}`, JSON.stringify(marks));
  }
  localStorage.removeItem(STORAGE_KEY);
}

/** Return a new name with the local time in it. The browser would rename a second file of one name, unseen by the page. */
function newFileName(lastName) {
  for (let local = Date.now() - new Date().getTimezoneOffset() * 60_000; ; local += 1000) {
    const [day, time] = new Date(local).toISOString().split(/[T.]/);
    const name = `decisions-${day}-${time.replaceAll(":", "")}.csv`;
    if (name > lastName) return name;
  }
}

/** Return the marks as CSV. The column `changed` tells a note that was deleted from one that was not touched. */
function decisionTable(marksById) {
  const row = ([id, marks]) =>
    [id, marks.decision?.value ?? "", marks.note?.value ?? "", Object.keys(marks).sort().join(" and ")].map(csvCell);
  const lines = [["slide", "decision", "note", "changed"], ...[...marksById].map(row)].map(cells => `${cells.join(",")}\r\n`);
  return new Blob(["\ufeff", ...lines], { type: "text/csv" }); // Excel reads UTF-8 only after a BOM.
}

function csvCell(text) {
  return `"${NEEDS_APOSTROPHE.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
}
