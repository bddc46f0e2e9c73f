// Small functions that find and build elements.
// Text from the dataset enters the page only as `textContent` or as an attribute's value, never as markup.

const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
const figure = number => number.toLocaleString("en");
const plural = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
const centreAndLabel = slide => [slide.centre, slide.label].filter(Boolean).join(" · ");

/** Put each text in the element that its selector finds. */
function fill(element, texts) {
  for (const [selector, text] of Object.entries(texts)) $(selector, element).textContent = text ?? "";
  return element;
}

/** Return a copy of a <template> with its texts filled in. */
function fromTemplate(template, texts) {
  return fill($(template).content.firstElementChild.cloneNode(true), texts);
}

function pill(text, kind) {
  return Object.assign(document.createElement("span"), { className: `pill ${kind}`, textContent: text });
}

/** Stack some of a slide's pictures in a frame. If they are missing, CSS writes "no picture" in it. */
function showPictures(frame, slide, ...kinds) {
  const images = (slide.folder ? kinds : []).map(kind => {
    const src = `${slide.folder}/${CATALOGUE.pictures[kind]}`;
    const image = Object.assign(new Image(), { loading: "lazy", className: kind, alt: "", src });
    image.addEventListener("error", () => {
      if (kind === "thumbnail" && slide.size) $("#pictureless").hidden = false;
      image.remove();
    });
    return image;
  });
  frame.replaceChildren(...images);
}
