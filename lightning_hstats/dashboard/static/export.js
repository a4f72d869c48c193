// Saves a card as a figure for a paper, or its numbers as CSV.

const EXPORT_PIXELS = { column: 326, page: 614 }; // 3.4 and 6.4 inches
const NARROW_COLUMNS = 6; // of cells with text, as in static.py
const UNBROKEN = / (?=[±=+×→] )|(?<= [±=+×→]) |(?<=[a-z]) (?=[-−]?\d)/g; // the spaces at which no line may break

function exportButtons(box) {
  const button = (format) => make("button", { ariaLabel: `Export ${format}`, onclick: () => box.save(format.toLowerCase()) }, format);
  return make("span", {}, ...["SVG", "PDF", "PNG", "CSV"].map(button));
}

/** Curves that are hidden in the legend are left out. The tab has Python draw the file; a report has only Plotly. */
async function save(chart, card, place, format, actions) {
  const shown = chart.data.filter((trace) => trace.visible !== "legendonly");
  const hidden = chart.data.filter((trace) => !shown.includes(trace)).map((trace) => trace.legendgroup);
  const isDrawn = (run, traces) => traces.some((trace) => trace.meta.run === run.key);
  const gone = actions.runs().filter((run) => isDrawn(run, chart.data) && !isDrawn(run, shown));
  const left = actions.runs().filter((run) => isDrawn(run, shown));
  const subtitle = gone.length && card.content.captions ? captionOf(card.content, "subtitle", left) : card.content.subtitle;
  const about = [card.run && actions.name(card.run), subtitle].filter(Boolean).join("; ");
  try {
    let file;
    if (format === "csv") file = new Blob([table(chart)], { type: "text/csv" });
    else if (actions.file) file = await actions.file(place, format, hidden.join());
    else {
      const { layout } = card.content.figure;
      const shapes = layout.shapes.filter((shape) => !shape.name.split(" ").every((key) => gone.some((run) => run.key === key)));
      const figure = { data: shown, layout: { ...layout, shapes } };
      const url = await picture(chart, figure, card.title, about, format === "png" ? "png" : "svg", EXPORT_PIXELS[actions.width()]);
      if (format === "pdf") return printAlone(url);
      file = await (await fetch(url)).blob();
    }
    const name = `${card.title} ${about}`.replace(/[^\p{L}\p{N}]+/gu, "_").replace(/^_|_$/g, "").slice(0, 100);
    const link = make("a", { href: URL.createObjectURL(file), download: `${name}.${format}` });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  } catch (error) {
    alert(`The figure could not be saved (${error.message}).`);
  }
}

/** Draws a figure in the sizes of a paper, and gives the file's address. */
function picture(chart, figure, title, about, format, width) {
  const narrow = width < EXPORT_PIXELS.page;
  const isTable = figure.data.some((trace) => trace.texttemplate);
  const { data, layout } = narrow && isTable ? withFewerColumns(chart, figure) : figure;
  // On so small a plot, a guide's label would cover the curves.
  const shapes = layout.shapes.map(({ label, ...shape }) => ({ ...shape, name: label.text, showlegend: Boolean(label.text) }));
  const names = [...data, ...shapes].filter((each) => each.showlegend).map((each) => each.name);
  const perRow = Math.max(1, Math.floor(width / (45 + 5.2 * Math.max(...names.map((name) => name.length), 0))));
  const glued = (text) => escaped(text).replace(UNBROKEN, "\u00a0");
  const line = (pixels) => new RegExp(`[^ ].{0,${Math.floor(width / pixels)}}(?= |$)|[^ ]+`, "g");
  const wrapped = (text, pixels) => (glued(text).match(line(pixels)) ?? []).map((each) => each.replaceAll("\u00a0", " "));
  const [titleLines, lines] = [wrapped(title, 6.8), wrapped(about, 5.2)];
  const top = 24 + 15 * titleLines.length + 11 * lines.length;
  const plotPixels = (narrow ? 0.72 : 0.85) * layout.meta.panel_pixels + layout.meta.name_pixels;
  const height = Math.round(top + plotPixels + 45 + 19 * Math.ceil(names.length / perRow));
  const heading = { text: titleLines.join("<br>"), subtitle: { text: lines.join("<br>"), font: { size: 9 } } };
  const paper = {
    ...layout,
    shapes,
    showlegend: names.length > 0,
    title: { ...heading, font: { size: 12 }, x: 0.02, y: 1, yanchor: "top", pad: { t: 6 } },
    legend: { ...layout.legend, xref: "container", font: { size: 9 } },
    margin: { l: 40, r: 10, t: top, b: 30 },
    template: template("light", 8),
  };
  for (const [name, axis] of Object.entries(layout)) {
    if (/^[xy]axis/.test(name)) paper[name] = { ...axis, ...paperTicks(name, axis, chart._fullLayout[name].range, width) };
  }
  return Plotly.toImage({ data: data.map(finer), layout: paper }, { format, width, height, scale: format === "png" ? 3.125 : 1 });
}

function finer(trace) {
  if (trace.type === "heatmap") return { ...trace, textfont: {}, colorbar: { ...trace.colorbar, thickness: 8, xpad: 2 } };
  return { ...trace, line: { ...trace.line, width: 0.7 * trace.line.width }, marker: { ...trace.marker, size: 0.6 * trace.marker.size } };
}

/** Keeps of a table of printed cells only as many columns as can be read, with the first and the last. */
function withFewerColumns(chart, { data, layout }) {
  const names = Object.values(layout.xaxis.labelalias ?? {});
  if (names.length <= NARROW_COLUMNS) return { data, layout };
  const places = [...Array(NARROW_COLUMNS).keys()];
  const kept = (row) => places.map((place) => row[Math.round((place * (names.length - 1)) / (NARROW_COLUMNS - 1))]);
  const thinned = (trace) => {
    const { z } = chart._fullData.find((full) => full.uid === trace.uid);
    return { ...trace, x: places, z: [...z].map(kept), text: trace.text.map(kept) };
  };
  const xaxis = { ...layout.xaxis, tickvals: places, ticktext: kept(names), labelalias: undefined, range: undefined, autorange: true };
  return { data: data.map((trace) => (trace.type === "heatmap" ? thinned(trace) : trace)), layout: { ...layout, xaxis } };
}

/** Plotly would leave a small axis with two ticks, or let its labels run into each other. */
function paperTicks(name, axis, [first, last], width) {
  if (axis.ticktext) {
    const letters = Math.max(...axis.ticktext.map((text) => text.length));
    const fits = name[0] === "y" || 5 * letters * axis.ticktext.length < 0.6 * width;
    return { tickangle: fits ? 0 : -90, tickfont: { size: 7 } };
  }
  const isSmall = axis.domain[1] - axis.domain[0] < 0.4;
  const decades = Math.abs(last - first);
  if (axis.type !== "log" || decades < 1) return { tickangle: 0, nticks: isSmall ? 5 : 6 };
  return { tickangle: 0, tickmode: "linear", tick0: 0, dtick: decades < 2.5 ? "D2" : Math.ceil(decades / 6) };
}

/** A browser makes a PDF only by printing. */
async function printAlone(url) {
  const image = make("img", { src: url, className: "printed" });
  await image.decode();
  const page = make("style", {}, `@page { size: ${image.width}px ${image.height + 1}px; margin: 0 }`);
  document.body.append(image, page);
  addEventListener("afterprint", () => [image, page].forEach((node) => node.remove()), { once: true });
  print();
}

/** A row per point or cell, at the place that its hover names. `_fullData` has the typed arrays decoded. */
function table(chart) {
  const rows = [];
  const traces = chart._fullData.filter((trace) => trace.visible === true);
  for (const trace of traces) {
    const [across, down] = [trace.xaxis, trace.yaxis].map((id) => chart.layout[`${id[0]}axis${id.slice(1)}`]);
    const on = (axis, value) => [axis.title.text ?? "", axis.labelalias?.[value.toLocaleString("en")] ?? value];
    if (trace.type === "heatmap") {
      const { kinds } = chart.data[trace.index].meta;
      const name = trace.colorbar?.title.text ?? "";
      [...(trace.customdata ?? trace.z)].forEach((row, j) => row.forEach((value, i) => {
        if (Number.isNaN(value)) return;
        rows.push([name, ...on(across, trace.x[i]), ...on(down, j), kinds[value] ?? +value.toPrecision(7), "", trace.text?.[j]?.[i] ?? ""]);
      }));
    } else {
      const named = traces.find((other) => other.legendgroup === trace.legendgroup && other.name);
      const name = trace.name || (named && trace.legendgroup !== "0" ? `${named.name} (markers)` : "");
      trace.x.forEach((x, i) => {
        if (Number.isNaN(x)) return;
        rows.push([name, ...on(across, x), ...on(down, trace.y[i]), "", trace.error_y?.array?.[i] ?? "", trace.text?.[i] ?? ""]);
      });
    }
  }
  // A spreadsheet would run text that begins like a formula.
  const text = (value) => value.replaceAll("<br>", " ").replace(/&#(\d+);/g, (_, code) => String.fromCharCode(code)).replace(/^[=+\-@]/, "'$&");
  const cell = (value) => (typeof value === "number" || !value ? value : `"${text(value).replaceAll('"', '""')}"`);
  return ["series,x_axis,x,y_axis,y,value,error,text", ...rows.map((row) => row.map(cell).join()), ""].join("\r\n");
}

/** Text in which Plotly sees no tag, template or formula. */
function escaped(text) {
  return text.replace(/[&<>$%{}]/g, (letter) => `&#${letter.charCodeAt(0)};`);
}
