// Lays out the page. Each run has its own color, and each split has its own dash pattern and marker.

const COLORS = 8; // the style sheet defines --run-0 to --run-7
const EVALUATION_DASHES = ["6 3", "1.5 3", "9 3 1.5 3", "3 6"];
// These are a diamond, a square and two triangles, as paths that start at the point.
const EVALUATION_MARKERS = ["m0,-5 5,5 -5,5 -5,-5", "m-4,-4 8,0 0,8 -8,0", "m0,-5 5,9 -10,0", "m0,5 5,-9 -10,0"];

const { runs, sections, logs, thumbnails } = JSON.parse(byId("data").textContent);
const allLines = sections.flatMap((section) => section.charts).flatMap((chart) => chart.lines);
const evaluations = [...new Set(allLines.map((line) => line.split))].filter((split) => split !== "train");
const hiddenRuns = new Set();
const redraws = [];

const isShown = (line) => !hiddenRuns.has(line.run);
const labelOf = ({ run, split }) => (runs.length > 1 ? `${runs[run]}, ${split}` : split);
const colorOf = (run) => `var(--run-${run % COLORS})`;
const styled = (line) => ({ ...line, label: labelOf(line), color: colorOf(line.run), ...styleOf(line.split) });
const showGroupsNear = logs.length ? browseGroups(logs, thumbnails, labelOf) : null;

function styleOf(split) {
  if (split === "train") return { dashes: "none", smoothing: byId("smoothing").valueAsNumber };
  const at = evaluations.indexOf(split) % EVALUATION_DASHES.length;
  return { dashes: EVALUATION_DASHES[at], marker: EVALUATION_MARKERS[at] };
}

function pickStep(step) {
  if (!showGroupsNear) return;
  showGroupsNear(step);
  byId("completions").scrollIntoView();
}

function chartView({ metric, title, lines }) {
  const plot = html("div", { class: "plot" });
  redraws.push((lastStep) => {
    if (!plot.closest("details:not([open])")) drawChart(plot, lines.filter(isShown).map(styled), lastStep, pickStep);
  });
  const heading = html("h3", {}, title, html("small", {}, metric === title ? "" : metric));
  return html("article", { class: "card" }, heading, plot);
}

function redraw() {
  const lastStep = allLines.filter(isShown).reduce((last, line) => Math.max(last, line.points.at(-1)[0]), 1);
  byId("weight").value = byId("smoothing").value;
  for (const draw of redraws) draw(lastStep);
}

function runSwitch(name, run) {
  const box = html("input", { type: "checkbox", checked: "", style: `accent-color: ${colorOf(run)}` });
  box.onchange = () => {
    if (box.checked) hiddenRuns.delete(run);
    else hiddenRuns.add(run);
    redraw();
  };
  return html("label", {}, box, name);
}

const splitKey = (split) => html("span", {}, swatch({ color: "var(--faint)", ...styleOf(split) }), split);

byId("legend").append(...runs.map(runSwitch), ...["train", ...evaluations].map(splitKey));
for (const { title, charts, folded } of sections) {
  const grid = html("div", { class: "charts" }, charts.map(chartView));
  const heading = html("h2", {}, folded ? `${title} (${charts.length})` : title);
  const section = folded ? html("details", {}, html("summary", {}, heading), grid) : html("section", {}, heading, grid);
  section.ontoggle = redraw;
  byId("curves").append(section);
}
redraw();
addEventListener("resize", redraw);
byId("smoothing").oninput = redraw;
