"use strict";
// Only the rows in view become elements, and a snapshot's text is only ever set as text.
const PAGE = 100, STATE = 9, ANCHOR = 10, MARKS = { pass: "✓", fail: "✕", open: "?" };
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("rows").textContent);
const texts = new Map(rows.map((row) => [row, `${row[1]} ${row[2]} ${row[8]}`.toLowerCase()]));
const headings = [...byId("table").tHead.rows[0].cells];
const collator = new Intl.Collator("en", { numeric: true });
let limit = PAGE;

const isFigure = (column) => column >= 4 && column <= 7;
const size = (value) => (value === null ? -1 : typeof value === "string" ? Number.MAX_VALUE : value);

function figure(value, column) {
  if (value === null || typeof value === "string") return value ?? "-";
  if (column === 7) return value >= 1000 ? `${value.toExponential(1)}×` : value >= 10 ? `${value.toFixed(0)}×` : `${(value * 100).toFixed(0)}%`;
  return column === 6 ? value.toLocaleString("en") : value === 0 ? "0" : value.toExponential(2).replace(/[-+](?=\d$)/, "$&0");
}

function element(tag, text, properties) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function line(row) {
  const tr = document.createElement("tr");
  headings.forEach((_, column) => {
    const cell = tr.insertCell();
    if (column === 0) cell.append(element("span", `${MARKS[row[STATE]]} ${row[0]}`, { className: `chip ${row[STATE]}` }));
    else if (column === 1 && row[ANCHOR]) cell.append(element("a", row[1], { href: `#${row[ANCHOR]}` }));
    else cell.textContent = isFigure(column) ? figure(row[column], column) : row[column];
    cell.className = isFigure(column) ? "number" : column === 1 ? "id" : "";
  });
  return tr;
}

function draw(wanted = PAGE) {
  const words = byId("filter").value.toLowerCase().split(/\s+/), verdict = byId("verdict").value;
  const kept = rows.filter((row) => (!verdict || verdict === row[0] || verdict === row[STATE])
    && words.every((word) => texts.get(row).includes(word)));
  limit = wanted;
  byId("table").tBodies[0].replaceChildren(...kept.slice(0, limit).map(line));
  byId("count").textContent = `${kept.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`;
  byId("more").hidden = kept.length <= limit;
}

function sortBy(column) {
  const was = headings[column].getAttribute("aria-sort");
  const descending = was ? was === "ascending" : isFigure(column);
  const order = isFigure(column) ? (a, b) => size(a) - size(b) : collator.compare;
  rows.sort((a, b) => order(a[column], b[column]) * (descending ? -1 : 1));
  headings.forEach((heading) => heading.removeAttribute("aria-sort"));
  headings[column].setAttribute("aria-sort", descending ? "descending" : "ascending");
  draw();
}

function follow(link) {
  if (link.dataset.filter !== undefined) {
    byId("filter").value = link.dataset.filter;
    byId("verdict").value = "";
    draw();
  }
  for (let fold = byId(link.hash.slice(1))?.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
}

headings.forEach((heading, column) => heading.addEventListener("click", () => sortBy(column)));
["filter", "verdict"].forEach((id) => byId(id).addEventListener("input", () => draw()));
byId("more").addEventListener("click", () => draw(limit + 5 * PAGE));
document.addEventListener("click", (event) => event.target.closest("a") && follow(event.target.closest("a")));
draw();
