// Saves a card as a figure for a paper, or its numbers as CSV.

const EXPORT_PIXELS = { column: 326, page: 614 }; // 3.4 and 6.4 inches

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
      const width = EXPORT_PIXELS[actions.width()];
      const { layout } = card.content.figure;
      const shapes = layout.shapes.filter((shape) => !gone.some((run) => run.key === shape.name));
      const url = await picture(shown, { ...layout, shapes }, card.title, about, format === "png" ? "png" : "svg", width);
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

function picture(data, layout, title, about, format, width) {
  const wrapped = (text, pixels) => escaped(text).match(new RegExp(`\\S.{0,${Math.floor(width / pixels)}}(?=\\s|$)|\\S+`, "g")) ?? [];
  const [titleLines, lines] = [wrapped(title, 6.8), wrapped(about, 5.2)];
  const names = data.filter((trace) => trace.showlegend).map((trace) => trace.name);
  const perRow = Math.max(1, Math.floor(width / (45 + 5.2 * Math.max(...names.map((name) => name.length), 0))));
  const legendPixels = 19 * Math.ceil(names.length / perRow);
  const top = 16 + 15 * titleLines.length + 11 * lines.length;
  const plotPixels = (width < EXPORT_PIXELS.page ? 0.72 : 0.85) * layout.meta.panel_pixels;
  const heading = { text: titleLines.join("<br>"), subtitle: { text: lines.join("<br>"), font: { size: 9 } } };
  const paper = {
    title: { ...heading, font: { size: 12 }, x: 0.02, y: 1, yanchor: "top", pad: { t: 6 } },
    legend: { ...layout.legend, xref: "container", font: { size: 9 }, itemwidth: 30 },
    margin: { l: 40, r: 10, t: top, b: 30 },
    template: template("light", 9),
  };
  for (const [name, axis] of Object.entries(layout)) if (/^[xy]axis/.test(name)) paper[name] = narrowAxis(name, axis, width);
  const height = Math.round(top + plotPixels + 45 + layout.meta.name_pixels + legendPixels);
  const traces = data.map((trace) => (trace.texttemplate ? { ...trace, textfont: {} } : trace)); // each cell's text shrinks to fit
  return Plotly.toImage({ data: traces, layout: { ...layout, ...paper } }, { format, width, height, scale: format === "png" ? 3.125 : 1 });
}

/** Plotly would leave a small axis with two ticks, and let long names run into each other. */
function narrowAxis(name, axis, width) {
  if (axis.ticktext) {
    const letters = Math.max(...axis.ticktext.map((text) => text.length));
    const fits = name[0] === "y" || 6 * letters * axis.ticktext.length < 0.6 * width;
    return { ...axis, tickangle: fits ? 0 : -90, tickfont: { size: width < EXPORT_PIXELS.page ? 7 : 8 } };
  }
  const isSmall = axis.domain[1] - axis.domain[0] < 0.4;
  return { ...axis, tickangle: 0, nticks: isSmall ? 4 : 7, tickfont: { size: isSmall ? 7 : 9 } };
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
