// A graph as a picture, with the nodes that the thread has passed and those where it stands.

import { h, svg } from "../lib/dom.js";
import { describeStatus, isFinished } from "../lib/words.js";
import { END, HEIGHT, layOut, LONGEST_NAME, START } from "./layout.js";

const HALF = HEIGHT / 2;
const layouts = new WeakMap();

function pathOf({ points, source, target, isBack }) {
  const [top] = points;
  if (source === target) return `M${top.x + top.width / 2},${top.y + 8} c30,10 30,-26 2,-16`;
  const way = isBack ? -1 : 1;
  const stops = isBack ? points.toReversed() : points;
  // An edge meets a node on the side that it comes from, so that two arrows do not share one point.
  const xAt = (box, other) =>
    box.x + (box.width && (isBack ? 16 : 0) + Math.max(-box.width / 4, Math.min(box.width / 4, (other.x - box.x) / 4)));
  return stops
    .slice(1)
    .map((to, index) => {
      const from = stops[index];
      const [x1, y1, x2, y2] = [xAt(from, to), from.y + way * HALF, xAt(to, from), to.y - way * (HALF + 1)];
      const middle = (y1 + y2) / 2;
      return `${index ? "L" : "M"}${x1},${y1} C${x1},${middle} ${x2},${middle} ${x2},${y2}`;
    })
    .join(" ");
}

function nodeShape(name, { x, y, width }, look, isCurrent) {
  const isEdge = name === START || name === END;
  const text = isEdge
    ? name === START
      ? "Start"
      : "End"
    : name.length > LONGEST_NAME
      ? `${name.slice(0, LONGEST_NAME - 1)}…`
      : name;
  return svg(
    `g.node${isEdge ? ".terminal" : ""}${look}`,
    { "aria-current": isCurrent ? "step" : null },
    text.endsWith("…") && svg("title", name),
    svg("rect", { x: x - width / 2, y: y - HALF, width, height: HEIGHT, rx: isEdge ? HALF : 8 }),
    isCurrent && svg("circle", { cx: x - width / 2 + 12, cy: y, r: 3.5 }),
    svg("text", { x: x + (isCurrent ? 5 : 0), y }, text),
  );
}

export function graphDrawing(graph, { status, next }, passed) {
  if (!layouts.has(graph)) layouts.set(graph, layOut(graph.nodes, graph.edges));
  const { boxes, lines, left, width, height } = layouts.get(graph);
  const current = new Set(isFinished(status) ? [] : next);
  const hasPassed = (name) => name === START || passed.has(name) || (name === END && status === "done");
  const look = (name) =>
    current.has(name) ? `.current.${describeStatus(status)[1]}` : hasPassed(name) ? ".passed" : "";
  const where = current.size ? `Now at ${[...current].join(", ")}` : describeStatus(status)[0];
  const arrow = { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" };
  const choosers = graph.edges
    .filter(({ target }) => target === null)
    .map(({ source }) => (source === START ? "The start" : source));
  const picture = svg(
    "svg",
    {
      viewBox: `${left} 0 ${width} ${height}`,
      width,
      height,
      role: "img",
      "aria-label": `The graph ${graph.name}. ${where}.`,
    },
    svg("marker", arrow, svg("path", { d: "M0,0 L8,4 L0,8 z" })),
    lines.map((line) =>
      svg(line.conditional ? "path.edge.maybe" : "path.edge", { d: pathOf(line), "marker-end": "url(#arrow)" }),
    ),
    [...boxes].map(([name, box]) => nodeShape(name, box, look(name), current.has(name))),
  );
  return [
    h(width > 420 ? "div.drawing.wide" : "div.drawing", picture),
    h("p.hint", `${where}.`, lines.some((line) => line.conditional) && " A dashed arrow is taken only in some cases."),
    choosers.length > 0 && h("p.hint", `${choosers.join(", ")} may lead to any node.`),
  ];
}
