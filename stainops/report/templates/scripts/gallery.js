// The gallery shows the slides that match the filters. It draws one page at a time, to fetch few pictures.

const PAGE = 30;
const FILTERS_KEY = `stainops filters ${location.pathname}`;
const DOUBTFUL_FIRST = ["held", "failed", "rejected", "flagged", "usable", "decided"];
const doubtRank = ({ decision, status, flags }) =>
  DOUBTFUL_FIRST.indexOf(decision ? "decided" : status === "usable" && flags ? "flagged" : status);
const byDistance = (a, b) => (b.distance ?? -1) - (a.distance ?? -1);
const ORDERS = { doubt: (a, b) => doubtRank(a) - doubtRank(b) || byDistance(a, b), distance: byDistance, name: () => 0 };

class Gallery {
  found = [];
  #slides;
  #marks;
  #texts;
  #page = 0;
  #filters = $("#filters");

  constructor(slides, marks) {
    this.#slides = [...slides.values()];
    this.#marks = marks;
    this.#filters.addEventListener("input", () => this.#search());
    this.#filters.addEventListener("submit", event => event.preventDefault());
    $("#clear").addEventListener("click", () => this.filter({}));
    $("#earlier").addEventListener("click", () => this.#turn(-1));
    $("#later").addEventListener("click", () => this.#turn(1));
    marks.addEventListener("change", () => this.#drawMarks());
    const { filters, page } = withSession(storage => JSON.parse(storage.getItem(FILTERS_KEY))) ?? { filters: {} };
    this.filter(filters, page);
  }

  /** Set these filters, and clear the others. */
  filter(values, page = 0) {
    this.#filters.reset();
    for (const [name, value] of Object.entries(values)) {
      const control = this.#filters.elements[name];
      control.value = value;
      if (control.selectedIndex < 0) control.selectedIndex = 0; // A newer report may not offer that choice.
    }
    this.#search(page);
  }

  /** Turn to a slide's page, and put the focus on its card. */
  reveal(slide) {
    const place = this.found.indexOf(slide);
    if (place < 0) return;
    this.#draw(Math.floor(place / PAGE));
    $("#cards").children[place % PAGE].focus();
  }

  #search(page = 0) {
    const { text, status, centre, flag, decision, order } = this.#values;
    const words = foldText(text).split(/\s+/).filter(Boolean);
    const matches = slide =>
      (!status || hasStatus(slide, status)) &&
      (!centre || slide.centre === centre) &&
      (!flag || slide.flags?.includes(flag)) &&
      (!decision || this.#hasDecision(slide, decision)) &&
      words.every(word => this.#textOf(slide).includes(word));
    this.found = this.#slides.filter(matches).sort(ORDERS[order]);
    this.#draw(page * PAGE < this.found.length ? page : 0);
  }

  get #values() {
    return Object.fromEntries(new FormData(this.#filters));
  }

  #hasDecision(slide, choice) {
    const { decision, note } = this.#marks.of(slide);
    return { marked: this.#marks.has(slide), noted: note !== "" }[choice] ?? decision === choice;
  }

  #textOf(slide) {
    const textOf = ({ id, centre, label, status, why, flags }) => foldText([id, centre, label, status, why, flags].join(" "));
    this.#texts ??= new Map(this.#slides.map(each => [each, textOf(each)]));
    return `${this.#texts.get(slide)} ${foldText(this.#marks.of(slide).note)}`;
  }

  #turn(pages) {
    this.#draw(this.#page + pages);
    $("#slides").scrollIntoView();
  }

  #draw(page) {
    this.#page = page;
    withSession(storage => storage.setItem(FILTERS_KEY, JSON.stringify({ filters: this.#values, page })));
    const count = this.found.length, first = page * PAGE, end = Math.min(first + PAGE, count);
    $("#cards").replaceChildren(...this.found.slice(first, end).map(card));
    $("#found").textContent = count ? plural(count, "slide") : "No slide fits.";
    $("#clear").hidden = count === this.#slides.length;
    $("#pages").hidden = count <= PAGE;
    $("#pages span").textContent = `${figure(first + 1)} to ${figure(end)} of ${figure(count)}`;
    $("#earlier").disabled = first === 0;
    $("#later").disabled = end === count;
    this.#drawMarks();
  }

  #drawMarks() {
    for (const [place, element] of [...$("#cards").children].entries()) {
      const slide = this.found[this.#page * PAGE + place], { decision, note } = this.#marks.of(slide);
      element.dataset.mark = decision;
      element.classList.toggle("unhelped", decision === "keep" && Boolean(slide.keepFails));
      $(".remark", element).textContent = note;
    }
  }
}

/** Besides the four statuses, the menu offers slides that are usable but flagged, duplicates and rescans. */
function hasStatus(slide, choice) {
  const others = { flagged: slide.status === "usable" && slide.flags, duplicate: slide.copyOf, rescan: slide.rescanOf };
  return slide.status === choice || Boolean(others[choice]);
}

/** Use the tab's own storage, which lasts across a reload. If the browser blocks it, return nothing. */
function withSession(use) {
  try {
    return use(sessionStorage);
  } catch {
    return undefined;
  }
}

function card(slide) {
  const element = fromTemplate("#card", { ".where": centreAndLabel(slide), ".why": slide.why });
  writeName($(".name", element), slide.id);
  element.dataset.slide = slide.id;
  $(".pills", element).append(pill(slide.status, slide.status), ...(slide.flags ?? []).map(flag => pill(flag, "flagged")));
  showPictures($(".picture", element), slide, "thumbnail");
  return element;
}

/** Return a text in lower case and without accents, for searching. */
function foldText(text) {
  return text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();
}
