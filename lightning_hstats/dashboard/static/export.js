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
  const about = [card.run && actions.name(card.run), card.content.subtitle].filter(Boolean).join("; ");
  try {
    let file;
    if (format === "csv") file = new Blob([table(chart)], { type: "text/csv" });
    else if (actions.file) file = await actions.file(place, format, hidden.join());
    else {
      const width = EXPORT_PIXELS[actions.width()];
      const url = await picture(shown, card, about, format === "png" ? "png" : "svg", width);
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

function picture(data, { title, content }, about, format, width) {
  const { layout } = content.figure;
  const lines = escaped(about).match(new RegExp(`\\S.{0,${Math.floor(width / 5.2)}}(?=\\s|$)|\\S+`, "g")) ?? [];
  const [top, keys] = [30 + 11 * lines.length, data.filter((trace) => trace.showlegend).length];
  const heading = { text: escaped(title), subtitle: { text: lines.join("<br>"), font: { size: 9 } } };
  const paper = {
    title: { ...heading, font: { size: 12 }, x: 0.02, y: 1, yanchor: "top", pad: { t: 6 } },
    legend: { ...layout.legend, xref: "container", font: { size: 9 } },
    margin: { l: 40, r: 10, t: top, b: 30 },
    template: template("light", 9),
  };
  const height = Math.round(top + 0.55 * layout.height + 12 * keys);
  return Plotly.toImage({ data, layout: { ...layout, ...paper } }, { format, width, height, scale: format === "png" ? 3.125 : 1 });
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

/** A row per point or cell. `_fullData` has the typed arrays decoded. */
function table(chart) {
  const rows = [];
  const traces = chart._fullData.filter((trace) => trace.visible === true);
  for (const trace of traces) {
    const [across, down] = [trace.xaxis, trace.yaxis].map((id) => chart.layout[`${id[0]}axis${id.slice(1)}`].title.text);
    const named = traces.find((other) => other.legendgroup === trace.legendgroup && other.name);
    if (trace.type === "heatmap") {
      const kinds = chart.data[trace.index].meta;
      [...(trace.customdata ?? trace.z)].forEach((row, j) => row.forEach((value, i) => {
        const name = trace.colorbar?.title.text ?? "";
        if (!Number.isNaN(value)) rows.push([name, across, trace.x[i], down, j, kinds[value] ?? +value.toPrecision(7), "", trace.text?.[j]?.[i] ?? ""]);
      }));
    } else {
      const name = trace.name || (named && trace.legendgroup !== "0" ? `${named.name} (markers)` : "");
      trace.x.forEach((x, i) => Number.isNaN(x) || rows.push([name, across, x, down, trace.y[i], "", trace.error_y?.array?.[i] ?? "", trace.text?.[i] ?? ""]));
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
