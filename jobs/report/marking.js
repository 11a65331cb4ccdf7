// Choosing, enlarging and marking images, for both report.html and the review app.
// An image is a figure whose title is its path, with data-label and perhaps data-suggested.
"use strict";
const $ = (id) => document.getElementById(id);

/** Make an element. Strings among the children become text, never markup. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const plain = (name) => name.normalize("NFKD").replace(/[\p{M}\s_]/gu, "").toLowerCase();

function drawMark(figure, verdict, newLabel) {
  for (const name of ["right", "wrong", "relabel"]) figure.classList.toggle(name, name === verdict);
  if (verdict && verdict !== "none") figure.dataset.mark = newLabel ? `→ ${newLabel}` : verdict;
  else delete figure.dataset.mark;
}

/** Ask for one of `names`. Enter takes a name only if it is the one best match, or was moved to. */
function pickClass(title, names, picked) {
  const MAX_CHOICES = 100;
  const box = $("new-label");
  let choices, at;
  const finish = (name) => {
    $("picker").close();
    box.blur();
    picked(name);
  };
  const draw = () => {
    const rows = choices.map((name) => element("div", { role: "option", onclick: () => finish(name) }, name));
    rows[at]?.setAttribute("aria-selected", true);
    $("choices").replaceChildren(...(rows.length ? rows : ["No class matches."]));
    rows[at]?.scrollIntoView({ block: "nearest" });
  };
  box.oninput = () => {
    const typed = box.value.trim().toLowerCase();
    const tiers = [
      (name) => name === box.value,
      (name) => name.toLowerCase() === typed,
      (name) => plain(name) === plain(typed),
      (name) => name.toLowerCase().includes(typed),
      (name) => plain(name).includes(plain(typed)),
    ].map((fits) => names.filter(fits)).filter((found) => found.length);
    choices = [...new Set(tiers.flat())].slice(0, MAX_CHOICES);
    at = tiers[0]?.length === 1 ? 0 : -1;
    draw();
  };
  box.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing || !(step || event.key === "Enter")) return;
    event.preventDefault();
    event.stopPropagation();
    if (step) at = Math.max(0, Math.min(choices.length - 1, at + step));
    if (step) draw();
    else if (choices[at] !== undefined) finish(choices[at]);
  };
  $("picker-title").textContent = title;
  box.value = "";
  box.oninput();
  $("picker").showModal();
}

/**
 * The cursor, the selection, the large view and the keys. The page says where verdicts go:
 * - root: the element that holds the figures.
 * - classes(): the names to relabel with.
 * - mark(parts): store each {figures, verdict, newLabel}, as one action, and then call drawMark.
 * - undo(): take back the last action.
 * - details(figure): {files, classes: [{label, verified, best}]}, with the examples' URLs.
 * - moved(figure): the cursor is there now.
 * - ended(step): the cursor would leave the figures, forwards (1) or backwards (-1).
 * - keys: further actions, by names such as "g" and "shift+w".
 */
class Marking {
  chosen = null;
  clicked = null; // The cursor, if the user put it there, so that a click with Ctrl may add to it.
  selected = new Set();

  constructor(page) {
    this.page = page;
    this.actions = {
      r: () => this.mark("right"),
      w: () => this.mark("wrong"),
      s: () => this.mark("suggested"),
      c: () => this.mark("none"),
      l: () => this.targets().length && pickClass("Relabel as", page.classes(), (name) => this.mark("relabel", name)),
      u: page.undo,
      x: () => this.chosen && this.select([this.chosen], !this.selected.has(this.chosen)),
      enter: () => this.enlarge(!this.isLarge),
      " ": () => this.enlarge(!this.isLarge),
      escape: () => (this.isLarge ? this.enlarge(false) : this.select([...this.selected], false)),
      "?": () => $("keys").showModal(),
      ...page.keys,
    };
    document.addEventListener("keydown", (event) => this.onKey(event));
    document.addEventListener("click", (event) => this.onClick(event));
    page.root.addEventListener("dblclick", (event) => event.target.closest("figure") && this.enlarge(true));
    // A clicked button must not take the focus, or Space and Enter would press it again.
    document.addEventListener("mousedown", (event) => {
      if (event.target.closest("button") && !event.target.closest("dialog")) event.preventDefault();
    });
    $("review").hidden = false;
    this.describe();
  }

  get figures() {
    return [...this.page.root.querySelectorAll("figure:not([hidden], [hidden] *)")];
  }

  get isLarge() {
    return !$("viewer").hidden;
  }

  onKey(event) {
    const key = event.key?.toLowerCase();
    if (!key || document.querySelector("dialog[open]")) return;
    const focused = event.target.closest("dialog") ? document.body : event.target; // It has just closed.
    if (focused.matches("input:not([type=checkbox]), select")) {
      if (key === "escape" || key === "enter") event.target.blur();
      return;
    }
    if (focused.matches("button, a, input, summary") && [" ", "enter"].includes(key)) {
      if (event.repeat) event.preventDefault();
      return;
    }
    const withControl = event.ctrlKey || event.metaKey;
    if (withControl && key === "a" && this.chosen) {
      event.preventDefault();
      this.select(this.figures.filter((figure) => figure.parentNode === this.chosen.parentNode), true);
    }
    if (withControl || event.altKey) return;
    const name = event.shiftKey && /^[a-z]$/.test(key) ? `shift+${key}` : key;
    const action = this.actions[name] ?? (name.startsWith("shift+") ? this.actions[key] : undefined);
    if (!key.startsWith("arrow") && typeof action !== "function") return;
    event.preventDefault();
    if (key.startsWith("arrow")) this.move(key, event.shiftKey);
    else if (!event.repeat) action(); // A held key would mark images that the user has not seen.
  }

  onClick(event) {
    if (event.target.matches("dialog")) {
      const { left, right, top, bottom } = event.target.getBoundingClientRect();
      if (event.x < left || event.x > right || event.y < top || event.y > bottom) event.target.close();
    }
    if (event.detail > 1) return; // The second click of a double click.
    this.actions[event.target.closest("[data-key]")?.dataset.key]?.();
    const figure = event.target.closest("figure");
    if (!figure) return;
    if (event.shiftKey && this.chosen) this.selectUpTo(figure);
    else if (event.ctrlKey || event.metaKey) {
      const isSelected = !this.selected.has(figure);
      if (this.clicked && this.isOnScreen(this.clicked)) this.select([this.clicked], true);
      this.select([figure], isSelected);
    } else this.select([...this.selected], false);
    this.choose(figure, false);
    if (!(event.shiftKey || event.ctrlKey || event.metaKey)) this.clicked = figure;
  }

  isOnScreen(figure) {
    const box = figure.getBoundingClientRect();
    const top = Math.max(0, this.page.root.getBoundingClientRect().top);
    const middle = (box.top + box.bottom) / 2;
    return box.height > 0 && middle > top && middle < $("review").getBoundingClientRect().top;
  }

  choose(figure, scroll = true) {
    this.chosen?.classList.remove("chosen");
    this.chosen = figure ?? null;
    this.clicked = null;
    if (figure) {
      document.activeElement?.closest("a, button")?.blur();
      figure.classList.add("chosen");
      if (scroll) figure.scrollIntoView({ block: "nearest" });
      this.page.moved(figure);
    }
    this.enlarge(this.isLarge);
  }

  /** Forget figures that have left the page or are hidden. */
  reset() {
    this.select([...this.selected], false);
    this.choose(null);
  }

  select(figures, isSelected) {
    for (const figure of figures) {
      figure.classList.toggle("selected", isSelected);
      this.selected[isSelected ? "add" : "delete"](figure);
    }
    this.describe();
  }

  selectUpTo(figure) {
    const all = this.figures;
    const [first, last] = [all.indexOf(this.chosen), all.indexOf(figure)].sort((a, b) => a - b);
    this.select(all.slice(first, last + 1), true);
  }

  move(key, extending) {
    const all = this.figures;
    if (!this.chosen || !(this.isLarge || this.isOnScreen(this.chosen))) {
      return this.choose(all.find((figure) => this.isOnScreen(figure)) ?? this.chosen ?? all[0]);
    }
    const step = key === "arrowright" || key === "arrowdown" ? 1 : -1;
    const at = all.indexOf(this.chosen);
    const ahead = step > 0 ? all.slice(at + 1) : all.slice(0, at).reverse();
    const byLine = (key === "arrowup" || key === "arrowdown") && !this.isLarge;
    const next = byLine ? this.nearestOnNextLine(ahead) : ahead[0];
    if (!next) return byLine || extending || this.page.ended(step);
    if (extending) this.selectUpTo(next);
    this.choose(next);
  }

  nearestOnNextLine(ahead) {
    const from = this.chosen.getBoundingClientRect();
    let best, line;
    for (const figure of ahead) {
      const { top, left } = figure.getBoundingClientRect();
      if (top === from.top) continue;
      if (top !== (line ??= top)) break;
      const gap = Math.abs(left - from.left);
      if (!best || gap < best.gap) best = { figure, gap };
    }
    return best?.figure;
  }

  /** The figures that a verdict would go to. A cursor that is off the screen is shown instead. */
  targets() {
    if (this.selected.size && !this.isLarge) return [...this.selected];
    if (!this.chosen || this.isLarge || this.isOnScreen(this.chosen)) return this.chosen ? [this.chosen] : [];
    this.choose(this.chosen);
    this.say("Nothing was marked, since this image was off the screen");
    return [];
  }

  mark(verdict, newLabel) {
    const targets = this.targets().filter((figure) => verdict !== "suggested" || figure.dataset.suggested);
    if (!targets.length) return;
    const labelOf = (figure) => (verdict === "suggested" ? figure.dataset.suggested : newLabel);
    const outcome = (figure) => (labelOf(figure) === figure.dataset.label ? "" : labelOf(figure));
    const parts = [...Map.groupBy(targets, outcome)].map(([label, figures]) => ({
      figures,
      verdict: label === undefined ? verdict : label ? "relabel" : "right",
      newLabel: label || undefined,
    }));
    this.page.mark(parts);
    const wasSelection = this.selected.size && !this.isLarge;
    this.select(targets, false);
    if (wasSelection || verdict === "none") return;
    const all = this.figures;
    const next = all[all.indexOf(this.chosen) + 1];
    if (next) this.choose(next);
    else this.page.ended(1);
  }

  say(text) {
    $("status").textContent = text;
  }

  describe() {
    const { chosen } = this;
    const many = this.selected.size && !this.isLarge ? [...this.selected] : null;
    if (many) this.say(`${counted(many.length, "image")} selected`);
    else this.say(chosen ? `${chosen.dataset.label} · ${chosen.title}` : "Click an image, or press an arrow key");
    const targets = many ?? (chosen ? [chosen] : []);
    const able = (key) => targets.some((figure) => key !== "s" || figure.dataset.suggested);
    for (const key of ["r", "w", "s", "l", "c", "enter"]) {
      document.querySelector(`#review [data-key=${key}]`).disabled = !able(key);
    }
  }

  async enlarge(isOpen) {
    const figure = this.chosen;
    const source = figure?.querySelector("img")?.src;
    $("viewer").hidden = !(isOpen && source);
    this.describe();
    if (!this.isLarge) return;
    if ($("large").src !== source) {
      // A new element, or the last picture would show under this one's name until it has loaded.
      $("large").replaceWith(element("img", { id: "large", alt: "The chosen image", src: source }));
      $("examples").replaceChildren();
    }
    const mark = figure.dataset.mark && `your verdict: ${figure.dataset.mark}`;
    const about = [figure.title, `score ${figure.dataset.score ?? figure.querySelector("figcaption").textContent}`, mark];
    $("question").textContent = `Is this “${figure.dataset.label}”?`;
    $("about").textContent = about.filter(Boolean).join(" · ");
    const { files, classes } = await this.page.details(figure);
    if (figure !== this.chosen) return;
    const strip = (title, urls) => urls.length
      ? [element("h4", {}, title), element("div", { className: "strip" }, urls.map((src) => element("img", { src, alt: "" })))]
      : [];
    $("examples").replaceChildren(
      ...classes.map(({ label, verified, best }, at) => element(
        "div", {}, element("h3", {}, `${at ? "Suggested" : "Filed under"}: ${label}`),
        strip("Verified", verified), strip("Best scored", best),
      )),
      ...(files.length > 1 ? [element("p", { className: "dim" }, `The verdict covers its copies: ${files.join(", ")}`)] : []),
    );
  }
}
