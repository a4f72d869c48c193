// The tab and the report: what is chosen, and the page around the cards. Python builds the pages.
// Text from a run reaches the page only as text nodes, never as markup.

const POLL_MS = 3000;
const PATIENCE_MS = 120_000;
const TICKED_AT_FIRST = 4;
const RUN_COLUMNS = ["Run", "Verdict", "Loss", "Last step", "State", "Updated", "Differs in"];
const VERDICT_COLUMN = 1;
const NOT_CHOICES = ["view", "runs", "names", "alert", "of"];

/** The tab. TensorBoard calls this inside an iframe. */
export async function render() {
  document.documentElement.lang = "en";
  const load = (node) => new Promise((done) => document.head.append(Object.assign(node, { onload: done })));
  const loaded = Promise.all([
    load(make("link", { rel: "stylesheet", href: "style.css" })),
    load(make("script", { src: "plotly.min.js" })),
  ]);
  const get = async (path) => {
    const [response] = await Promise.all([fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) }), loaded]);
    if (!response.ok) throw new Error(`TensorBoard answered ${response.status}`);
    if (!response.headers.get("content-type").includes("json")) return response.blob();
    const answer = await response.json();
    if (answer.error) throw new Error(answer.error);
    return answer;
  };
  const host = window.parent.document.body;
  const followTheme = () => setTheme(host.classList.contains("dark-mode"));
  new MutationObserver(followTheme).observe(host, { attributeFilter: ["class"] });
  followTheme();
  const source = { index: () => get("runs"), page: (query) => get(`page?${query}`), file: (query) => get(`export?${query}`) };
  const app = new App({ live: true, ...source }, window.parent);
  for (let first = true; ; first = false) {
    // Behind another of TensorBoard's tabs the iframe has no width.
    if (first || (!document.hidden && document.body.clientWidth)) await app.refresh();
    await new Promise((wake) => setTimeout(wake, POLL_MS));
  }
}

class App {
  ticked = new Map();
  flagged = new Set();
  runs = [];
  views = [];
  sorting = { column: VERDICT_COLUMN, direction: 1 };

  /** `owner` is the window whose address keeps what is chosen. */
  constructor(source, owner) {
    Object.assign(this, { source, owner });
    this.tabs = make("nav", { ariaLabel: "Views" });
    this.width = make("select", {}, new Option("one column", "column"), new Option("full page", "page"));
    const copy = () => make("button", { className: "plain", onclick: (event) => this.copyLink(event.target) }, "Copy link");
    const tools = make("div", { className: "tools" }, make("label", {}, "Export width ", this.width), copy());
    this.runList = make("fieldset", { className: "runs", hidden: true, ariaLabel: "Runs" });
    const heading = (name, column) => make("th", { scope: "col" }, make("button", { onclick: () => this.sortBy(column) }, name));
    const head = make("tr", {}, ...RUN_COLUMNS.map(heading));
    this.runTable = make("table", { className: "sweep", hidden: true, ariaLabel: "Runs" }, make("thead", {}, head), make("tbody"));
    this.banner = make("p", { className: "banner", role: "alert" });
    this.status = make("p", { className: "status", role: "status" }, "Reading the logs…");
    this.skipped = make("details", { className: "skipped", hidden: true });
    this.guide = make("p", { className: "guide" });
    this.controls = make("div", { className: "controls" });
    this.notices = make("p", { className: "notices" });
    this.cards = make("div", { className: "cards" });
    const close = make("button", { className: "plain", autofocus: true, onclick: () => this.dialog.close() }, "Close");
    const inDialog = [make("div", { className: "close" }, copy(), close), make("div", { className: "cards" }), make("p", { className: "guide" })];
    this.dialog = make("dialog", { ariaLabel: "Alert" }, ...inDialog);
    // The second click of a double click lands on the backdrop of the alert that the first has opened.
    this.dialog.onclick = (event) => event.target === this.dialog && event.detail < 2 && this.dialog.close();
    this.dialog.onclose = () => this.alert && !this.dialog.open && this.go({ alert: null });
    this.missing = make("p", { className: "notices" });
    const parts = [this.skipped, this.missing, this.runTable, this.guide, this.controls, this.notices, this.status, this.cards];
    document.body.append(this.banner, make("header", {}, this.tabs, tools, this.runList), make("main", {}, ...parts), this.dialog);
    this.readAddress();
    owner.addEventListener("popstate", () => this.readAddress() && this.showAll());
  }

  readAddress() {
    const [tab, ...pairs] = this.owner.location.hash.slice(1).split("&");
    const address = new URLSearchParams(pairs.join("&"));
    const ours = tab === "hstats" || !this.source.live;
    if (!ours && this.view) return false; // another of TensorBoard's tabs
    this.view = address.get("view") ?? "overview";
    this.alert = address.has("alert") ? { run: address.get("of"), alert: address.get("alert") } : null;
    this.names = new Map(new URLSearchParams(address.get("names") ?? ""));
    this.choices = new Map([...address].filter(([name]) => !NOT_CHOICES.includes(name)));
    this.linked = address.get("runs")?.split(",").filter(Boolean);
    this.ticked.clear();
    return true;
  }

  address(choices = this.choices) {
    const runs = this.runs.filter((run) => this.ticked.get(run.key)).map((run) => run.key);
    const pairs = [["view", this.view], ["runs", runs.join()], ...choices];
    if (this.names.size) pairs.push(["names", new URLSearchParams([...this.names])]);
    if (this.alert) pairs.push(["of", this.alert.run], ["alert", this.alert.alert]);
    return new URL(`#hstats&${pairs.map((pair) => pair.map(encodeURIComponent).join("=")).join("&")}`, this.owner.location.href).href;
  }

  /** Another view or alert is a step that Back undoes. Smaller changes only rewrite the address. */
  go(change) {
    Object.assign(this, change);
    this.owner.history.pushState(this.owner.history.state, "", this.address());
    return "view" in change ? this.showAll() : this.showAlert();
  }

  change(moved = false) {
    clearTimeout(this.rewriting); // browsers refuse more than a few rewrites a second, and a slider makes many
    if (moved) this.rewriting = setTimeout(() => this.rewriteAddress(), 150);
    else this.rewriteAddress();
    return this.draw(moved);
  }

  rewriteAddress() {
    this.owner.history.replaceState(this.owner.history.state, "", this.address());
  }

  /** The link names the step on show, which the address leaves open while the slider follows the run. */
  async copyLink(button) {
    const slider = this.controls.querySelector("[type=range]");
    const link = this.address(new Map([...this.choices, ...(slider ? [["step", slider.steps[slider.value]]] : [])]));
    // There is no clipboard on a plain http:// address of another machine.
    const copied = await this.owner.navigator.clipboard?.writeText(link).then(() => true, () => false);
    if (!copied) return this.owner.prompt("Copy this link", link);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy link"), 1500);
  }

  /** Asks what there is, and draws it if that has changed. */
  async refresh() {
    try {
      const index = await this.source.index();
      this.readAt = new Date();
      this.showSkipped(index.skipped);
      if (index.revision === this.revision) return;
      Object.assign(this, { revision: index.revision, runs: index.runs, views: index.empty ? [] : index.views });
      this.fail(null);
      if (!index.empty) return await this.showAll();
      this.showTabs();
      this.showRuns();
      this.show({ guide: "", controls: [], cards: [], notices: [], note: index.empty });
    } catch (error) {
      this.fail(error);
    }
  }

  fail(error) {
    const since = this.readAt ? ` What you see is from ${this.readAt.toLocaleTimeString()}.` : "";
    this.banner.textContent = error ? `The logs could not be read (${error.message}).${since} Trying again…` : "";
    document.body.classList.toggle("stale", Boolean(error));
    if (error) this.revision = undefined;
  }

  async showAll() {
    if (!this.views.some(([name]) => name === this.view)) this.view = "overview";
    this.showTabs();
    this.showRuns();
    await Promise.all([this.draw(), this.showAlert()]);
  }

  query(first = [["view", this.view], ...this.choices], keys = this.runs.map((run) => run.key).filter((key) => this.ticked.get(key))) {
    return new URLSearchParams([...first, ...keys.map((key) => ["run", key]), ...[...this.names].map((pair) => ["name", pair.join("=")])]);
  }

  /** One request at a time: a dragged slider skips the steps that it has already left. */
  async draw(moved = false) {
    this.wanted = moved && this.wanted !== "all" ? "moved" : "all";
    if (this.cards.ariaBusy === "true") return;
    this.cards.ariaBusy = "true";
    try {
      while (this.wanted) {
        const query = this.query();
        if (this.wanted === "moved") query.set("moved", "");
        this.wanted = null;
        const page = await this.source.page(query);
        if (query.get("view") === this.view) await this.show(page, query);
      }
    } catch (error) {
      this.fail(error);
    }
    this.cards.ariaBusy = "false";
    if (this.sought) [...this.cards.children].find((card) => card.run === this.sought)?.scrollIntoView({ block: "start" });
    this.sought = null;
  }

  /** Ticks a run, and scrolls to the top of its card once that is drawn. */
  seek(run) {
    this.sought = run.key;
    this.ticked.set(run.key, true);
    this.showRuns();
    return this.change();
  }

  show(page, query) {
    this.guide.textContent = page.guide;
    this.status.replaceChildren(...withCode(page.note ?? ""));
    this.notices.textContent = joinedNotices(page.notices);
    this.showControls(page.controls);
    return showCards(this.cards, page.cards, this.actions(query));
  }

  /** What the cards of the page that answered `query` may do. */
  actions(query) {
    const file = (card, format, hidden) =>
      this.source.file(new URLSearchParams([...query, ...Object.entries({ card, format, hidden, width: this.width.value })]));
    return {
      name: (run) => this.names.get(run.key) ?? run.name,
      open: (run, alert) => this.alert?.alert !== alert && this.go({ alert: { run, alert } }),
      runs: () => this.runs.map((run) => ({ ...run, shownAs: this.names.get(run.key) ?? run.name })),
      width: () => this.width.value,
      file: this.source.file && file,
    };
  }

  showTabs() {
    const create = ([view, title]) => make("button", { onclick: () => this.go({ view }) }, title);
    sync(this.tabs, this.views, ([name]) => name, create).forEach((button, i) => {
      button.ariaCurrent = this.views[i][0] === this.view ? "page" : null;
    });
  }

  /** A run is ticked when it is first seen, if it is new or bad, and when it turns bad: the overview hides none unasked. */
  tickRuns() {
    const main = this.runs.filter((run) => !run.abandoned);
    const newest = this.source.live ? main.slice(-TICKED_AT_FIRST) : main;
    const missing = this.linked?.filter((key) => !this.runs.some((run) => run.key === key)) ?? [];
    const linked = missing.length < this.linked?.length && this.linked;
    const hadTicks = this.ticked.size > 0;
    const before = this.address();
    for (const run of this.runs) {
      const bad = run.level === "bad" && !run.abandoned;
      if (!this.ticked.has(run.key)) this.ticked.set(run.key, linked ? linked.includes(run.key) : bad || newest.includes(run));
      else if (bad && !this.flagged.has(run.key)) this.ticked.set(run.key, true);
      if (bad) this.flagged.add(run.key);
    }
    if (this.linked) {
      const count = missing.length === 1 ? "a run that is" : `${missing.length} runs that are`;
      this.missing.textContent = missing.length ? `The link names ${count} not in these logs.` : "";
    }
    if (linked) this.linked = undefined;
    // An address that lists the runs must list this one too, or a reload would untick it.
    const listsRuns = this.owner.location.hash.startsWith("#hstats&");
    if (hadTicks && listsRuns && this.address() !== before) this.rewriteAddress();
  }

  sortBy(column) {
    this.sorting = { column, direction: column === this.sorting.column ? -this.sorting.direction : 1 };
    this.showRuns();
  }

  /** A run that has no value in the column comes last, in either direction. */
  sortedRuns() {
    const { column, direction } = this.sorting;
    const valueOf = (run) => [this.names.get(run.key) ?? run.name, run.rank, ...run.cells.map((cell) => cell.sort_by)][column];
    const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
    const known = this.runs.filter((run) => valueOf(run) !== null);
    known.sort((a, b) => direction * compare(valueOf(a), valueOf(b)) || a.rank - b.rank);
    return [...known, ...this.runs.filter((run) => valueOf(run) === null)];
  }

  /** The overview has a table of all runs, at first the worst on top. The other views have only their tick boxes. */
  showRuns() {
    this.tickRuns();
    const box = (run) => {
      const input = make("input", { type: "checkbox", ariaLabel: run.label });
      input.onchange = () => this.ticked.set(run.key, input.checked) && this.change();
      return input;
    };
    const row = (run) => {
      const name = make("input", { className: "name", maxLength: 40, ariaLabel: "Short name" });
      name.onchange = () => {
        if (name.value.trim()) this.names.set(run.key, name.value.trim());
        else this.names.delete(run.key);
        this.showRuns();
        this.change();
      };
      const first = make("td", {}, box(run), swatch(run), name);
      const verdict = make("button", { onclick: () => this.seek(run) });
      const differs = make("button", { ariaExpanded: false, onclick: () => (differs.ariaExpanded = differs.ariaExpanded === "false") });
      const plain = run.cells.slice(0, -1).map(() => make("td"));
      return make("tr", {}, first, make("td", {}, verdict), ...plain, make("td", {}, differs));
    };
    const overview = this.view === "overview";
    this.runTable.hidden = !overview || this.runs.length < (this.source.live ? 2 : 1);
    this.runList.hidden = overview || this.runs.length < 2;
    this.runTable.classList.toggle("alike", !this.runs.some((run) => run.cells.at(-1).text));
    const ranked = this.runTable.hidden ? [] : this.sortedRuns();
    [...this.runTable.tHead.rows[0].cells].forEach((cell, column) => {
      const direction = this.sorting.direction > 0 ? "ascending" : "descending";
      cell.ariaSort = column === this.sorting.column ? direction : null;
    });
    const { name } = this.actions();
    sync(this.runTable.tBodies[0], ranked, (run) => run.key, row).forEach((tr, i) => {
      const run = ranked[i];
      const [[tick, , input], [verdict], ...cells] = [...tr.cells].map((td, at) => (at < 2 ? td.children : td));
      tick.checked = this.ticked.get(run.key);
      if (changed(input, name(run))) Object.assign(input, { value: name(run), title: run.label, size: name(run).length + 2 });
      if (changed(verdict, [run.level, run.verdict])) verdict.replaceChildren(statusMark(run.level), run.verdict);
      verdict.title = run.details.replaceAll("`", "");
      cells.forEach((td, at) => Object.assign(td.firstElementChild ?? td, { textContent: run.cells[at].text, title: run.cells[at].hint }));
    });
    const listed = this.runList.hidden ? [] : this.runs;
    sync(this.runList, listed, (run) => run.key, (run) => make("label", {}, box(run), make("span"))).forEach((label, i) => {
      label.firstChild.checked = this.ticked.get(listed[i].key);
      label.lastChild.replaceWith(runName(listed[i], name(listed[i])));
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
        this.change(Boolean(steps));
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

  /** An open alert is asked for again whenever the logs change, since it may have ended. */
  async showAlert() {
    const wanted = this.alert;
    if (!wanted) return this.dialog.close();
    try {
      const query = this.query([["view", "incident"], ["alert", wanted.alert]], [wanted.run]);
      const page = await this.source.page(query);
      if (this.alert?.alert !== wanted.alert) return;
      const [, cards, guide] = this.dialog.children;
      if (changed(cards, wanted)) discard(cards).replaceChildren();
      guide.textContent = page.note ?? page.guide;
      if (!this.dialog.open) this.dialog.showModal();
      await showCards(cards, page.cards, this.actions(query));
    } catch (error) {
      this.fail(error);
    }
  }
}

/** Runs that are left out for the same reason share one sentence. */
function joinedNotices(notices) {
  const names = new Map();
  for (const notice of notices) {
    const [, name, reason] = notice.match(/^(.+): (not shown, .*)/) ?? [null, null, notice];
    names.set(reason, [...(names.get(reason) ?? []), name].filter(Boolean));
  }
  return [...names].map(([reason, runs]) => (runs.length ? `${runs.join(", ")}: ${reason}` : reason)).join(" ");
}

function showStep(slider) {
  const latest = slider.value === slider.max ? " (latest)" : "";
  slider.ariaValueText = slider.nextSibling.value = slider.steps[slider.value].toLocaleString("en") + latest;
}
