"use strict";
// A log's text only ever becomes text nodes. A pane draws just the rows that are in view.
const ROW = 18, ROWS_IN_VIEW = 20, ROWS_ABOVE = 12, ROWS_DRAWN = 50, PANES_AT_FIRST = 8;
const PACKAGES_FOLDER = /File "[^"]*\/(?:site|dist)-packages\//;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

class Pane {
  constructor(lane, viewer) {
    this.viewer = viewer;
    this.label = lane.label;
    this.rows = this.all = [];
    this.size = lane.lines.length;
    for (const [number, time, text, head, isTrouble, leftOut] of lane.lines) {
      if (leftOut) this.all.push({ time, text: `${leftOut} lines left out` });
      this.all.push({ number, time, text, head, isTrouble });
    }
    this.count = element("small", "");
    this.sheet = element("div", "");
    this.window = element("div", "window", this.sheet);
    this.window.tabIndex = 0;
    this.window.addEventListener("scroll", () => this.draw());
    const title = element("h5", "", `${lane.label} ${lane.position} `, this.count);
    this.box = element("div", lane.isBlamed ? "pane blamed" : "pane", title, this.window);
    this.box.dataset.lane = lane.label;
    this.check = Object.assign(element("input", ""), { type: "checkbox" });
    this.check.addEventListener("change", () => this.show(this.check.checked));
    this.hits = element("b", "");
    this.choice = element("label", "", this.check, lane.label, this.hits);
  }

  show(isShown) {
    this.check.checked = isShown;
    this.box.hidden = !isShown;
    this.viewer.turn([this]);
  }

  filter(pattern) {
    this.rows = pattern ? this.all.filter((row) => row.number && pattern.test(row.text)) : this.all;
    const total = `${this.size} lines`;
    this.count.textContent = pattern ? `${this.rows.length} of ${total}` : total;
    this.hits.textContent = (pattern && this.rows.length) || "";
  }

  find(time, number) {
    let index = number ? this.rows.findIndex((row) => row.number === number) : -1;
    if (index < 0) index = this.rows.findLastIndex((row) => row.time <= time);
    this.here = this.rows[index];
    this.sheet.style.height = `${this.rows.length * ROW}px`;
    this.top = Math.max(0, Math.min(index - ROWS_ABOVE, this.rows.length - ROWS_IN_VIEW)) * ROW;
    this.draw(true, this.top);
  }

  scroll() {
    this.window.scrollTop = this.top;
    if (!this.viewer.pattern) return;
    const match = this.sheet.querySelector(".here mark") ?? this.sheet.querySelector("mark");
    const left = match ? match.offsetLeft - match.parentNode.offsetLeft : 0;
    const width = this.window.clientWidth;
    this.window.scrollLeft = left > width * 0.7 ? left - width / 2 : 0;
  }

  draw(isStale, top = this.window.scrollTop) {
    const first = Math.max(0, Math.floor(top / ROW / 10) * 10 - 10);
    if (first === this.first && !isStale) return;
    this.first = first;
    this.sheet.style.paddingTop = `${first * ROW}px`;
    const rows = this.rows.slice(first, first + ROWS_DRAWN);
    this.sheet.replaceChildren(...rows.map((row) => this.drawRow(row)));
  }

  drawRow(row) {
    if (!row.number) return element("div", "row gap", element("i", "", "…"), row.text);
    const { pattern, logs, whole } = this.viewer;
    const brief = row.text.slice(row.head).replace(PACKAGES_FOLDER, 'File "…/');
    const shown = whole.checked || (pattern && !pattern.test(brief)) ? row.text : brief;
    const parts = pattern ? shown.split(pattern) : [shown];
    const text = parts.map((part, index) => (index % 2 ? element("mark", "", part) : part));
    const time = element("i", "", (row.time - logs.origin).toFixed(3));
    time.title = `line ${row.number} of combined.log`;
    const drawn = element("div", "row", time, ...text);
    drawn.classList.toggle("trouble", row.isTrouble);
    drawn.classList.toggle("deciding", logs.deciding.includes(row.number));
    drawn.classList.toggle("root", row.number === logs.cause);
    drawn.classList.toggle("here", row === this.here);
    drawn.addEventListener("click", () => {
      if (getSelection().isCollapsed) this.pick(row);
    });
    return drawn;
  }

  pick(row) {
    // A match is opened among its neighbours. Any other line stays under the pointer.
    const wasSearching = this.viewer.pattern, top = this.window.scrollTop;
    this.viewer.turnTo(row.time, row.number);
    if (!wasSearching) this.window.scrollTop = top;
  }
}

class Viewer {
  constructor(root, logs) {
    this.logs = logs;
    this.input = root.querySelector("input");
    this.whole = root.querySelector(".whole input");
    this.whole.addEventListener("change", () => this.panes.forEach((pane) => pane.draw(true)));
    this.panes = logs.lanes.map((lane) => new Pane(lane, this));
    const isBlamed = (pane) => pane.box.classList.contains("blamed");
    // With roles, the other ranks of the same server come next.
    const serverOf = (pane) => pane?.label.match(/^(prefill|decode)\d+(-restarted)?/)?.[0];
    const isNear = (pane) => serverOf(pane) === serverOf(this.panes.find(isBlamed));
    const inOrder = [...this.panes].sort((a, b) => isBlamed(b) - isBlamed(a) || isNear(b) - isNear(a));
    root.querySelector(".panes").replaceChildren(...inOrder.map((pane) => pane.box));
    root.querySelector(".choices").append(...this.panes.map((pane) => pane.choice));
    const hasCause = (pane) => pane.all.some((row) => row.number === logs.cause);
    const speaking = inOrder.filter((pane) => pane.all.length);
    const ranks = speaking.filter((pane) => /(^|-)rank\d/.test(pane.label));
    const chosen = (ranks.length > 1 ? ranks : speaking.slice(0, 2)).slice(0, PANES_AT_FIRST);
    for (const pane of this.panes) {
      pane.check.checked = chosen.includes(pane) || isBlamed(pane) || hasCause(pane);
      pane.box.hidden = !pane.check.checked;
    }

    this.input.addEventListener("input", () => this.search());
    root.querySelector(".back").addEventListener("click", () => this.turnTo(logs.moment, logs.cause));
    for (const track of root.closest(".case").querySelectorAll(".track")) {
      track.addEventListener("click", (event) => this.followClick(track, event));
    }
    [this.moment, this.line] = [logs.moment, logs.cause];
    this.search();
    root.classList.add("ready");
  }

  search() {
    const literal = this.input.value.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
    if (this.pattern) this.panes.forEach((pane) => (pane.window.scrollLeft = 0));
    this.pattern = literal ? new RegExp(`(${literal})`, "i") : null;
    for (const pane of this.panes) pane.filter(this.pattern);
    this.turn(this.panes);
  }

  // All are drawn before any is scrolled, so that the page is laid out once.
  turn(panes) {
    const shown = panes.filter((pane) => !pane.box.hidden);
    for (const pane of shown) pane.find(this.moment, this.line);
    for (const pane of shown) pane.scroll();
  }

  turnTo(time, number) {
    [this.moment, this.line, this.input.value] = [time, number, ""];
    this.search();
  }

  followClick(track, event) {
    const { start, end } = track.closest(".timeline").dataset, box = track.getBoundingClientRect();
    this.panes.find((pane) => pane.label === track.parentNode.dataset.lane)?.show(true);
    this.turnTo(Number(start) + ((end - start) * (event.clientX - box.left)) / box.width);
  }
}

async function unpack(root) {
  const packed = atob(root.querySelector("script").textContent), bytes = new Uint8Array(packed.length);
  for (let index = 0; index < packed.length; index++) bytes[index] = packed.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  new Viewer(root, await new Response(stream).json());
}

for (const details of document.querySelectorAll(".case")) {
  let root = details.querySelector(".logs");
  const load = () => {
    if (!details.open || !root) return;
    unpack(root);
    root = null;
  };
  details.addEventListener("toggle", load);
  load();
}

function openLinkedCase(hash) {
  const linked = document.getElementById(hash.slice(1));
  if (!linked?.matches(".case")) return;
  linked.open = true;
  (linked.matches(":first-of-type") ? linked.parentNode : linked).scrollIntoView();
}
for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.addEventListener("click", () => setTimeout(openLinkedCase, 0, link.hash));
}
openLinkedCase(location.hash);

const grid = document.querySelector(".scroll");
if (grid) grid.scrollLeft = grid.scrollWidth; // tonight is on the right

for (const button of document.querySelectorAll(".command button")) {
  button.addEventListener("click", async () => {
    const command = button.previousElementSibling;
    getSelection().selectAllChildren(command);
    try {
      await navigator.clipboard.writeText(command.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected"; // a page that is served without TLS has no clipboard
    }
  });
}
