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

/** Write a name into an element, so that a line may end after a slash, an underscore or a dot. */
function writeName(element, name) {
  element.replaceChildren(...name.split(/(?<=[/_.])/).flatMap(part => [part, document.createElement("wbr")]));
}

/** Return the control within `within` whose shortcut is the key that was pressed, unless the reader is typing. */
function controlFor(event, within) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return undefined;
  if (event.target.matches("select, input:not([type='checkbox'])")) return undefined;
  const hasKey = control => control.getAttribute("aria-keyshortcuts").toLowerCase() === event.key.toLowerCase();
  return $$("[aria-keyshortcuts]", within).find(hasKey);
}

/** Do what a control's shortcut does: put the cursor in a text box, and click anything else. */
function operate(control, event) {
  event.preventDefault();
  if (control.matches("input:not([type='checkbox'])")) control.focus();
  else control.click();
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
