// This part starts the gallery and the viewer, and connects the page's links and buttons to them.

const CATALOGUE = JSON.parse($("#catalogue").textContent);
const slides = new Map(CATALOGUE.slides.map(slide => [slide.id, slide]));
const marks = new Marks(slides);
const gallery = new Gallery(slides, marks);
const viewer = new Viewer(slides, marks, slide => openedFromCard && gallery.reveal(slide));
let openedFromCard = false;

document.addEventListener("click", event => {
  const opener = event.target.closest("[data-slide]"), link = event.target.closest("main a[href='#slides']");
  if (opener) {
    event.preventDefault();
    if (!opener.closest("dialog")) openedFromCard = opener.matches(".card");
    viewer.open(slides.get(opener.dataset.slide), openedFromCard ? gallery.found : slidesInSameList(opener));
  } else if (link) {
    gallery.filter({ ...link.closest("tr")?.dataset, ...link.dataset });
  }
});

addEventListener("keydown", event => {
  const control = !$("#viewer").open && controlFor(event, $("main"));
  if (control) operate(control, event);
});

for (const [place, button] of $$("[data-rank]").entries()) button.addEventListener("click", () => rankCentres(place));
for (const button of $$(".save")) button.addEventListener("click", () => marks.save());
$("#discard").addEventListener("click", () => {
  if (confirm(`Discard ${plural(marks.unsaved, "unsaved change")}?`)) marks.discardUnsaved();
});
$("#dismiss").addEventListener("click", () => {
  if (confirm(`Clear ${plural(marks.size, "change")} from this page? The saved file still holds them.`)) marks.clearSaved();
});
marks.addEventListener("change", drawPending);
drawPending();

/** Return the slides that are listed together with the link that was clicked. */
function slidesInSameList(opener) {
  return $$("[data-slide]", opener.closest("section, header, ul")).map(each => slides.get(each.dataset.slide));
}

/** Sort the centres by their distance before (column 0) or after (1). Those without one stay on top. */
function rankCentres(column) {
  const distance = row => Number($$("b", row)[column]?.textContent ?? Number.MAX_VALUE);
  const body = $(".ranking tbody");
  body.append(...[...body.rows].sort((a, b) => distance(b) - distance(a)));
  for (const [place, button] of $$("[data-rank]").entries()) button.setAttribute("aria-pressed", place === column);
}

/** Say whether the marks are in a saved file: in the bar, and in the viewer, which covers the bar. */
function drawPending() {
  const { size, unsaved } = marks;
  const state = !unsaved ? "saved" : unsaved < size ? `${figure(unsaved)} not yet saved` : "not yet saved";
  for (const bar of $$("#pending, #saving")) {
    bar.hidden = !size;
    $("b", bar).textContent = `${plural(size, "change")}, ${state}.`;
  }
  $("#unstored").hidden = marks.areStored || !unsaved;
  $("#discard").hidden = !unsaved;
  $("#saved").hidden = $("#dismiss").hidden = unsaved > 0;
  $("#file").textContent = marks.file || "decisions.csv";
}
