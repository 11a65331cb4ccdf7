// The app's views. The address holds the filters, the page and the cursor, so a reload keeps them.
"use strict";
const FILTERS = {
  all: ["All", "Every picture. Copies within a class count once."],
  flagged: ["Flagged", "Without a verdict, and probably mislabeled or an outlier."],
  mislabeled: ["Mislabeled", "It seems to show another of the classes."],
  outlier: ["Outliers", "It seems to show none of the classes."],
  ambiguous: ["Ambiguous", "The evidence does not decide."],
  ok: ["Looks right", "Without a verdict, and probably right."],
  copies: ["Has copies", "It is in several files, or repeats a test image."],
  reviewed: ["Reviewed", "It has your verdict."],
  changed: ["Changed by training", "The last training flagged or cleared it."],
};
const POLL_MS = 1500;
const cards = new WeakMap(); // From a figure to what the server last said of it.
const skipped = new Set(); // The questions that this tab has seen, by id.
let summary, known = {}, listed = {}, pageCount = 1, drawing = 0;
let changes = Promise.resolve(); // Changes go to the server one by one, in the user's order.
let unsent = 0;

const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const linkTo = (values) => `#${new URLSearchParams(Object.entries(values).filter(([, value]) => value !== undefined && value !== ""))}`;
const amend = (values) => history.replaceState(null, "", linkTo({ ...place(), ...values }));
const liveClasses = () => summary.classes.filter(({ fate }) => fate === null).map(({ name }) => name);
const fateOf = (label) => summary.classes.find(({ name }) => name === label)?.fate ?? null;

/** The address of the present filters with some changed, from the first page and in a fresh order. */
function filtered(values) {
  const { label, show, low, high, name, order } = place();
  return { label, show, low, high, name, order, ...values };
}

function go(values) {
  history.pushState(null, "", linkTo(values));
  return draw();
}

// Tiles.

function drawCard(figure, card) {
  cards.set(figure, card);
  figure.dataset.label = card.label;
  if (card.suggested) figure.dataset.suggested = card.suggested;
  else delete figure.dataset.suggested;
  const isFlagged = !card.verdict && ["mislabeled", "outlier"].includes(card.issue);
  const issue = card.verdict || card.issue === "ok" ? "" : ` ${card.suggested ? `→ ${card.suggested}` : card.issue}`;
  const label = place().label === undefined && ` ${card.label}${card.suggested && issue ? `\n${issue.trim()}` : ""}`;
  figure.dataset.score = `${card.score.toFixed(2)}${issue}`;
  figure.classList.toggle("flagged", isFlagged);
  figure.querySelector("figcaption").textContent = `${card.score.toFixed(2)}${label || issue}`;
  drawMark(figure, card.verdict, card.newLabel);
  return figure;
}

function tile(card) {
  const image = element("img", { src: `image/${card.id}`, alt: "", loading: "lazy", draggable: false });
  const copies = card.copies > 1 && element("span", { className: "copies" }, `×${card.copies}`);
  return drawCard(element("figure", { title: card.source }, image, copies, element("figcaption")), card);
}

const sheet = (images) => element("div", { className: "sheet" }, images.map(tile));

function update(fresh) {
  const byId = new Map(fresh.map((card) => [card.id, card]));
  for (const figure of marking.figures) {
    if (byId.has(cards.get(figure).id)) drawCard(figure, byId.get(cards.get(figure).id));
  }
  if (marking.isLarge) marking.enlarge(true);
}

// Views.

function groupHeader(group) {
  const all = group.open === group.count ? "all" : "the other";
  const act = (text, verdict) => group.open > 0 && button(`${text} ${all} ${group.open}`, () => markGroup(group, verdict));
  return element(
    "header", {}, element("b", {}, counted(group.count, "image")),
    element("span", { className: group.open && group.score < 0.5 ? "warn" : "dim" }, group.open ? `about ${Math.round(100 * (1 - group.score))}% wrong` : "all reviewed"),
    group.count > group.images.length && button("Show all", () => openGroup(group)),
    act("Keep", "right"), act("Drop", "wrong"), act("Relabel", "relabel"),
  );
}

function groupSection(group) {
  const section = element("section", {}, groupHeader(group), sheet(group.images));
  cards.set(section, group);
  return section;
}

async function fetchView(at) {
  if (at.view === "teach") {
    const images = await call("ask", { skipped: [...skipped] });
    return { title: "Teach", total: "The images that it would learn most from", content: images.length ? [sheet(images)] : [] };
  }
  if (at.view === "groups") {
    const groups = await call("groups", { label: at.label });
    return { title: at.label, total: `${counted(groups.length, "group")} that look alike`, content: groups.map(groupSection) };
  }
  const { label, show, low, high, name, group, like, order } = at;
  const query = { label, show, low, high, name, group, like, order };
  const page = await call("page", { query, visit: at.visit, number: Math.max(0, Math.floor(at.page) - 1 || 0) });
  const parts = [label, group && "one group", show && show !== "all" && FILTERS[show][0], like && "Most alike first"];
  const title = parts.filter(Boolean).join(" · ") || "All images";
  return { title, total: counted(page.total, "image"), content: page.total ? [sheet(page.images)] : [], page };
}

/** Show the view in the address. The cursor goes to `cursor` in the list of figures, if that is given. */
async function draw({ cursor, isLarge = false } = {}) {
  const turn = ++drawing;
  if (!place().visit) amend({ visit: randomName() });
  const at = place();
  marking.chosen = null; // No key may mark the old page's images meanwhile.
  marking.select([...marking.selected], false);
  $("sheets").ariaBusy = true;
  await changes;
  const { title, total, content, page } = await fetchView(at).catch((error) => ({ title: "", total: "", content: [element("p", {}, error.message)] }));
  if (turn !== drawing) return;
  $("title").textContent = title;
  $("total").textContent = total;
  $("sheets").replaceChildren(...(content.length ? content : [element("p", {}, at.view === "teach" ? "There is nothing left to ask." : "No image matches.")]));
  $("sheets").scrollTop = 0;
  $("sheets").ariaBusy = false;
  pageCount = page?.pages ?? 1;
  $("pager").hidden = pageCount < 2;
  $("page").value = (page?.number ?? 0) + 1;
  $("pages").textContent = `of ${pageCount.toLocaleString("en")}`;
  drawControls();
  document.querySelector("#classes [aria-current]")?.scrollIntoView({ block: "nearest" });
  const all = marking.figures;
  marking.choose(all.find((figure) => cards.get(figure).id === at.at) ?? all.at(cursor ?? (at.view === "teach" ? 0 : all.length)));
  marking.enlarge(isLarge || at.view === "teach");
}

function drawControls() {
  const at = place();
  const fate = fateOf(at.label);
  for (const [id, value] of [["find", at.name ?? ""], ["low", at.low ?? 0], ["high", at.high ?? 1], ["order", at.order ?? "worst"]]) {
    if (document.activeElement !== $(id)) $(id).value = value;
  }
  $("order").hidden = Boolean(at.view || at.like);
  $("to-groups").hidden = $("drop").hidden = at.label === undefined;
  $("merge").hidden = at.label === undefined || fate !== null;
  $("to-groups").replaceChildren(at.view === "groups" ? "Grid " : "Groups ", element("kbd", {}, "V"));
  $("drop").textContent = fate === null ? "Drop class" : "Restore class";

  const link = (values, isCurrent, text, ...more) => element("a", { href: linkTo(values), ariaCurrent: isCurrent ? "page" : null }, element("bdi", {}, text), ...more);
  const number = (count, className = "") => element("span", { className }, count.toLocaleString("en"));
  const counts = { ...summary.counts, changed: summary.changes && summary.changes.flagged + summary.changes.cleared };
  $("filters").replaceChildren(...Object.entries(FILTERS).filter(([show]) => counts[show] || ["flagged", "reviewed"].includes(show)).map(([show, [text, title]]) => Object.assign(
    link(filtered({ show }), at.view !== "teach" && show === (at.show ?? "all"), text, number(counts[show])), { title },
  )));
  // Drawing a thousand classes takes longer than the page's images, so turning a page skips it.
  const links = linkTo(filtered({}));
  if (listed.summary === summary && listed.links === links) return;
  listed = { summary, links };
  $("classes").replaceChildren(
    link(filtered({ label: undefined }), at.label === undefined, "All classes"),
    ...summary.classes.map(({ name, count, flagged, fate }) => Object.assign(
      fate === null
        ? link(classPlace(name), name === at.label, name, flagged > 0 && number(flagged, "warn"), number(count))
        : link({ label: name }, name === at.label, name, element("span", {}, fate ? "merged" : "dropped")),
      { className: fate === null ? "" : "gone", title: fate ? `Merged into ${fate}` : `${name}: ${flagged} flagged of ${count}` },
    )),
  );
}

/** A class opens as groups, unless a filter is set, which groups would ignore. */
function classPlace(label) {
  const { show = "all", low, high, name } = place();
  return show === "all" && !(low || high || name) ? { label, view: "groups" } : filtered({ label });
}

async function drawSummary() {
  summary = await call("summary");
  const { errors, unflaggedErrors, counts, calibrated } = summary;
  const reviewed = `${counts.reviewed.toLocaleString("en")} reviewed of ${counted(counts.all, "image")}`;
  document.title = `${summary.name} · weakshot review`;
  $("run-name").textContent = summary.name;
  $("estimate").replaceChildren(...(calibrated || counts.reviewed
    ? [element("b", {}, `About ${counted(errors, "error")} left`), `, ${unflaggedErrors.toLocaleString("en")} of them not flagged · ${reviewed}`]
    : [`${counted(counts.all, "image")}. This method's scores are only a ranking, so give some verdicts for an estimate of the errors.`]));
  drawControls();
}

/** Bring the marks and the scores on the page up to date. Nothing moves. */
async function refresh() {
  await drawSummary();
  await changes;
  const [turn, sent] = [drawing, changes];
  const isCurrent = () => turn === drawing && sent === changes;
  const groups = place().view === "groups" ? await call("groups", { label: place().label }) : [];
  const images = await call("images", { ids: marking.figures.map((figure) => cards.get(figure).id) });
  if (!isCurrent()) return;
  update(images);
  for (const section of document.querySelectorAll("main section")) {
    const group = groups.find((group) => group.group === cards.get(section).group && group.count === cards.get(section).count);
    if (!group) return draw(); // Another tab has merged a class into this one.
    cards.set(section, group);
    section.firstChild.replaceWith(groupHeader(group));
  }
}

let polling;

/** Follow what this tab, other tabs and commands have changed. One round runs at a time. */
function poll() {
  const round = async () => {
    const status = await call("status");
    if (status.revision !== known.revision) {
      if (status.results === known.results) await refresh();
      else await drawSummary().then(draw);
    }
    const isRepeat = status.results === (known.before ?? status.results);
    known = { ...status, before: status.command?.state === "running" ? known.before ?? status.results : undefined };
    drawCommand(status.command && { ...status.command, isRepeat });
  };
  return (polling = (polling ?? Promise.resolve()).catch(() => {}).then(round));
}

// Changes.

/** Queue a change. If one fails, the page is brought up to date, so that it shows only what is saved. */
function change(send) {
  unsent += 1;
  const done = changes.then(send).finally(() => {
    if (--unsent) return;
    known.revision = undefined;
    poll();
  });
  changes = done.catch(() => {});
  return done;
}

function mark(parts) {
  const figures = parts.flatMap((part) => part.figures);
  for (const figure of figures) figure.classList.add("saving");
  change(async () => {
    const marks = parts.flatMap(({ figures, verdict, newLabel }) => figures.map((figure) => (
      { id: cards.get(figure).id, shown: cards.get(figure).stored, verdict, new_label: newLabel }
    )));
    update(await call("mark", { tab, marks }));
  }).finally(() => figures.forEach((figure) => figure.classList.remove("saving")));
}

function markGroup(group, verdict) {
  const { label } = place();
  const section = marking.chosen?.closest("section");
  const send = (newLabel) => {
    const values = newLabel === label ? { verdict: "right" } : { verdict, new_label: newLabel };
    if (section?.nextSibling && cards.get(section).group === group.group) marking.choose(section.nextSibling.querySelector("figure"));
    change(async () => {
      const count = await call("mark_group", { tab, label, group: group.group, count: group.count, ...values });
      toast(count ? `Saved a verdict on ${counted(count, "image")}. U undoes it.` : "All of that group had verdicts, which stay.");
    });
  };
  if (verdict === "relabel") pickClass(`Relabel ${counted(group.open, "image")} as`, liveClasses(), send);
  else send();
}

/** Act on the cursor's group. Shift may still be down from selecting, and then the selection is meant. */
function withGroup(action, key) {
  if (marking.selected.size) return key ? marking.actions[key]() : toast("Press Esc first, to end the selection.");
  const section = marking.targets().length && !marking.isLarge && marking.chosen?.closest("section");
  if (section) action(cards.get(section));
  else if (place().view !== "groups") toast("That key is for groups. Open a class, and press V.");
}

const openGroup = ({ group }) => go({ label: place().label, group });

async function markClass(shown, into, then) {
  const { label } = place();
  await change(() => call("mark_class", { tab, label, into, shown }));
  await drawSummary();
  toast(`${into === null ? "Restored" : into ? "Merged" : "Dropped"} ${label}. U undoes it.`);
  go(then);
}

function undo(entry) {
  return change(async () => {
    const undone = await call("undo", { tab, entry });
    if (!undone) return toast("This tab has nothing to undo. H shows the history of all tabs.");
    const isSpent = !undone.ids.length && !undone.classes.length;
    toast(isSpent ? `Undoing “${undone.title}” changed nothing, since other verdicts stand.` : `Undone: ${undone.title}`);
    if (undone.classes.length) return void drawSummary().then(() => go({ ...place(), visit: undefined }));
    const images = await call("images", { ids: undone.ids });
    const find = () => marking.figures.find((figure) => undone.ids.includes(cards.get(figure).id));
    if (place().view === "teach" && !find()) $("sheets").querySelector(".sheet")?.prepend(...images.map(tile));
    update(images);
    if (find()) marking.choose(find());
  });
}

function turnPage(step, isLarge) {
  const page = Number($("page").value) + step;
  if (page < 1 || page > pageCount) return marking.say(`That was the ${step > 0 ? "last" : "first"} image`);
  history.pushState(null, "", linkTo({ ...place(), page, at: undefined }));
  draw({ cursor: step > 0 ? 0 : -1, isLarge });
}

const inClass = (action) => () => place().label !== undefined && action(place().label);
const marking = new Marking({
  root: $("sheets"),
  classes: liveClasses,
  mark,
  undo: () => undo(),
  async details(figure) {
    const { files, classes } = await call("details", { id: cards.get(figure).id });
    const urls = (ids) => ids.map((id) => `image/${id}`);
    return { files, classes: classes.map(({ label, verified, best }) => ({ label, verified: urls(verified), best: urls(best) })) };
  },
  moved(figure) {
    clearTimeout(this.timer); // Browsers limit how often the address may change.
    const turn = drawing;
    this.timer = setTimeout(() => turn === drawing && amend({ at: cards.get(figure).id }), 50);
  },
  ended(step) {
    if (place().view !== "teach") return turnPage(step, marking.isLarge);
    if (step < 0) return;
    for (const figure of marking.figures) skipped.add(cards.get(figure).id);
    draw();
  },
  keys: {
    g: () => pickClass("Go to", summary.classes.map(({ name }) => name), (label) => {
      history.pushState(null, "", linkTo(classPlace(label)));
      draw({ cursor: 0 });
    }),
    "/": () => $("find").focus(),
    f: () => marking.chosen && go({ like: cards.get(marking.chosen).id, at: cards.get(marking.chosen).id }),
    t: () => go({ view: "teach" }),
    h: () => showHistory(),
    v: inClass((label) => go(place().view === "groups" ? { label } : { label, view: "groups" })),
    o: () => withGroup(openGroup),
    "shift+r": () => withGroup((group) => markGroup(group, "right"), "r"),
    "shift+w": () => withGroup((group) => markGroup(group, "wrong"), "w"),
    "shift+l": () => withGroup((group) => markGroup(group, "relabel"), "l"),
    "shift+m": inClass((label) => pickClass(`Merge ${label} into`, liveClasses().filter((name) => name !== label), (into) => markClass(null, into, { label: into, view: "groups" }))),
    "shift+d": inClass((label) => markClass(fateOf(label), fateOf(label) === null ? "" : null, { label })),
    "[": () => turnPage(-1),
    "]": () => turnPage(1),
    train: () => start("train"),
    export: askWhereToExport,
  },
});

let typing;
$("find").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => go(filtered({ name: $("find").value.trim() })), 200);
});
for (const id of ["low", "high", "order"]) $(id).addEventListener("change", () => go(filtered({ [id]: $(id).value })));
$("page").addEventListener("change", () => go({ ...place(), page: $("page").value, at: undefined }));
window.addEventListener("popstate", () => draw());
window.addEventListener("beforeunload", (event) => unsent && event.preventDefault());

(async function follow() {
  await poll().catch((error) => toast(error.message, true));
  setTimeout(follow, isWatching ? POLL_MS / 3 : POLL_MS);
})();
