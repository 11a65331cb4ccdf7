"use strict";
const $ = (id) => document.getElementById(id);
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

// The marks, as rows of the CSV by image. A browser may refuse to store them between visits.

const storageKey = `weakshot-${state.key}`;
const keyOf = ([source, label, , , input]) => JSON.stringify([source, label, input]);
const figures = [...document.querySelectorAll("section figure")];
let unsaved = false;

function restored() {
  try {
    return JSON.parse(localStorage.getItem(storageKey)) ?? [];
  } catch {
    return [];
  }
}

let marks;

function restore() {
  marks = new Map(restored().map((row) => [keyOf(row), row]));
  draw(figures);
}

function remember() {
  try {
    localStorage.setItem(storageKey, JSON.stringify([...marks.values()]));
  } catch {
    unsaved = true;
  }
}

function rowOf(figure, verdict, newLabel = "") {
  const label = figure.closest("section").dataset.label;
  return [figure.title, label, verdict, newLabel, state.inputs[figure.dataset.input ?? 0]];
}

function draw(changed) {
  for (const figure of changed) {
    const [, , verdict, newLabel] = marks.get(keyOf(rowOf(figure))) ?? [];
    for (const name of ["right", "wrong", "relabel"]) figure.classList.toggle(name, name === verdict);
    if (verdict) figure.dataset.mark = newLabel ? `→ ${newLabel}` : verdict;
    else delete figure.dataset.mark;
  }
  $("count").textContent = marks.size + state.earlier.length;
}

function download() {
  // As in weakshot's own CSVs, an apostrophe keeps a spreadsheet from running text as a formula.
  const cell = (text) => `"${text.replace(/^(?= *[-=+@\t\r\n'])/, "'").replaceAll('"', '""')}"`;
  const rows = [state.columns, ...state.earlier, ...marks.values()];
  const lines = rows.map((row) => `${row.map(cell).join(",")}\r\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  link.download = "review.csv";
  link.click();
  unsaved = false;
}

// Choosing and marking an image.

let chosen = null;
let lastMarked = null;
const suggestion = () => chosen.querySelector("bdi")?.textContent;

function choose(figure) {
  if (!figure) return;
  chosen?.classList.remove("chosen");
  chosen = figure;
  lastMarked = null;
  figure.classList.add("chosen");
  figure.scrollIntoView({ block: "nearest" });
  $("status").textContent = `${figure.lastChild.textContent} · ${figure.title}`;
  for (const control of document.querySelectorAll("[data-key], #new-label")) {
    control.disabled = control.dataset.key === "s" && !suggestion();
  }
}

function move(by) {
  choose(chosen ? figures[figures.indexOf(chosen) + by] : figures[0]);
}

function moveByLine(direction) {
  const peers = [...chosen.parentNode.children];
  const width = getComputedStyle(chosen.parentNode).gridTemplateColumns.split(" ").length;
  const at = peers.indexOf(chosen);
  const outside = direction > 0 ? peers.length - at : -at - 1;
  move(peers[at + direction * width] ? direction * width : outside);
}

function mark(verdict, newLabel) {
  const figure = chosen;
  const row = newLabel === rowOf(figure)[1] ? rowOf(figure, "right") : rowOf(figure, verdict, newLabel);
  const replaced = marks.get(keyOf(row));
  marks.set(keyOf(row), row);
  remember();
  draw([figure]);
  move(1);
  lastMarked = { figure, replaced };
}

function undo() {
  const { figure, replaced } = lastMarked ?? {};
  choose(figure);
  if (replaced) marks.set(keyOf(replaced), replaced);
  else marks.delete(keyOf(rowOf(chosen)));
  remember();
  draw([chosen]);
}

const plain = (name) => name.normalize("NFKD").replace(/[\p{M}\s_]/gu, "").toLowerCase();

function relabel() {
  const box = $("new-label");
  const typed = box.value.trim().toLowerCase();
  const fitting = [
    (name) => name === box.value,
    (name) => name.toLowerCase() === typed,
    (name) => plain(name) === plain(typed),
    (name) => name.toLowerCase().includes(typed),
    (name) => plain(name).includes(plain(typed)),
  ].map((fits) => state.classes.filter(fits)).find((names) => names.length) ?? [];
  if (fitting.length !== 1) {
    $("status").textContent = `${fitting.length || "No"} classes match “${box.value}”`;
    return;
  }
  box.value = "";
  box.blur();
  mark("relabel", fitting[0]);
}

const actions = {
  r: () => mark("right"),
  w: () => mark("wrong"),
  s: () => suggestion() && mark("relabel", suggestion()),
  l: () => {
    $("new-label").value = "";
    $("new-label").focus();
  },
  u: undo,
  arrowleft: () => move(-1),
  arrowright: () => move(1),
  arrowup: () => moveByLine(-1),
  arrowdown: () => moveByLine(1),
};

document.addEventListener("keydown", (event) => {
  const key = event.key?.toLowerCase();
  if (event.target === $("new-label")) {
    if (key === "enter") relabel();
    if (key === "escape") event.target.blur();
  } else if (Object.hasOwn(actions, key) && !(event.ctrlKey || event.metaKey || event.altKey)) {
    if (!chosen && key !== "arrowright") return;
    event.preventDefault();
    actions[key]();
  }
});
document.addEventListener("click", (event) => {
  choose(event.target.closest("section figure"));
  actions[event.target.closest("[data-key]")?.dataset.key]?.();
});
$("new-label").addEventListener("input", (event) => {
  if (!event.inputType || event.inputType === "insertReplacementText") relabel(); // From the list.
});
$("download").addEventListener("click", download);
// Otherwise, two tabs of one report would each store their marks over the other's.
window.addEventListener("storage", (event) => event.key === storageKey && restore());
window.addEventListener("beforeunload", (event) => unsaved && event.preventDefault());

for (const name of state.classes) $("class-names").append(new Option("", name));
restore();
$("review").hidden = false;
