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
  if (event.key !== "/" || event.target.matches("input") || $("#viewer").open) return;
  event.preventDefault();
  $("#filters").elements.text.focus();
});

for (const [place, button] of $$("[data-rank]").entries()) button.addEventListener("click", () => rankCentres(place));
$("#save").addEventListener("click", () => marks.save());
$("#discard").addEventListener("click", () => confirm(`Discard ${plural(marks.size, "change")}?`) && marks.discard());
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

/** Update the bar that counts the marks and offers to save them. */
function drawPending() {
  $("#pending").hidden = !marks.size;
  $("#pending b").textContent = `${plural(marks.size, "change")}, ${marks.unsaved ? "not yet saved" : "saved"}.`;
  $("#unstored").hidden = marks.areStored || !marks.unsaved;
  $("#saved").hidden = marks.unsaved > 0;
}
