// What users wrote enters the page only as `textContent` or as an attribute's value, never as markup.

const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
const figure = number => number.toLocaleString("en");
const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
const whereabouts = slide => [slide.centre, slide.label].filter(Boolean).join(" · ");

/** Put each text in the element that its selector finds. */
function fill(element, texts) {
  for (const [selector, text] of Object.entries(texts)) $(selector, element).textContent = text ?? "";
  return element;
}

function filled(template, texts) {
  return fill($(template).content.firstElementChild.cloneNode(true), texts);
}

function pill(text, kind) {
  return Object.assign(document.createElement("span"), { className: `pill ${kind}`, textContent: text });
}

/** Lay some of a slide's pictures in a frame. One that is missing leaves the frame empty, which says so. */
function show(frame, slide, ...kinds) {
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
