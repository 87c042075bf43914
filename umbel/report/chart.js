// Draws the chart of one metric. A line is {label, color, dashes, marker, smoothing, points}, and a point is
// [step, value or null].

const HEIGHT = 170;
const MARGIN = { left: 50, right: 14, top: 8, bottom: 20 };
const PIXELS_PER_BIN = 4;
const MAX_DOTS = 30;

/** Return round tick values that enclose low and high. */
function ticks(low, high, count, leastGap = 0) {
  const rough = Math.max((high - low) / count, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.ceil(high / gap) - first + 1 }, (_, at) => (first + at) * gap);
}

function valueTicks(lines) {
  const values = lines.flatMap((line) => line.points.map(([, value]) => value)).filter((value) => value !== null);
  if (!values.some(Boolean)) return ticks(0, 1, 4);
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  const isFlat = high - low <= Math.abs(high) * 1e-3;
  const room = isFlat ? Math.abs(high) / 10 : 0;
  return ticks(low - room, high + room, 4);
}

/** Merge points that are within a few pixels, so that drawing costs the same for a run of any length. */
function bins(points, x) {
  const finite = points.filter(([, value]) => value !== null);
  return [...Map.groupBy(finite, ([step]) => Math.floor(x(step) / PIXELS_PER_BIN)).values()].map((bin) => {
    const mean = (part) => bin.reduce((sum, point) => sum + point[part], 0) / bin.length;
    const values = bin.map(([, value]) => value);
    return { step: mean(0), mean: mean(1), low: Math.min(...values), high: Math.max(...values) };
  });
}

/** Return the exponential moving average of the finite points, corrected for its bias toward zero at the start. */
function smoothed(points, weight) {
  let [sum, mass] = [0, 0];
  return points.filter(([, value]) => value !== null).map(([step, value]) => {
    [sum, mass] = [weight * sum + value, weight * mass + 1];
    return [step, sum / mass];
  });
}

/** Draw a point as the outline `marker`, or as a dot if there is none. */
function drawPoint(marker, x, y) {
  return marker ? svg("path", { d: `M${x},${y} ${marker}z` }) : svg("circle", { cx: x, cy: y, r: 2.5 });
}

function drawLine(line, x, y) {
  const binned = bins(line.points, x);
  const trace = (part, of = binned) => of.map((bin) => `${x(bin.step).toFixed(1)},${y(bin[part]).toFixed(1)}`);
  const trend = line.smoothing > 0 && bins(smoothed(line.points, line.smoothing), x);
  const dots = binned.length <= MAX_DOTS ? binned : [];
  return svg(
    "g",
    { class: "line", color: line.color },
    svg("polygon", { points: [...trace("high"), ...trace("low").reverse()].join(" ") }),
    svg("polyline", { points: trace("mean").join(" "), "stroke-dasharray": line.dashes }),
    trend && svg("polyline", { class: "smoothed", points: trace("mean", trend).join(" ") }),
    dots.map((bin) => drawPoint(line.marker, x(bin.step), y(bin.mean))),
  );
}

function swatch({ color, dashes, marker }) {
  const stroke = svg("polyline", { points: "0,6 30,6", "stroke-dasharray": dashes });
  return svg("svg", { class: "line swatch", color, width: 30, height: 12 }, stroke, drawPoint(marker, 15, 6));
}

function readings(lines, step) {
  return lines.map((line) => {
    const [found, value] = line.points[nearest(line.points.map(([each]) => each), step)];
    const label = html("span", {}, `${line.label}, step ${found}`);
    return html("div", {}, swatch(line), label, html("b", {}, formatNumber(value)));
  });
}

function warnings(lines) {
  return lines.flatMap(({ label, points }) => {
    const bad = points.filter(([, value]) => value === null);
    if (!bad.length) return [];
    const where = bad.length > 1 ? `${bad.length} steps, from step` : "step";
    return html("p", { class: "warning" }, `${label}: not finite at ${where} ${bad[0][0]}`);
  });
}

/** Draw the chart into `plot` at its current width. A click calls `onPick` with a step. */
function drawChart(plot, lines, lastStep, onPick) {
  const width = plot.clientWidth;
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, HEIGHT - MARGIN.bottom];
  const levels = valueTicks(lines);
  const steps = ticks(0, lastStep, width / 80, 1).filter((step) => step <= lastStep);
  const x = (step) => left + ((right - left) * step) / lastStep;
  const y = (value) => bottom - ((bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const stepAt = (event) => ((event.clientX - plot.getBoundingClientRect().x - left) / (right - left)) * lastStep;

  const cursor = svg("line", { class: "cursor", x1: left, x2: left, y1: top, y2: bottom });
  const tooltip = html("div", { class: "tooltip" });
  const figure = svg(
    "svg",
    { height: HEIGHT },
    levels.map((level) => svg("line", { class: "grid", x1: left, x2: right, y1: y(level), y2: y(level) })),
    levels.map((level) => svg("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, formatNumber(level))),
    steps.map((step) => svg("text", { x: x(step), y: HEIGHT - 3, "text-anchor": "middle" }, step)),
    lines.map((line) => drawLine(line, x, y)),
    cursor,
  );
  figure.onpointermove = (event) => {
    const step = Math.min(Math.max(stepAt(event), 0), lastStep);
    fill(cursor, { x1: x(step), x2: x(step) }, []);
    tooltip.replaceChildren(...readings(lines, step));
  };
  figure.onclick = (event) => onPick(stepAt(event));
  plot.replaceChildren(figure, tooltip, ...warnings(lines));
}
