// report.html's own part: sorting, filtering, and keeping the marks in the browser.
const state = JSON.parse($("state").textContent);

// Sorting the class table.

const collator = new Intl.Collator(undefined, { numeric: true });
for (const heading of $("class-table").tHead.rows[0].cells) {
  heading.addEventListener("click", () => {
    const numeric = heading.classList.contains("number");
    const was = heading.getAttribute("aria-sort");
    const falling = was ? was === "ascending" : numeric;
    const body = $("class-table").tBodies[0];
    const rows = [...body.rows].map((row) => [row.cells[heading.cellIndex].textContent.trim(), row]);
    const number = (text) => Number(text.replaceAll(",", ""));
    const order = numeric ? (a, b) => number(a) - number(b) : collator.compare;
    rows.sort(([a], [b]) => !a - !b || (falling ? order(b, a) : order(a, b)));
    for (const [, row] of rows) body.append(row);
    for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", falling ? "descending" : "ascending");
  });
}

// The browser keeps the marks for all tabs, and each tab's place and undo history. It may refuse.

let isKept = true;

function load(storage, name, otherwise) {
  try {
    return JSON.parse(window[storage].getItem(`weakshot-${state.key}${name}`)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

function keep(storage, name, value) {
  try {
    window[storage].setItem(`weakshot-${state.key}${name}`, JSON.stringify(value));
  } catch {
    isKept = false;
  }
}

// A mark is a row of the CSV. Once it is downloaded, it gains the verdict that its run then had.

const keyOf = ([source, label, , , input]) => JSON.stringify([source, label, input]);
const verdictOf = (row) => JSON.stringify(row?.slice(2, 4) ?? ["none", ""]);
const isDownloaded = (row) => row.length > state.columns.length;
const earlier = new Map(state.earlier.map((row) => [keyOf(row), row]));
const sections = [...document.querySelectorAll("section")];
const actions = load("sessionStorage", "-undo", []);
let marks = new Map();

function rowOf(figure, verdict, newLabel = "") {
  const label = figure.dataset.given ?? figure.dataset.label;
  return [figure.title, label, verdict, newLabel, state.inputs[figure.dataset.input ?? 0]];
}

const figures = new Map();
for (const section of sections) {
  for (const figure of section.querySelectorAll("figure")) {
    figure.dataset.label = section.dataset.label;
    const suggested = figure.querySelector("bdi")?.textContent;
    if (suggested) figure.dataset.suggested = suggested;
    figures.set(keyOf(rowOf(figure)), figure);
  }
}

/** Whether a mark still has to reach the run. A downloaded one is spent once that changes. */
function isNews(row) {
  const known = verdictOf(earlier.get(keyOf(row)));
  return verdictOf(row) !== known && (!isDownloaded(row) || row.at(-1) === known);
}

function current(key) {
  return marks.has(key) && isNews(marks.get(key)) ? marks.get(key) : earlier.get(key);
}

const allRows = () => [...new Set([...earlier.keys(), ...marks.keys()])].map(current).filter(Boolean);

function draw(keys) {
  for (const key of keys) {
    if (figures.has(key)) drawMark(figures.get(key), ...(current(key)?.slice(2, 4) ?? []));
  }
  const waiting = [...marks.values()].filter((row) => isNews(row) && !isDownloaded(row)).length;
  $("count").textContent = allRows().length;
  $("waiting").textContent = waiting ? `${counted(waiting, "mark")} not downloaded` : "";
}

function restore() {
  const before = [...marks.keys()];
  marks = new Map(load("localStorage", "", []).map((row) => [keyOf(row), row]));
  draw([...before, ...marks.keys(), ...earlier.keys()]);
}

function store(rows) {
  if (isKept) restore(); // Another tab's event may not have arrived yet.
  for (const row of rows) marks.set(keyOf(row), row);
  keep("localStorage", "", [...marks.values()]);
  keep("sessionStorage", "-undo", actions);
  draw(rows.map(keyOf));
}

function mark(parts) {
  const rows = parts.flatMap((part) => part.figures.map((figure) => rowOf(figure, part.verdict, part.newLabel)));
  actions.push(rows.map((row) => ({ row, before: verdictOf(current(keyOf(row))) })));
  store(rows);
}

function undo() {
  if (!actions.length) return marking.say("This tab has nothing to undo. C clears an image's verdict");
  const mine = actions.pop().filter(({ row }) => verdictOf(current(keyOf(row))) === verdictOf(row));
  const rows = mine.map(({ row, before }) => row.toSpliced(2, 2, ...JSON.parse(before)));
  store(rows);
  const figure = rows.length && figures.get(keyOf(rows[0]));
  if (marking.figures.includes(figure)) marking.choose(figure);
  marking.say(rows.length ? `Undid the mark on ${counted(rows.length, "image")}` : "That mark has been replaced since");
}

function download() {
  // As in weakshot's own CSVs, an apostrophe keeps a spreadsheet from running text as a formula.
  const cell = (text) => `"${text.replace(/^(?= *[-=+@\t\r\n'])/, "'").replaceAll('"', '""')}"`;
  // `earlier` repeats a verdict that this page only passes on, so that it overrules no newer one.
  const passedOn = (row) => (row === earlier.get(keyOf(row)) ? `${row[2]} ${row[3]}`.trim() : "");
  const rows = [[...state.columns, "earlier"], ...allRows().map((row) => [...row.slice(0, state.columns.length), passedOn(row)])];
  const text = rows.map((row) => `${row.map(cell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(["\ufeff", ...text], { type: "text/csv" }));
  element("a", { href, download: "review.csv" }).click();
  const fresh = [...marks.values()].filter((row) => !isDownloaded(row));
  store(fresh.map((row) => [...row, verdictOf(earlier.get(keyOf(row)))]));
}

// Finding images.

function filter() {
  const typed = plain($("find").value);
  for (const figure of figures.values()) {
    figure.hidden = !plain(figure.title).includes(typed) || ($("only-flagged").checked && !figure.matches(".flagged"));
  }
  for (const block of document.querySelectorAll("section, section .block")) {
    block.hidden = !block.querySelector("figure:not([hidden])");
  }
  $("nothing-found").hidden = sections.some((section) => !section.hidden);
  marking.reset();
}

function goTo(label) {
  const section = sections.find((section) => section.dataset.label === label);
  marking.enlarge(false);
  section.scrollIntoView();
  marking.choose(section.querySelector("figure:not([hidden])"));
}

function details(figure) {
  const examples = (label) => {
    const section = sections.find((section) => section.dataset.label === label);
    const others = (selector) => [...(section?.querySelectorAll(selector) ?? [])].filter((image) => image.parentNode !== figure);
    const urls = (selector) => others(selector).slice(0, 6).map((image) => image.src);
    return { label, verified: urls(".verified img, .right img"), best: urls(".best figure:not([data-mark]) img") };
  };
  return { files: [], classes: [figure.dataset.label, figure.dataset.suggested].filter(Boolean).map(examples) };
}

const marking = new Marking({
  root: $("sheets"),
  classes: () => state.classes,
  mark,
  undo,
  details,
  moved: (figure) => keep("sessionStorage", "-place", keyOf(rowOf(figure))),
  ended: (step) => marking.say(`That was the ${step > 0 ? "last" : "first"} image`),
  keys: {
    g: () => pickClass("Go to", sections.filter((s) => !s.hidden).map((s) => s.dataset.label), goTo),
    "/": () => $("find").focus(),
    download,
  },
});
$("find").addEventListener("input", filter);
$("only-flagged").addEventListener("change", filter);
window.addEventListener("storage", (event) => event.storageArea === localStorage && restore());
window.addEventListener("beforeunload", (event) => !isKept && $("waiting").textContent && event.preventDefault());

restore();
const place = figures.get(load("sessionStorage", "-place"));
if (place) {
  history.scrollRestoration = "manual";
  marking.choose(place);
  window.addEventListener("load", () => place.scrollIntoView({ block: "center" }));
}
