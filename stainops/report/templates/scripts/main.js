// Joins the parts, and makes the rest of the page lead to slides.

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
    viewer.open(slides.get(opener.dataset.slide), openedFromCard ? gallery.found : listedWith(opener));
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
$("#discard").addEventListener("click", () => confirm(`Discard ${counted(marks.size, "change")}?`) && marks.discard());
marks.addEventListener("change", drawPending);
drawPending();

function listedWith(opener) {
  return $$("[data-slide]", opener.closest("section, header, ul")).map(each => slides.get(each.dataset.slide));
}

/** By the distance before (0) or after (1). Centres that have none stay on top. */
function rankCentres(moment) {
  const distance = row => Number($$("b", row)[moment]?.textContent ?? Number.MAX_VALUE);
  const body = $(".ranking tbody");
  body.append(...[...body.rows].sort((a, b) => distance(b) - distance(a)));
  for (const [place, button] of $$("[data-rank]").entries()) button.setAttribute("aria-pressed", place === moment);
}

function drawPending() {
  $("#pending").hidden = !marks.size;
  $("#pending b").textContent = `${counted(marks.size, "change")}, ${marks.unsaved ? "not yet saved" : "saved"}.`;
  $("#unkept").hidden = marks.areKept || !marks.unsaved;
  $("#saved").hidden = marks.unsaved > 0;
}
