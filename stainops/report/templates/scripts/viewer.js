// The viewer is a dialog that shows one slide's pictures and facts, with buttons to keep or exclude it.

class Viewer {
  #slides;
  #marks;
  #queue = [];
  #place = 0;
  #dialog = $("#viewer");

  constructor(slides, marks, onClose) {
    this.#slides = slides;
    this.#marks = marks;
    $("#back").addEventListener("click", () => this.#step(-1));
    $("#on").addEventListener("click", () => this.#step(1));
    $("#close").addEventListener("click", () => this.#dialog.close());
    $("#note").addEventListener("input", event => marks.set(this.#slide, { note: event.target.value }));
    for (const button of $$("[data-decision]")) {
      button.addEventListener("click", () => marks.set(this.#slide, { decision: button.dataset.decision }));
    }
    for (const pair of $$(".wholes, .tiles")) pair.addEventListener("click", () => pair.classList.toggle("enlarged"));
    addEventListener("keydown", event => this.#dialog.open && this.#onKey(event));
    this.#dialog.addEventListener("close", () => onClose(this.#slide));
    marks.addEventListener("change", () => this.#dialog.open && this.#drawDecision());
  }

  /** Show a slide. If it is in `queue`, the arrow keys step through that list. */
  open(slide, queue) {
    this.#queue = queue.includes(slide) ? queue : [slide];
    this.#place = this.#queue.indexOf(slide);
    this.#draw();
    if (!this.#dialog.open) this.#dialog.showModal();
    $(".views").focus({ preventScroll: true });
  }

  get #slide() {
    return this.#queue[this.#place];
  }

  #step(places) {
    if (!this.#queue[this.#place + places]) return;
    this.#place += places;
    this.#draw();
  }

  #onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if (event.target === $("#note")) {
      if (!["Enter", "Escape"].includes(event.key)) return;
      $(".views").focus({ preventScroll: true });
    } else {
      const key = event.key.toLowerCase();
      const control = $$("[aria-keyshortcuts]").find(each => each.getAttribute("aria-keyshortcuts").toLowerCase() === key);
      if (!control) return;
      if (control === $("#note")) control.focus();
      else control.click();
    }
    event.preventDefault();
  }

  #draw() {
    const slide = this.#slide;
    fill(this.#dialog, {
      "#viewed": slide.id,
      "#place": `${figure(this.#place + 1)} of ${figure(this.#queue.length)}`,
      "#where": centreAndLabel(slide),
      "#why": slide.why,
      "#facts": facts(slide),
    });
    $("#back").disabled = this.#place === 0;
    $("#on").disabled = this.#place === this.#queue.length - 1;
    $("#status").replaceChildren(pill(slide.status, slide.status));
    $("#flags").replaceChildren(...(slide.flags ?? []).map(flag => flagItem(flag, slide.amounts?.[flag])));
    $("#relatives").replaceChildren(...this.#relatives(slide));
    $("#note").value = this.#marks.of(slide).note;
    this.#drawDecision();

    this.#dialog.classList.toggle("unprocessed", !slide.size);
    showPictures($("#scanned"), slide, "thumbnail", "overlay");
    if (!slide.size) return;
    showPictures($("#normalized"), slide, "normalized");
    for (const half of $$(".tiles .picture")) showPictures(half, slide, "tiles");
  }

  #drawDecision() {
    const slide = this.#slide, { decision } = this.#marks.of(slide);
    for (const button of $$("[data-decision]")) button.setAttribute("aria-pressed", button.dataset.decision === decision);
    const applied = slide.decision ? `Decided on ${slide.decided}.` : "";
    $("#state").textContent = this.#marks.has(slide) ? "Marked. Close and save when you are done." : applied;
  }

  #relatives(slide) {
    const relationship = other => {
      if (other.id === slide.copyOf) return "A duplicate of";
      if (other.copyOf === slide.id) return "It has a duplicate,";
      return slide.rescanOf && other.rescanOf === slide.rescanOf && other !== slide && "The same physical slide as";
    };
    return [...this.#slides.values()].filter(relationship).map(other => {
      const item = fromTemplate("#relative", { span: relationship(other), bdi: other.id });
      $("a", item).dataset.slide = other.id;
      return item;
    });
  }
}

function flagItem(flag, amount) {
  return fromTemplate("#flag", { ".pill": flag, ".meaning": CATALOGUE.meanings[flag], ".amount": amount });
}

function facts({ size, mpp, distance, masksEdited }) {
  const sentences = [
    size && `${size.map(figure).join(" × ")} pixels${mpp ? ` of ${mpp} µm` : ""}.`,
    distance !== undefined && `Once normalised, its colour lies ${distance.toFixed(1)} from the typical slide's.`,
    masksEdited && "Its masks have been edited.",
  ];
  return sentences.filter(Boolean).join(" ");
}
