// The report, which holds its pages. What the tab asks Python for is put together here from those.

export function renderReport({ index, views, incidents, about }) {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  dark.onchange = () => setTheme(dark.matches);
  setTheme(dark.matches);
  const page = async (query) => {
    if (query.has("alert")) return incidents[query.get("alert")] ?? { cards: [], note: "This report has no such alert." };
    const view = query.get("view");
    const found = structuredClone(views[`${view} ${query.get(views[view].controls[0]?.name)}`] ?? views[view]);
    chooseDetails(found, query);
    const typed = new Map(query.getAll("name").map((pair) => pair.split(/=(.*)/)));
    const runs = index.runs.map((run) => ({ ...run, shownAs: typed.get(run.key) ?? run.name }));
    const ticked = runs.filter((run) => query.getAll("run").includes(run.key));
    const unticked = runs.filter((run) => !ticked.includes(run));
    found.cards = found.cards.filter((card) => (card.run ? ticked.some((run) => run.key === card.run.key) : isAbout(card, ticked)));
    found.notices = found.notices.filter((notice) => !unticked.some((run) => notice.startsWith(`${run.name}: `)));
    for (const { content } of found.cards) keepRuns(content, ticked, unticked.length > 0 || typed.size > 0);
    if (!found.cards.length) found.note = ticked.length ? "The selected runs have logged nothing for this view." : "Select a run to see it.";
    return found;
  };
  document.body.append(make("div", { className: "about" }, make("h1", {}, document.title), make("p", {}, about)));
  return new App({ live: false, index: async () => index, page }, window).refresh();
}

/** Whether a card of several runs has anything left to show. */
function isAbout({ content }, runs) {
  const drawn = (content.figure?.data ?? []).map((trace) => trace.meta.run).filter(Boolean);
  return runs.some((run) => !drawn.length || drawn.includes(run.key));
}

/** Puts in the cards of the chosen passage, prompt, tokens or signal. */
function chooseDetails(page, query) {
  for (const control of page.controls) {
    const contents = page.details[control.name]?.[query.get(control.name)];
    if (!contents) continue;
    control.value = query.get(control.name);
    contents.forEach((content, i) => (page.cards[i].content = content ?? page.cards[i].content));
  }
}

/** Leaves only the curves and bands of `runs` in a card's content, under the names that the user gave them. */
function keepRuns(content, runs, reword) {
  if (reword && content.captions) {
    content.subtitle = captionOf(content, "subtitle", runs);
    content.note = captionOf(content, "note", runs);
  }
  const { figure } = content;
  if (!figure) return;
  const isKept = (keys) => !keys || runs.some((run) => keys.split(" ").includes(run.key));
  figure.data = figure.data.filter((trace) => isKept(trace.meta.run));
  figure.layout.shapes = figure.layout.shapes.filter((shape) => isKept(shape.name));
  for (const run of runs) {
    const [old, typed] = [run.name, run.shownAs].map(escaped);
    const renamed = (text) => (text === old || text.startsWith(`${old}: `) || text.startsWith(`${old}<br>`) ? typed + text.slice(old.length) : text);
    for (const trace of figure.data.filter((each) => each.meta.run === run.key)) {
      Object.assign(trace, { name: renamed(trace.name), hovertemplate: renamed(trace.hovertemplate) });
    }
    for (const { label } of figure.layout.shapes.filter((each) => each.name === run.key)) label.text = renamed(label.text);
  }
}

/** The subtitle or note of a card for some of its runs, from what it says of each alone. */
function captionOf({ captions }, part, runs) {
  const drawn = runs.filter((run) => captions[run.key]?.[part]);
  const texts = drawn.map((run) => captions[run.key][part]);
  if (new Set(texts).size <= 1) return texts[0] ?? "";
  return drawn.map((run, i) => `${run.shownAs}: ${texts[i]}`).join(part === "note" ? " " : ". ");
}
