// Shows the view that the address names, from the file itself or from the server, and draws its charts.
"use strict";

const REFRESH_MS = 5000;
const GIVE_UP_MS = 15000;
const TABS = { incident: "overview", job: "overview", compare: "overview", node: "fleet" };

const main = document.querySelector("main");
const notice = document.getElementById("notice");
const freshness = document.getElementById("freshness");
const embedded = document.getElementById("views");
const views = embedded && new Map(Object.entries(JSON.parse(embedded.textContent)));
const narrow = matchMedia("(max-width: 640px)");

let shown = {};
let lastAnswer, timer, request;

const address = () => location.hash.slice(1) || "overview";
const clock = (date) => `${date.toISOString().slice(11, 19)} UTC`;
const charts = () => [...main.querySelectorAll(".chart")];

function show(where, html) {
  const moved = where !== shown.where;
  if (!moved && html === shown.html) return;
  shown = { where, html };
  const before = new Map(charts().map((chart) => [chart.ariaLabel, chart]));
  const focused = document.activeElement.getAttribute("href");
  main.innerHTML = html;
  // A chart that is only refreshed keeps its element, and so its zoom.
  for (const chart of moved ? [] : charts()) {
    const old = before.get(chart.ariaLabel);
    if (!old) continue;
    before.delete(chart.ariaLabel);
    old.dataset.figure = chart.dataset.figure;
    old.style.height = chart.style.height;
    chart.replaceWith(old);
  }
  for (const gone of before.values()) window.Plotly?.purge(gone);
  const view = where.split("?")[0];
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#${TABS[view] ?? view}` ? "page" : null;
  }
  document.title = `${main.querySelector("h1").textContent.trim()} - Laggard`;
  if (moved) scrollTo(0, 0);
  const again = !moved && [...main.querySelectorAll("a")].find((a) => a.getAttribute("href") === focused);
  if (moved || again) (again || main).focus({ preventScroll: true });
  drawCharts();
}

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
  if (!window.Plotly) return;
  for (const chart of charts()) {
    const { data, layout } = JSON.parse(chart.dataset.figure);
    for (const trace of data.filter((one) => one.meta?.rows)) {
      const { rows, columns } = trace.meta;
      trace.text = trace.z.map((row, y) => row.map((_, x) => (columns ? `${rows[y]}, ${columns[x]}` : rows[y])));
    }
    const template = { layout: defaults(chart.closest(".aligned")) };
    const settings = { displayModeBar: false, responsive: true, showTips: false };
    Plotly.react(chart, themed(data), themed({ ...layout, template, uirevision: shown.where }), settings);
  }
}

async function refresh() {
  clearTimeout(timer);
  request?.abort();
  const own = (request = new AbortController());
  const where = address();
  // Built from parts, because `fetch` refuses an address that has the token in it.
  const url = new URL(`web/view?address=${encodeURIComponent(where)}`, location.origin + location.pathname);
  const giveUp = setTimeout(() => own.abort(), GIVE_UP_MS);
  const asked = performance.now();
  let answer, refusal;
  try {
    const response = await fetch(url, { signal: own.signal, cache: "no-store" });
    if (response.ok) answer = await response.json();
    else refusal = response.status === 401 ? "wants its token again: reload" : `answers ${response.status}`;
  } catch {
    refusal = "does not answer";
  }
  clearTimeout(giveUp);
  if (own !== request) return;
  // A view that is costly to the server is asked for less often.
  const pause = answer ? Math.max(REFRESH_MS, 5 * (performance.now() - asked)) : REFRESH_MS;
  timer = setTimeout(() => document.hidden || refresh(), pause);
  document.body.classList.toggle("disconnected", !answer);
  if (answer) connected(where, answer);
  else disconnected(refusal);
}

function connected(where, answer) {
  lastAnswer = new Date();
  freshness.textContent = answer.fed ? `Live, ${clock(lastAnswer)}` : "Stored results; no telemetry is read";
  announce(answer.notice);
  show(where, answer.view);
}

function disconnected(refusal) {
  freshness.textContent = "Disconnected";
  const age = lastAnswer ? `What you see is from ${clock(lastAnswer)}. ` : "";
  announce(`<p class="banner urgent"><b>Disconnected.</b> The server ${refusal}. ${age}Trying again.</p>`);
}

// A screen reader speaks every change here, so it changes only when there is news.
function announce(html) {
  if (notice.dataset.html !== html) notice.innerHTML = notice.dataset.html = html;
}

function follow() {
  if (views) show(address(), views.get(address()) ?? document.getElementById("left-out").innerHTML);
  else refresh();
}

addEventListener("hashchange", follow);
main.addEventListener("submit", (event) => {
  event.preventDefault();
  // A report finds its views by address, so the name must be escaped just as the links are.
  const name = encodeURIComponent(event.target.querySelector("input").value.trim())
    .replace(/[!'()*]/g, (sign) => `%${sign.charCodeAt(0).toString(16).toUpperCase()}`);
  location.hash = `${event.target.dataset.view}?name=${name}`;
});
document.addEventListener("visibilitychange", () => document.hidden || follow());
document.getElementById("plotly")?.addEventListener("load", drawCharts);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
narrow.addEventListener("change", drawCharts);
follow();
