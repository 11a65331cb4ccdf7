// Talking to the server, and the app's dialogs: the history, training and exporting.
"use strict";
const randomName = () => crypto.getRandomValues(new Uint32Array(2)).reduce((text, n) => text + n.toString(16), "");

// A reload keeps the tab's name, and so its undo history. A duplicated tab, which gets a copy of
// sessionStorage while the first is open, must not.
const tab = sessionStorage.getItem("tab") ?? randomName();
sessionStorage.removeItem("tab");
window.addEventListener("pagehide", () => sessionStorage.setItem("tab", tab));

const GONE = "The app does not answer, so nothing more is saved. Start `weakshot review` again, and open its new link.";

async function call(route, values = {}) {
  const response = await fetch(`api/${route}`, { method: "POST", body: JSON.stringify(values) }).catch(() => null);
  if (!response || response.status === 403) throw new Error(GONE);
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error ?? "The app failed. Its terminal says why.");
}

let toastTimer;

function toast(text, failed = false) {
  Object.assign($("toast"), { textContent: text, className: failed ? "failed" : "", hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), failed ? 8000 : 3500);
}

window.addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  toast(event.reason.message, true);
});

const button = (text, action) => element("button", { onclick: (event) => event.detail > 1 || action() }, text);

async function showHistory(pages = 1) {
  const numbers = Array.from({ length: pages }, (_, number) => number);
  const parts = await Promise.all(numbers.map((number) => call("history", { number })));
  const rows = parts.flat().map(({ entry, title }) => element(
    "div", {}, title, button("Undo", () => undo(entry).then(() => showHistory(pages))),
  ));
  const isAll = parts.at(-1).length < 50;
  $("entries").replaceChildren(...(rows.length ? rows : ["There is nothing to undo."]));
  if (!isAll) $("entries").append(button("Earlier", () => showHistory(pages + 1)));
  if (!$("history").open) $("history").showModal();
}

// Training and exporting.

let isWatching = false;

async function start(route, values) {
  await changes; // Verdicts that are still on their way come first.
  await call(route, values);
  isWatching = true;
  await poll();
}

function askWhereToExport() {
  $("export-path").value ||= `${summary.run}-cleaned`;
  $("exporting").showModal();
}

function startExport() {
  $("exporting").close();
  start("export", { path: $("export-path").value });
}

function drawCommand(command) {
  if (!command || !(isWatching ||= command.state === "running")) return;
  const isRunning = command.state === "running";
  const titles = {
    train: { running: "Training with your verdicts", done: "Trained again", failed: "The training did not finish" },
    export: { running: "Exporting", done: "Exported", failed: "Nothing was exported" },
  };
  const isTrained = command.kind === "train" && command.state === "done";
  $("work-title").textContent = titles[command.kind][command.state];
  $("work-line").textContent = isTrained ? `It took ${command.seconds} s.` : command.line;
  if (command.share) $("progress").value = command.share;
  else $("progress").removeAttribute("value");
  $("progress").hidden = $("stop").hidden = !isRunning;
  $("work-close").hidden = isRunning;
  $("changes").replaceChildren(...(isTrained ? describeChanges(summary.changes, command) : []));
  if (!$("working").open) $("working").showModal();
  isWatching = isRunning;
}

function describeChanges(changes, command) {
  if (!changes || command.isRepeat) return [element("p", {}, "Nothing has changed since the last training.")];
  const { before, after, flagged, cleared } = changes;
  const row = (tag, ...cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const compared = (title, key, format) => after[key] !== null && row("td", title, ...[before, after].map((run) => (run[key] === null ? "" : format(run[key]))));
  const whole = (count) => count.toLocaleString("en");
  const link = element("a", { href: linkTo({ show: "changed" }), onclick: () => $("working").close() }, "Show them");
  return [
    element(
      "table", {}, row("th", "", "Before", "After"), compared("Test top-1", "top1", (top1) => `${top1.toFixed(1)}%`),
      compared("Flagged as wrong", "flagged", whole), compared("Classes", "classes", whole),
    ),
    element("p", {}, `Of the images without a verdict, the run now flags ${whole(flagged)} more, and clears ${whole(cleared)}. `, flagged + cleared > 0 && link),
  ];
}

$("start-export").addEventListener("click", startExport);
$("export-path").addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  event.stopPropagation();
  startExport();
});
$("stop").addEventListener("click", () => call("stop").then(poll));
$("work-close").addEventListener("click", () => $("working").close());
