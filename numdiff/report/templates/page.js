"use strict";
// A snapshot's text is only ever set as text, and only the rows in view become elements.
//
// The address says what to show: "#id=ID" opens a finding, and "#tensors?filter=..." is a view of the table. The
// controls, the grid's marked cell and the rows are all drawn from one view, which each entry of the history keeps.
const PAGE = 100, PRINTED = 2000, MARKS = { pass: "✓", fail: "✕", open: "?", waived: "!" };
const [VERDICT, ID, DTYPE, SHAPE, ABS, REL, ULP, LIMIT, PATTERN, STATE, RUN, LINES, COMMAND] = Array(13).keys();
const EVERYTHING = { filter: "", verdict: "", case: null, backend: null, sort: "", rows: PAGE };

const byId = (id) => document.getElementById(id);
const { rows, runs, verdicts } = JSON.parse(byId("rows").textContent);
const headings = [...byId("table").tHead.rows[0].cells];
const cards = new Map([...document.querySelectorAll("[data-id]")].map((card) => [card.dataset.id, card]));
const collator = new Intl.Collator("en", { numeric: true });
let view = EVERYTHING;

// Addresses.

const escaped = (mark) => `%${mark.charCodeAt(0).toString(16).toUpperCase()}`;
const encoded = (text) => encodeURIComponent(text).replace(/%2F|%3D|%2C/g, decodeURIComponent).replace(/[!'()*]/g, escaped);
const linkTo = (id) => `#id=${encoded(id)}`;
// In an id, "+" is a plus sign and not a space.
const fields = (query) => new URLSearchParams(query.replaceAll("+", "%2B"));

function viewAt(hash) {
  if (!hash.startsWith("#tensors?")) return null;
  const given = fields(hash.slice(hash.indexOf("?")));
  const read = Object.fromEntries(Object.entries(EVERYTHING).map(([name, usual]) => [name, given.get(name) ?? usual]));
  return { ...read, rows: Math.max(Number(read.rows) || 0, PAGE) };
}

function addressOf(shown) {
  const given = Object.entries(shown).filter(([name, value]) => value !== EVERYTHING[name]);
  return `#tensors?${given.map(([name, value]) => `${name}=${encoded(value)}`).join("&")}`;
}

// Choosing and sorting rows.

// As in --only, a glob must match the whole id. Piece by piece: one regular expression could backtrack without end.
function globTest(glob) {
  const pieces = glob.split("*").map((piece, number, all) => {
    const source = piece.replace(/[\\^$.+()[\]{}|/]/g, "\\$&").replaceAll("?", ".");
    return new RegExp(`${number === 0 ? "^" : ""}${source}${number === all.length - 1 ? "$" : ""}`, "gisu");
  });
  return (row) => {
    let position = 0;
    return pieces.every((piece) => {
      piece.lastIndex = position;
      const found = piece.test(row[ID]);
      position = piece.lastIndex;
      return found;
    });
  };
}

const verdictTest = (word) => (row) => row[VERDICT] === word || row[STATE] === word;

function wordTest(word) {
  if (/[*?]/.test(word)) return globTest(word);
  if (verdicts.includes(word)) return verdictTest(word);
  if (/^(fail|pass)(ed)?$/.test(word)) return verdictTest(word.slice(0, 4));
  return (row) => `${row[ID]} ${row[DTYPE]} ${row[PATTERN]} ${row[ABS] === "NaN/inf" ? row[ABS] : ""}`.toLowerCase().includes(word);
}

// An id may hold spaces, so the whole text is also tried as one glob.
function filterTest(text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean).map(wordTest), whole = globTest(text.trim());
  return (row) => words.every((test) => test(row)) || (words.length > 1 && whole(row));
}

const isFigure = (column) => column >= ABS && column <= LIMIT;

// A NaN or an infinity is the largest error, and next comes a failure that could not be measured.
function size(row, column) {
  if (row[column] === null) return row[STATE] === "fail" ? Number.MAX_VALUE : -1;
  const value = Number(String(row[column]).replaceAll(",", ""));
  return Number.isNaN(value) ? Infinity : value;
}

// A view's "sort" is a column's number, after a minus sign if it descends.
const sortOf = (shown) => (/^-?[0-8]$/.test(shown.sort) ? [Math.abs(shown.sort), shown.sort[0] === "-"] : [null, false]);

function rowsOf(shown) {
  const tests = [filterTest(shown.filter)];
  if (shown.verdict) tests.push(verdictTest(shown.verdict));
  if (shown.case !== null) tests.push((row) => runs[row[RUN]][0] === shown.case && runs[row[RUN]][1] === (shown.backend ?? ""));
  const kept = rows.filter((row) => tests.every((test) => test(row)));
  const [column, descends] = sortOf(shown);
  const order = isFigure(column) ? (a, b) => size(a, column) - size(b, column) || 0 : (a, b) => collator.compare(a[column], b[column]);
  return column === null ? kept : kept.sort((a, b) => order(a, b) * (descends ? -1 : 1));
}

// Drawing.

function figure(value, column) {
  if (value === null || typeof value === "string") return value ?? "-";
  if (column === ULP && value < 1e6) return value.toLocaleString("en");
  return value === 0 ? "0" : value.toExponential(2).replace(/[-+](?=\d$)/, "$&0");
}

const element = (tag, text, properties) => Object.assign(document.createElement(tag), { textContent: text }, properties);
const chip = (row) => element("span", `${MARKS[row[STATE]]} ${row[VERDICT]}`, { className: `chip ${row[STATE]}` });

function line(row) {
  const tr = document.createElement("tr");
  headings.forEach((_, column) => {
    const cell = tr.insertCell();
    if (column === VERDICT) cell.append(chip(row));
    else if (column === ID && row[STATE] !== "pass") cell.append(element("a", row[ID], { href: linkTo(row[ID]) }));
    else cell.textContent = isFigure(column) ? figure(row[column], column) : row[column];
    cell.className = isFigure(column) ? "number" : column === ID ? "id" : "";
  });
  return tr;
}

// This sentence is printed too, so it says all that keeps a row out of the table.
function caption(kept, drawn) {
  const count = (number) => number.toLocaleString("en");
  const filters = [
    view.case !== null && `in ${[view.case, view.backend].filter(Boolean).join("/") || "the file"}`,
    view.verdict && (view.verdict === "fail" ? "failures only" : `with the verdict ${view.verdict}`),
    view.filter.trim() && `matching “${view.filter.trim()}”`,
  ].filter(Boolean);
  const chosen = filters.length ? `Filtered to ${count(kept)} of ${count(rows.length)}: ${filters.join(", ")}.` : `${count(kept)} in all.`;
  return drawn < kept ? `${chosen} Only the first ${count(drawn)} are shown.` : chosen;
}

function draw(most = view.rows) {
  const kept = rowsOf(view), [sorted, descends] = sortOf(view);
  byId("table").tBodies[0].replaceChildren(...kept.slice(0, most).map(line));
  byId("count").textContent = caption(kept.length, most);
  byId("more").hidden = kept.length <= most;
  byId("reset").disabled = addressOf(view) === addressOf(EVERYTHING);
  if (byId("filter").value !== view.filter) byId("filter").value = view.filter;
  // A link from another report may ask for a verdict that this one lacks.
  if (![...byId("verdict").options].some((option) => option.value === view.verdict)) byId("verdict").add(new Option(`${view.verdict} (0)`, view.verdict));
  byId("verdict").value = view.verdict;
  headings.forEach((heading, column) => (heading.ariaSort = column !== sorted ? null : descends ? "descending" : "ascending"));
  for (const cell of document.querySelectorAll(".grid a")) {
    const own = view.case === null ? null : viewAt(cell.hash);
    cell.ariaCurrent = own && own.case === view.case && own.backend === view.backend ? "true" : null;
  }
}

// A finding without a card gets a short one, made from its row.
function shortCard(id) {
  const card = byId("linked"), row = rows.find((each) => each[ID] === id);
  const said = !row ? "This report has no result with this id." : row[STATE] === "pass" ? "It passes in this report." : "";
  const lines = (row?.[LINES] ?? []).flatMap(([label, text]) => [element("dt", label), element("dd", text)]);
  card.querySelector(".chip").replaceWith(row ? chip(row) : element("span", "not here", { className: "chip open" }));
  card.querySelector("h3 code").textContent = id;
  card.querySelector("p").textContent = said;
  card.querySelector("dl").replaceChildren(...lines);
  card.querySelector(".command code").textContent = row?.[COMMAND] ?? "";
  card.querySelector(".command").hidden = !row?.[COMMAND];
  Object.assign(card, { hidden: false }).dataset.id = id;
  return card;
}

function reveal(id) {
  const card = cards.get(id) ?? shortCard(id);
  for (let fold = card.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  card.classList.add("target");
  return card;
}

// Show what the address says. After Back or a reload the entry has its view, and the browser restores the position.
function arrive() {
  const known = history.state, asked = viewAt(location.hash), id = fields(location.hash.slice(1)).get("id");
  view = asked ?? known ?? view;
  history.replaceState(view, "");
  draw();
  byId("linked").hidden = true;
  document.querySelector(".target")?.classList.remove("target");
  const target = asked ? byId("tensors") : id !== null ? reveal(id) : null;
  if (!known) target?.scrollIntoView();
}

function change(changes) {
  view = { ...view, rows: PAGE, ...changes };
  draw();
  history.replaceState(view, "", addressOf(view));
}

function sortBy(column) {
  const [sorted, descended] = sortOf(view);
  change({ sort: `${(sorted === column ? !descended : isFigure(column)) ? "-" : ""}${column}` });
}

async function copy(button) {
  const isLink = button.classList.contains("link");
  const text = isLink ? location.href.split("#")[0] + linkTo(button.closest("[data-id]").dataset.id) : button.previousElementSibling.textContent;
  const label = (button.dataset.label ??= button.textContent);
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    // A page that is served over plain HTTP has no clipboard object.
    document.addEventListener("copy", (event) => { event.clipboardData.setData("text/plain", text); event.preventDefault(); }, { once: true });
    button.textContent = document.execCommand("copy") ? "Copied" : "Not allowed";
  }
  setTimeout(() => (button.textContent = label), 1500);
}

headings.forEach((heading, column) => heading.addEventListener("click", () => sortBy(column)));
["filter", "verdict"].forEach((name) => byId(name).addEventListener("input", () => change({ [name]: byId(name).value })));
byId("reset").addEventListener("click", () => change(EVERYTHING));
byId("more").addEventListener("click", () => change({ rows: view.rows + 5 * PAGE }));
document.addEventListener("click", (event) => {
  const button = event.target.closest(".copy"), link = event.target.closest("a");
  if (button) copy(button);
  // A link to the present address makes no new entry in the history, but must still open what it names.
  if (link?.getAttribute("href") === location.hash) history.replaceState(null, "");
});
addEventListener("popstate", arrive);
addEventListener("beforeprint", () => draw(Math.max(view.rows, PRINTED)));
addEventListener("afterprint", () => draw());
arrive();
