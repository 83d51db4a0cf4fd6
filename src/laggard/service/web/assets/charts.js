// Draws the charts. `choices` holds, by each chart's label, the user's zoom and the lines that they hid.
"use strict";

const narrow = matchMedia("(max-width: 640px)");
const charts = () => [...main.querySelectorAll(".chart")];

// Figures name their colours as the style sheet does.
function themed(value, key = "") {
  if (Array.isArray(value)) return value.map((item) => themed(item, key));
  if (value && typeof value === "object") {
    return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, themed(item, name)]));
  }
  const named = key.includes("color") && typeof value === "string" && value.startsWith("--");
  return named ? getComputedStyle(main).getPropertyValue(value).trim() : value;
}

function defaults(aligned) {
  const axis = {
    gridcolor: "--line",
    zeroline: false,
    ticks: "",
    automargin: true,
    ticklabelstandoff: 4,
    title: { standoff: 8 },
    fixedrange: matchMedia("(pointer: coarse)").matches, // A finger must scroll the page, not zoom the chart.
  };
  const sides = aligned && !narrow.matches ? { l: 130, r: 70 } : { l: 8, r: 8 };
  return {
    font: { family: getComputedStyle(main).fontFamily, size: narrow.matches ? 11 : 12, color: "--muted" },
    paper_bgcolor: "--surface",
    plot_bgcolor: "--surface",
    margin: { t: 10, b: 44, ...sides },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", font: { color: "--text" } },
    hoverlabel: { bgcolor: "--surface", bordercolor: "--muted", font: { color: "--text" } },
    xaxis: axis,
    yaxis: axis,
  };
}

function drawCharts() {
  // Plotly covers the page while a zoom is being dragged, and drawing would end the drag.
  if (!window.Plotly || document.querySelector(".dragcover")) return;
  for (const chart of charts()) {
    const { data, layout } = JSON.parse(chart.dataset.figure);
    const { zoom = {}, hidden = [] } = place.choices[chart.ariaLabel] ?? {};
    for (const trace of data) {
      const { rows, columns } = trace.meta ?? {};
      if (rows) trace.text = trace.z.map((row, y) => row.map((_, x) => (columns ? `${rows[y]}, ${columns[x]}` : rows[y])));
      if (hidden.includes(trace.name)) trace.visible = "legendonly";
    }
    // Plotly's own `uirevision` gives way to a range that the figure changes, as each new step does.
    for (const [axis, range] of Object.entries(zoom)) layout[axis] = { ...layout[axis], range, autorange: false };
    chart.classList.toggle("zoomed", Object.keys(zoom).length > 0);
    const template = { layout: defaults(chart.closest(".aligned")) };
    const settings = { displayModeBar: false, responsive: true, showTips: false, doubleClick: false };
    const isNew = !chart.on;
    Plotly.react(chart, themed(data), themed({ ...layout, template }), settings);
    if (isNew) watchChart(chart);
  }
}

const choicesOf = (chart) => (place.choices[chart.ariaLabel] ??= { zoom: {}, hidden: [] });
// Charts that stand on one axis of steps are zoomed together.
const alignedWith = (chart) => chart.closest(".aligned")?.querySelectorAll(".chart") ?? [chart];

function watchChart(chart) {
  chart.on("plotly_relayout", (change) => {
    const axes = ["xaxis", "yaxis"].filter((axis) => Object.keys(change).some((key) => key.startsWith(`${axis}.range`)));
    for (const axis of axes) {
      const range = [...chart.layout[axis].range];
      for (const one of axis === "xaxis" ? alignedWith(chart) : [chart]) choicesOf(one).zoom[axis] = range;
    }
    if (axes.length) chosen();
  });
  chart.on("plotly_restyle", () => {
    choicesOf(chart).hidden = chart.data.filter((trace) => trace.visible === "legendonly").map((trace) => trace.name);
    chosen();
  });
  chart.on("plotly_doubleclick", () => resetZoom(chart));
}

function resetZoom(chart) {
  for (const one of alignedWith(chart)) choicesOf(one).zoom = {};
  chosen();
}

function chosen() {
  remember();
  drawCharts();
}

document.addEventListener("click", ({ target }) => target.matches(".reset-zoom") && resetZoom(target.previousElementSibling));
document.getElementById("plotly")?.addEventListener("load", drawCharts);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
narrow.addEventListener("change", drawCharts);
