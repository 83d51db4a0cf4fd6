// Shows the view that the address names, from the file itself or from the server, and draws its charts.
"use strict";

const REFRESH_MS = 5000;
const GIVE_UP_MS = 15000;
const SCROLL_REST_MS = 100;
const TABS = { incident: "overview", incidents: "overview", job: "overview", jobs: "overview", compare: "overview", node: "fleet", nodes: "fleet", changes: "fleet" };

const main = document.querySelector("main");
const notice = document.getElementById("notice");
const freshness = document.getElementById("freshness");
const search = document.getElementById("search");
const embedded = document.getElementById("views");
const views = embedded && new Map(Object.entries(JSON.parse(embedded.textContent)));

let shown = {};
// What the user has done in the view. The browser's history keeps it, for Back, Forward and a reload.
let place;
let lastAnswer, timer, request, scrolling;

const address = () => location.hash.slice(1) || "overview";
const viewOf = (where) => where.split("?")[0];
const parameter = (where, name) => new URLSearchParams(where.split("?")[1]).get(name) ?? "";
const clock = (date) => `${date.toISOString().slice(11, 19)} UTC`;

function show(where, html) {
  if (where === shown.where && html === shown.html) return;
  const fresh = Object.assign(document.createElement("template"), { innerHTML: html }).content;
  const before = charts();
  if (where === shown.where) patchChildren(main, fresh);
  else arrive(where, fresh);
  shown = { where, html };
  for (const chart of before.filter((one) => !one.isConnected)) window.Plotly?.purge(chart);
  document.title = `${main.querySelector("h1").textContent.trim()} - Laggard`;
  drawCharts();
}

function arrive(where, fresh) {
  const view = viewOf(where);
  if (view === "search" && views) keepMatches(fresh, parameter(where, "q").trim());
  main.replaceChildren(fresh);
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#${TABS[view] ?? view}` ? "page" : null;
  }
  if (!search.contains(document.activeElement)) {
    if (view === "search") search.q.value = parameter(where, "q");
    main.focus({ preventScroll: true });
  }
  place = history.state ?? { scroll: 0, choices: {} };
  scrollTo(0, place.scroll);
}

function remember() {
  if (shown.where !== address()) return; // The next view is on its way.
  place.scroll = scrollY;
  history.replaceState(place, "");
}

// A report has no server to search, so it holds a list of all names, and this cuts it down.
function keepMatches(view, text) {
  for (const link of view.querySelectorAll("td.title a")) {
    const name = parameter(link.getAttribute("href"), "name");
    if (!name.toLowerCase().includes(text.toLowerCase())) link.closest("tr").remove();
  }
  for (const section of view.querySelectorAll("section")) if (!section.querySelector("td")) section.remove();
  view.querySelector("h1 span").textContent = text && ` with “${text}” in their names`;
  view.querySelector(".empty").hidden = Boolean(view.querySelector("section"));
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
  freshness.textContent = answer.freshness;
  freshness.className = answer.stale ? "stale" : "";
  announce(answer.notice);
  show(where, answer.view);
}

function disconnected(refusal) {
  freshness.textContent = "Disconnected";
  freshness.className = "stale";
  const age = lastAnswer ? `What you see is from ${clock(lastAnswer)}. ` : "";
  announce(`<p class="banner urgent"><b>Disconnected.</b> The server ${refusal}. ${age}Trying again.</p>`);
}

// A screen reader speaks every change here, so it changes only when there is news.
function announce(html) {
  if (notice.dataset.html !== html) notice.innerHTML = notice.dataset.html = html;
}

function follow() {
  if (!views) return refresh();
  const where = address();
  show(where, views.get(viewOf(where) === "search" ? "search" : where) ?? document.getElementById("left-out").innerHTML);
}

history.scrollRestoration = "manual"; // The browser would scroll before the view has arrived.
addEventListener("hashchange", follow);
addEventListener("scroll", () => {
  clearTimeout(scrolling);
  scrolling = setTimeout(remember, SCROLL_REST_MS);
});
addEventListener("click", remember, { capture: true });
search.addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = `search?q=${encodeURIComponent(search.q.value.trim())}`;
});
document.addEventListener("visibilitychange", () => document.hidden || follow());
document.addEventListener("laggard:changed", follow);
follow();
