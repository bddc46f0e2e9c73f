// The gallery shows the slides that match the filters. It draws one page at a time, to fetch few pictures.

const PAGE = 30;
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
    this.#search();
  }

  /** Set these filters, and clear the others. */
  filter(values) {
    this.#filters.reset();
    for (const [name, value] of Object.entries(values)) this.#filters.elements[name].value = value;
    this.#search();
  }

  /** Turn to a slide's page, and put the focus on its card. */
  reveal(slide) {
    const place = this.found.indexOf(slide);
    if (place < 0) return;
    this.#draw(Math.floor(place / PAGE));
    $("#cards").children[place % PAGE].focus();
  }

  #search() {
    const { text, status, centre, flag, decision, order } = Object.fromEntries(new FormData(this.#filters));
    const words = foldText(text).split(/\s+/).filter(Boolean);
    const matches = slide =>
      // Besides the statuses, that menu offers "copyOf" and "rescanOf", which are fields of a slide.
      (!status || slide.status === status || slide[status]) &&
      (!centre || slide.centre === centre) &&
      (!flag || slide.flags?.includes(flag)) &&
      (!decision || (decision === "marked" ? this.#marks.has(slide) : this.#marks.of(slide).decision === decision)) &&
      words.every(word => this.#textOf(slide).includes(word));
    this.found = this.#slides.filter(matches).sort(ORDERS[order]);
    this.#draw(0);
  }

  #textOf(slide) {
    const textOf = ({ id, centre, label, status, why, flags, note }) =>
      foldText([id, centre, label, status, why, flags, note].join(" "));
    this.#texts ??= new Map(this.#slides.map(each => [each, textOf(each)]));
    return this.#texts.get(slide);
  }

  #turn(pages) {
    this.#draw(this.#page + pages);
    $("#slides").scrollIntoView();
  }

  #draw(page) {
    this.#page = page;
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
      element.dataset.mark = this.#marks.of(this.found[this.#page * PAGE + place]).decision;
    }
  }
}

function card(slide) {
  const element = fromTemplate("#card", { ".name": slide.id, ".where": centreAndLabel(slide), ".why": slide.why });
  element.dataset.slide = slide.id;
  $(".pills", element).append(pill(slide.status, slide.status), ...(slide.flags ?? []).map(flag => pill(flag, "flagged")));
  showPictures($(".picture", element), slide, "thumbnail");
  return element;
}

/** Return a text in lower case and without accents, for searching. */
function foldText(text) {
  return text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();
}
