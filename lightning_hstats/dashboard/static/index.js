// Draws the pages that Python builds. Text from a run reaches the page only as text nodes, never as markup.

const POLL_MS = 3000;
const TICKED_AT_FIRST = 4;
const THEMES = {
  light: { paper: "#ffffff", ink: "#1f2328", grid: "#e6e8eb" },
  dark: { paper: "#262626", ink: "#e8eaed", grid: "#3d3f42" },
};
const ALERT_COLUMNS = ["Onset", "Kind", "Signal", "Block", "Rank", "Value", "Baseline", "Cause", "Text"];

/** The tab. TensorBoard calls this inside an iframe. */
export async function render() {
  document.documentElement.lang = "en";
  const load = (node) => new Promise((done) => document.head.append(Object.assign(node, { onload: done })));
  const loaded = Promise.all([
    load(make("link", { rel: "stylesheet", href: "style.css" })),
    load(make("script", { src: "plotly.min.js" })),
  ]);
  const get = async (path) => {
    const [response] = await Promise.all([fetch(path), loaded]);
    if (!response.ok) throw new Error(`TensorBoard answered ${response.status}`);
    const answer = await response.json();
    if (answer.error) throw new Error(answer.error);
    return answer;
  };
  const host = window.parent.document.body;
  const followTheme = () => setTheme(host.classList.contains("dark-mode"));
  new MutationObserver(followTheme).observe(host, { attributeFilter: ["class"] });
  followTheme();
  const app = new App({ live: true, index: () => get("runs"), page: (query) => get(`page?${query}`) });
  for (let first = true; ; first = false) {
    // Behind another of TensorBoard's tabs the iframe has no width.
    if (first || (!document.hidden && document.body.clientWidth)) await app.refresh();
    await new Promise((wake) => setTimeout(wake, POLL_MS));
  }
}

/** The report, which holds its pages. */
export function renderReport({ index, views, incidents }) {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  dark.onchange = () => setTheme(dark.matches);
  setTheme(dark.matches);
  const page = async (query) => {
    if (query.has("alert")) return incidents[query.get("alert")];
    const view = query.get("view");
    return views[`${view} ${query.get(views[view].controls[0]?.name)}`] ?? views[view];
  };
  return new App({ live: false, index: async () => index, page }).refresh();
}

class App {
  view = "overview";
  choices = new Map();
  ticked = new Map();
  alerted = new Set();
  runs = [];

  constructor(source) {
    this.source = source;
    this.tabs = make("nav", { ariaLabel: "Views" });
    this.runList = make("fieldset", { className: "runs", hidden: true });
    this.status = make("p", { className: "status", role: "status" }, "Reading the logs…");
    this.skipped = make("details", { className: "skipped", hidden: true });
    this.guide = make("p", { className: "guide" });
    this.controls = make("div", { className: "controls" });
    this.cards = make("div", { className: "cards" });
    this.dialog = make("dialog", { ariaLabel: "Alert" });
    this.dialog.onclick = (event) => event.target === this.dialog && this.dialog.close();
    const main = make("main", {}, this.skipped, this.guide, this.controls, this.status, this.cards);
    document.body.append(make("header", {}, this.tabs, this.runList), main, this.dialog);
  }

  /** Asks what there is, and draws it if that has changed. */
  async refresh() {
    try {
      const index = await this.source.index();
      this.showSkipped(index.skipped);
      if (index.revision === this.revision) return;
      this.revision = index.revision;
      this.runs = index.runs;
      this.showTabs(index.empty ? [] : index.views);
      this.showRuns();
      if (index.empty) this.show({ guide: "", controls: [], cards: [], note: index.empty });
      else await this.draw();
    } catch (error) {
      this.fail(error);
    }
  }

  fail(error) {
    this.revision = undefined;
    this.status.textContent = `The logs could not be read (${error.message}). Trying again…`;
  }

  /** One request at a time: a dragged slider skips the steps that it has already left. */
  async draw(moved = false) {
    this.wanted = moved && this.wanted !== "all" ? "moved" : "all";
    if (this.cards.ariaBusy === "true") return;
    this.cards.ariaBusy = "true";
    try {
      while (this.wanted) {
        const query = new URLSearchParams([["view", this.view], ...this.choices]);
        for (const run of this.runs) if (this.ticked.get(run.key)) query.append("run", run.key);
        if (this.wanted === "moved") query.set("moved", "");
        this.wanted = null;
        const page = await this.source.page(query);
        if (query.get("view") === this.view) await this.show(page);
      }
    } catch (error) {
      this.fail(error);
    }
    this.cards.ariaBusy = "false";
  }

  show(page) {
    this.guide.textContent = page.guide;
    this.status.textContent = page.note ?? "";
    this.showControls(page.controls);
    // A zoom outlives new data and the slider, but not a choice that changes what the axes mean.
    const zoom = JSON.stringify([...this.choices].filter(([name]) => name !== "step"));
    return showCards(this.cards, page.cards, zoom, (run, alert) => this.openAlert(run, alert));
  }

  showTabs(views) {
    sync(this.tabs, views, ([name]) => name, ([name, title]) => {
      const choose = () => {
        this.view = name;
        this.showTabs(views);
        this.draw();
      };
      return make("button", { onclick: choose }, title);
    }).forEach((button, i) => (button.ariaCurrent = views[i][0] === this.view ? "page" : null));
  }

  showRuns() {
    const main = this.runs.filter((run) => !run.abandoned);
    const newest = this.source.live ? main.slice(-TICKED_AT_FIRST) : main;
    for (const run of this.runs) if (!this.ticked.has(run.key)) this.ticked.set(run.key, newest.includes(run));
    // A run is ticked when its first alert is seen, so that the overview hides none unasked.
    for (const run of main.filter((run) => run.alerts && !this.alerted.has(run.key))) {
      this.alerted.add(run.key);
      this.ticked.set(run.key, true);
    }
    this.runList.hidden = this.runs.length < 2;
    this.runList.ariaLabel = "Runs";
    sync(this.runList, this.runs, (run) => run.key, (run) => {
      const box = make("input", { type: "checkbox", checked: this.ticked.get(run.key), hidden: !this.source.live });
      box.onchange = () => {
        this.ticked.set(run.key, box.checked);
        this.draw();
      };
      return make("label", {}, box, runName(run));
    }).forEach((label, i) => {
      label.firstChild.checked = this.ticked.get(this.runs[i].key);
      label.lastChild.replaceWith(runName(this.runs[i]));
    });
  }

  showSkipped(messages) {
    if (!changed(this.skipped, messages)) return;
    this.skipped.hidden = !messages.length;
    const list = make("ul", {}, ...messages.map((message) => make("li", {}, message)));
    this.skipped.replaceChildren(make("summary", {}, `Some records were skipped (${messages.length})`), list);
    this.skipped.open = messages.length <= 3;
  }

  showControls(controls) {
    const create = ({ name, label, steps }) => {
      const input = steps ? make("input", { type: "range", min: 0 }) : make("select");
      input.ariaLabel = label;
      input.oninput = () => {
        if (!steps) this.choices.set(name, input.value);
        else if (input.value === input.max) this.choices.delete(name); // at its end the slider follows the run
        else this.choices.set(name, input.steps[input.value]);
        if (steps) showStep(input);
        this.draw(Boolean(steps));
      };
      return make("label", { className: steps ? "slider" : "" }, label, input, steps && make("output"));
    };
    sync(this.controls, controls, (control) => control.name, create).forEach((label, i) => {
      const { steps, options, value } = controls[i];
      const input = label.children[0];
      if (this.wanted) return; // the user has moved on since this page was asked for
      if (steps) {
        Object.assign(input, { steps, max: steps.length - 1, value: steps.indexOf(value) });
        showStep(input);
      } else {
        if (changed(input, options)) input.replaceChildren(...options.map(([key, text]) => new Option(text, key)));
        input.value = value;
      }
    });
  }

  async openAlert(run, alert) {
    try {
      const page = await this.source.page(new URLSearchParams({ view: "incident", run, alert }));
      const cards = make("div", { className: "cards" });
      const close = make("button", { className: "close", onclick: () => this.dialog.close() }, "Close");
      discard(this.dialog);
      this.dialog.replaceChildren(close, cards, make("p", { className: "guide" }, page.note ?? page.guide));
      if (!this.dialog.open) this.dialog.showModal();
      await showCards(cards, page.cards, alert);
    } catch (error) {
      this.fail(error);
    }
  }
}

function showStep(slider) {
  const latest = slider.value === slider.max ? " (latest)" : "";
  slider.ariaValueText = slider.nextSibling.value = slider.steps[slider.value].toLocaleString("en") + latest;
}

function showCards(parent, cards, zoom, openAlert) {
  const create = (card) => {
    const parts = ["heading", "verdict", "text", "facts", "chart", "note", "alerts"];
    return make("section", { className: card.wide ? "card wide" : "card" }, ...parts.map((className) => make("div", { className })));
  };
  const boxes = sync(parent, cards, (card) => `${card.run?.key} ${card.title}`, create);
  return Promise.all(cards.map((card, i) => card.content && fill(boxes[i], card, zoom, openAlert)));
}

async function fill(box, { title, run, content }, zoom, openAlert) {
  const part = (name, value, build) => {
    const node = box.querySelector(`.${name}`);
    if (changed(node, value)) node.replaceChildren(...(value && value.length !== 0 ? [build(value)] : []));
  };
  const open = (alert) => openAlert(run.key, alert);
  part("heading", [title, run], () => make("h2", {}, title, run && runName(run)));
  part("verdict", content.verdict, ({ status, text }) => make("p", { className: `is-${status}` }, text));
  part("text", content.text, (text) => make("blockquote", {}, ...marked(text)));
  part("facts", content.facts, (facts) =>
    make("dl", {}, ...facts.map(([name, value]) => make("div", {}, make("dt", {}, name), make("dd", {}, value)))),
  );
  part("note", [content.subtitle, content.note].filter(Boolean).join(". "), (note) => note);
  part("alerts", content.alerts, (alerts) => alertTable(alerts, open));

  const chart = box.querySelector(".chart");
  // An empty chart without a role is hidden, and Plotly cannot measure what is hidden.
  if (!content.figure) return Plotly.purge(Object.assign(chart, { role: null }));
  const fresh = !chart.data;
  const { data, layout } = content.figure;
  Object.assign(chart, { role: "figure", ariaLabel: title }).style.height = `${layout.height}px`;
  await Plotly.react(chart, data, { ...layout, height: undefined, uirevision: zoom, template: template() }, {
    responsive: true,
    displaylogo: false,
    showSendToCloud: false, // figures hold training text
    modeBarButtons: [["toImage", "zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d"]],
    toImageButtonOptions: { filename: title.replace(/\W+/g, "_"), scale: 2 },
  });
  if (fresh) chart.on("plotly_click", ({ points: [point] }) => point.data.meta === "alerts" && open(point.customdata));
}

function alertTable(alerts, open) {
  const rows = alerts.map(({ key, abandoned, headline, cells: [onset, ...cells], text }) => {
    const button = make("button", { ariaLabel: `Open ${headline}` }, onset);
    const first = make("td", {}, button, abandoned && make("span", { className: "badge" }, "abandoned"));
    const last = make("td", { className: "excerpt" }, ...(text ? marked(text) : []));
    return make("tr", { onclick: () => open(key) }, first, ...cells.map((cell) => make("td", {}, cell)), last);
  });
  const head = make("tr", {}, ...ALERT_COLUMNS.map((name) => make("th", { scope: "col" }, name)));
  return make("table", { ariaLabel: "Alerts" }, make("thead", {}, head), make("tbody", {}, ...rows));
}

const marked = ([before, token, after]) => [before, make("mark", {}, token), after];

function runName({ label, colour }) {
  const swatch = make("i");
  swatch.style.background = colour;
  return make("span", { className: "run" }, swatch, make("bdi", {}, label));
}

function setTheme(dark) {
  const theme = dark ? "dark" : "light";
  if (document.documentElement.dataset.theme === theme) return;
  document.documentElement.dataset.theme = theme;
  for (const chart of document.querySelectorAll(".chart")) if (chart.data) Plotly.relayout(chart, { template: template() });
}

function template() {
  const { paper, ink, grid } = THEMES[document.documentElement.dataset.theme];
  const axis = { gridcolor: grid, linecolor: grid, zeroline: false, automargin: true, title: { standoff: 8 } };
  return {
    layout: {
      paper_bgcolor: paper,
      plot_bgcolor: paper,
      colorway: [ink],
      font: { color: ink, family: "Roboto, system-ui, sans-serif", size: 12 },
      hoverlabel: { bgcolor: paper, font: { color: ink } },
      modebar: { bgcolor: paper, color: "#8a8f98", activecolor: ink },
      xaxis: axis,
      yaxis: axis,
    },
  };
}

/** An element. Strings among the children become text nodes. */
function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

/** Gives `parent` a child per item. Those that it has stay in place, and so keep their focus and zoom. */
function sync(parent, items, keyOf, create) {
  const keys = items.map(keyOf);
  for (const child of [...parent.children]) if (!keys.includes(child.key)) discard(child).remove();
  const old = new Map([...parent.children].map((child) => [child.key, child]));
  return items.map((item, i) => {
    const child = old.get(keys[i]) ?? Object.assign(create(item), { key: keys[i] });
    if (parent.children[i] !== child) parent.insertBefore(child, parent.children[i] ?? null);
    return child;
  });
}

function discard(node) {
  for (const chart of node.querySelectorAll(".chart")) Plotly.purge(chart);
  return node;
}

function changed(node, value) {
  const before = node.shows;
  node.shows = JSON.stringify(value ?? null);
  return node.shows !== before;
}
