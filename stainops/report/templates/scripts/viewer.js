// The viewer is a dialog that shows one slide's pictures and facts, with buttons to keep or exclude it.

class Viewer {
  #slides;
  #marks;
  #queue = [];
  #place = 0;
  #dialog = $("#viewer");
  #wantsMasks = true;
  #isGoingBack = false;
  #onClose;

  constructor(slides, marks, onClose) {
    this.#slides = slides;
    this.#marks = marks;
    this.#onClose = onClose;
    $("#back").addEventListener("click", () => this.#step(-1));
    $("#on").addEventListener("click", () => this.#step(1));
    $("#close").addEventListener("click", () => this.#dialog.close());
    $("#note").addEventListener("input", event => marks.set(this.#slide, "note", event.target.value.trim()));
    for (const button of $$("[data-decision]")) {
      button.addEventListener("click", () => marks.set(this.#slide, "decision", button.dataset.decision));
    }
    for (const view of $$(".views figure")) {
      view.addEventListener("click", () => this.#enlarge(view.matches(".enlarged") ? undefined : view));
    }
    $("#enlarge").addEventListener("click", () => this.#enlargeNext());
    $("#masks").addEventListener("change", event => {
      if (!isStainInDoubt(this.#slide)) this.#wantsMasks = event.target.checked;
    });
    addEventListener("keydown", event => this.#dialog.open && this.#onKey(event));
    marks.addEventListener("change", () => this.#dialog.open && this.#drawDecision());

    // An open viewer has its own entry in the browser's history, so that Back closes it.
    if (history.state?.isViewing) history.replaceState(null, "");
    this.#dialog.addEventListener("close", () => this.#leaveHistory());
    addEventListener("popstate", () => this.#followHistory());
  }

  /** Show a slide. If it is in `queue`, the arrow keys step through that list. */
  open(slide, queue) {
    this.#queue = queue.includes(slide) ? queue : [slide];
    this.#place = this.#queue.indexOf(slide);
    this.#show();
  }

  #show() {
    this.#draw();
    this.#enterHistory();
    if (!this.#dialog.open) this.#dialog.showModal();
    this.#dialog.scrollTop = 0;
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

  #enterHistory() {
    if (history.state?.isViewing) return;
    // On the way back, the browser must not scroll away from the card of the slide that was seen last.
    history.scrollRestoration = "manual";
    history.pushState({ isViewing: true }, "");
  }

  #leaveHistory() {
    if (this.#dialog.open) return; // It has been opened again already.
    if (history.state?.isViewing && !this.#isGoingBack) {
      this.#isGoingBack = true;
      history.back();
    }
    this.#onClose(this.#slide);
  }

  #followHistory() {
    if (this.#isGoingBack) {
      this.#isGoingBack = false;
      if (this.#dialog.open) this.#enterHistory();
    } else if (!history.state?.isViewing) this.#dialog.close();
    else if (this.#slide) this.#show();
    setTimeout(() => (history.scrollRestoration = this.#dialog.open ? "manual" : "auto"));
  }

  #onKey(event) {
    if (event.target === $("#note") && ["Enter", "Escape"].includes(event.key) && !event.isComposing) {
      event.preventDefault();
      $(".views").focus({ preventScroll: true });
    } else if (event.key === "Escape" && $(".enlarged")) {
      event.preventDefault();
      this.#enlarge(undefined);
    } else {
      const control = controlFor(event, this.#dialog);
      if (control) operate(control, event);
    }
  }

  /** Show one of the pictures alone, or all of them if `chosen` is undefined. */
  #enlarge(chosen) {
    for (const view of $$(".views figure")) view.classList.toggle("enlarged", view === chosen);
    chosen?.scrollIntoView({ block: "nearest" });
  }

  #enlargeNext() {
    const views = $$(".views figure").filter(view => this.#slide.size || !view.closest(".result"));
    this.#enlarge(views[views.indexOf($(".enlarged")) + 1]);
  }

  #draw() {
    const slide = this.#slide;
    writeName($("#viewed"), slide.id);
    fill(this.#dialog, {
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
    $("#masks").checked = this.#wantsMasks && !isStainInDoubt(slide);
    this.#drawDecision();

    this.#enlarge(undefined);
    this.#dialog.classList.toggle("unprocessed", !slide.size);
    showPictures($("#scanned"), slide, "thumbnail", "overlay");
    if (!slide.size) return;
    showPictures($("#normalized"), slide, "normalized");
    for (const half of $$(".tiles .picture")) showPictures(half, slide, "tiles");
  }

  #drawDecision() {
    const slide = this.#slide, { decision, note } = this.#marks.of(slide);
    if ($("#note").value.trim() !== note) $("#note").value = note; // Another tab has changed it.
    for (const button of $$("[data-decision]")) button.setAttribute("aria-pressed", button.dataset.decision === decision);
    const applied = slide.decision && decision === slide.decision ? `Decided on ${slide.decided}.` : "";
    $("#state").textContent = (decision === "keep" && slide.keepFails) || applied;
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

/** The hatching of the masks tints a picture, so a slide whose stain may have to be judged opens without them. */
function isStainInDoubt(slide) {
  return slide.status !== "usable" || Boolean(slide.flags?.includes("unusual colour"));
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
