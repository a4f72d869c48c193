// Cards and their charts. This file is served, and embedded, as one module with the other scripts.

const THEMES = {
  light: { paper: "#ffffff", ink: "#1f2328", grid: "#e6e8eb" },
  dark: { paper: "#262626", ink: "#e8eaed", grid: "#3d3f42" },
};
// A status has a sign and a shape of its own, so that it can be read without its colour.
const MARKS = { bad: ["✕", "Problem"], unsure: ["!", "Warning"], good: ["✓", "Healthy"] };
const ALERT_COLUMNS = ["Onset", "Kind", "Signal", "Block", "Rank", "Value", "Baseline", "Cause", "Ended", "Text"];
const PARTS = ["export", "heading", "verdict", "findings", "evidence", "advice", "text", "alerts", "facts", "lists", "subtitle", "chart", "note", "passages"];

function showCards(parent, cards, actions) {
  const create = (card) => make("section", { className: card.wide ? "card wide" : "card", run: card.run?.key }, ...PARTS.map((className) => make("div", { className })));
  const keyOf = (card, i) => `${card.run?.key} ${card.title} ${cards.slice(0, i).filter((c) => c.title === card.title && c.run?.key === card.run?.key).length}`;
  const boxes = sync(parent, cards, keyOf, create);
  return Promise.all(cards.map((card, i) => card.content && fill(boxes[i], card, i, actions)));
}

async function fill(box, card, place, actions) {
  const { title, run, content } = card;
  const part = (name, value, build = (text) => text) => {
    const node = box.querySelector(`.${name}`);
    if (changed(node, value)) node.replaceChildren(...(value && value.length !== 0 ? [build(value)] : []));
  };
  const chart = box.querySelector(".chart");
  const open = (alert) => actions.open(run.key, alert);
  box.save = (format) => save(chart, card, place, format, actions);
  part("heading", [title, run, run && actions.name(run)], () => make("h2", {}, title, run && runName(run, actions.name(run))));
  part("export", Boolean(content.figure), () => exportButtons(box));
  part("verdict", content.verdict, ({ level, text }) => make("p", {}, statusMark(level), ...withCode(text)));
  part("findings", content.findings, (findings) => make("ul", { ariaLabel: "Findings" }, ...findings.map(findingItem)));
  part("evidence", content.evidence, (items) => make("ul", { ariaLabel: "Evidence" }, ...items.map((item) => make("li", {}, item))));
  part("advice", content.advice, (advice) => labelled("Advice:", advice));
  showLists(box.querySelector(".lists"), content.lists ?? []);
  part("text", content.text, (text) => make("blockquote", {}, ...marked(text)));
  part("facts", content.facts, (facts) =>
    make("dl", {}, ...facts.map(([name, value]) => make("div", {}, make("dt", {}, name), make("dd", {}, value)))),
  );
  for (const name of ["subtitle", "note"]) part(name, content[name]);
  part("passages", content.passages, (passages) => make("ol", { tabIndex: 0, ariaLabel: title }, ...passages.map(passageItem)));
  part("alerts", Boolean(content.alerts?.length), () => {
    const head = make("tr", {}, ...ALERT_COLUMNS.map((name) => make("th", { scope: "col" }, name)));
    return make("table", { ariaLabel: "Alerts" }, make("thead", {}, head), make("tbody"));
  });
  const rows = box.querySelector(".alerts tbody");
  if (rows) {
    sync(rows, content.alerts, (alert) => `${alert.key} ${alert.abandoned}`, (alert) => alertRow(alert, open)).forEach((row, i) => {
      // How an alert ended, and with that its cause, is known only later.
      content.alerts[i].cells.slice(1).forEach((text, at) => changed(row.cells[at + 1], text) && (row.cells[at + 1].textContent = text));
    });
  }

  // An empty chart without a role is hidden, and Plotly cannot measure what is hidden.
  if (!content.figure) return Plotly.purge(Object.assign(chart, { role: null }));
  const fresh = !chart.data;
  const { data, layout } = content.figure;
  Object.assign(chart, { role: "figure", ariaLabel: title }).style.height = `${layout.height}px`;
  await Plotly.react(chart, data, { ...layout, height: undefined, uirevision: "kept", template: template() }, {
    responsive: true,
    displaylogo: false,
    showSendToCloud: false, // figures hold training text
    modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d"]],
  });
  if (fresh) chart.on("plotly_click", ({ points: [point] }) => point.data.meta.opens_alerts && point.customdata && open(point.customdata));
}

function findingItem({ level, title, check, summary, evidence, advice }) {
  const origin = make("span", { className: "label" }, ` ${title}, `, make("code", {}, check));
  const first = make("p", {}, statusMark(level), make("strong", {}, ...withCode(summary)), origin);
  return make("li", {}, first, labelled("Evidence:", evidence), labelled("Advice:", advice));
}

function labelled(label, text) {
  return text && make("p", {}, make("span", { className: "label" }, `${label} `), ...withCode(text));
}

function statusMark(level) {
  const node = make("span", { className: `mark ${level}`, role: "img", ariaLabel: MARKS[level][1] });
  node.dataset.sign = MARKS[level][0];
  return node;
}

/** A message as text nodes, with what stands between backticks as code. */
function withCode(text) {
  return text.split(/`([^`]+)`/).map((piece, i) => (i % 2 ? make("code", {}, piece) : piece));
}

function passageItem({ heading, words, trained, losses, darkest }) {
  const token = (word, i) => {
    const node = make("span", { className: trained[i] ? "trained" : "" }, word, word.includes("\\n") && make("br"));
    if (losses[i] === null) return node;
    node.style.setProperty("--shade", Math.min(losses[i] / darkest, 1));
    return Object.assign(node, { title: `${losses[i]} nats` });
  };
  return make("li", {}, make("p", {}, heading), make("blockquote", {}, ...words.map(token)));
}

/** A list that is open stays so while a live run changes its count. */
function showLists(parent, lists) {
  const create = () => make("details", {}, make("summary"), make("ul"));
  sync(parent, lists, ([title]) => title.replace(/[\d,]+|s\b/g, ""), create).forEach((details, i) => {
    if (!changed(details, lists[i])) return;
    const [title, items] = lists[i];
    details.firstChild.textContent = title;
    details.lastChild.replaceChildren(...items.map((item) => make("li", {}, ...withCode(item))));
  });
}

function alertRow({ key, abandoned, headline, cells: [onset, ...cells], text }, open) {
  const button = make("button", { ariaLabel: `Open ${headline}` }, onset);
  const first = make("td", {}, button, abandoned && make("span", { className: "badge" }, "abandoned"));
  const last = make("td", { className: "excerpt" }, ...(text ? marked(text) : []));
  return make("tr", { onclick: () => open(key) }, first, ...cells.map(() => make("td")), last);
}

function marked([before, token, after]) {
  return [before, make("mark", {}, token), after];
}

function swatch({ colour }) {
  const node = make("i", { className: "swatch" });
  node.style.background = colour;
  return node;
}

function runName(run, name) {
  return make("span", { className: "run", title: run.label }, swatch(run), make("bdi", {}, name));
}

function setTheme(dark) {
  const theme = dark ? "dark" : "light";
  if (document.documentElement.dataset.theme === theme) return;
  document.documentElement.dataset.theme = theme;
  for (const chart of document.querySelectorAll(".chart")) if (chart.data) Plotly.relayout(chart, { template: template() });
}

function template(theme = document.documentElement.dataset.theme, size = 12) {
  const { paper, ink, grid } = THEMES[theme];
  const axis = { gridcolor: grid, linecolor: grid, zeroline: false, automargin: true, title: { standoff: 8 } };
  return {
    layout: {
      paper_bgcolor: paper,
      plot_bgcolor: paper,
      font: { color: ink, family: "Roboto, system-ui, sans-serif", size },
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

/** Gives `parent` a child per item. Those that it has are kept, with their focus and zoom. */
function sync(parent, items, keyOf, create) {
  const [keys, focused] = [items.map(keyOf), document.activeElement];
  for (const child of [...parent.children]) if (!keys.includes(child.key)) discard(child).remove();
  const old = new Map([...parent.children].map((child) => [child.key, child]));
  const children = items.map((item, i) => {
    const child = old.get(keys[i]) ?? Object.assign(create(item), { key: keys[i] });
    if (parent.children[i] !== child) parent.insertBefore(child, parent.children[i] ?? null);
    return child;
  });
  if (document.activeElement !== focused) focused?.focus({ preventScroll: true }); // a moved node loses it
  return children;
}

function discard(node) {
  for (const chart of node.querySelectorAll(".chart")) Plotly.purge(chart);
  return node;
}

function changed(node, value) {
  const before = node.shows ?? "null";
  node.shows = JSON.stringify(value ?? null);
  return node.shows !== before;
}
