// Where a graph's nodes and edges go: in rows from the top, with every edge but a loop's pointing down.

export const START = "__start__";
export const END = "__end__";
export const HEIGHT = 34;
const [ROW_GAP, GAP, MARGIN, LETTER] = [30, 18, 8, 7.4];
export const LONGEST_NAME = 22;

const widthOf = (name) =>
  name === START || name === END ? 56 : 36 + LETTER * Math.max(6, Math.min(name.length, LONGEST_NAME));

/** The nodes in an order in which only loops lead back, by a depth-first walk. */
function ordered(names, edges) {
  const [seen, finished] = [new Set(), []];
  const visit = (name) => {
    if (seen.has(name)) return;
    seen.add(name);
    for (const { source, target } of edges) if (source === name) visit(target);
    finished.push(name);
  };
  names.forEach(visit);
  return [START, ...finished.reverse().filter((name) => name !== START)];
}

function rowNumbers(order, downward) {
  const rows = new Map(order.map((name) => [name, name === START ? 0 : 1]));
  for (const name of order) {
    for (const { source, target } of downward)
      if (source === name) rows.set(target, Math.max(rows.get(target), rows.get(name) + 1));
  }
  if (rows.has(END)) rows.set(END, 1 + Math.max(...[...rows].map(([name, row]) => (name === END ? 0 : row))));
  return rows;
}

/** Gives `boxes` by name, `lines` with the `points` that each passes, and the size. */
export function layOut(nodes, allEdges) {
  const edges = allEdges.filter(({ target }) => target !== null);
  const order = ordered([START, ...nodes], edges);
  const isDownward = ({ source, target }) => order.indexOf(source) < order.indexOf(target);
  const numbers = rowNumbers(order, edges.filter(isDownward));
  const names = [START, ...nodes, ...(numbers.has(END) ? [END] : [])];
  const boxes = new Map(names.map((name) => [name, { row: numbers.get(name), width: widthOf(name), above: [] }]));
  const rows = Array.from({ length: Math.max(...numbers.values()) + 1 }, () => []);
  for (const box of boxes.values()) rows[box.row].push(box);
  for (const { source, target } of edges) if (source === target) boxes.get(source).padding = 16;

  // An edge gets a narrow place of its own in each row that it crosses, so it never passes behind a node.
  const lines = edges.map((edge) => {
    const [top, bottom] = [boxes.get(edge.source), boxes.get(edge.target)].sort((a, b) => a.row - b.row);
    const points = [top];
    for (let row = top.row + 1; row < bottom.row; row++) {
      points.push({ row, width: 0, above: [points.at(-1)] });
      rows[row].push(points.at(-1));
    }
    if (top !== bottom) bottom.above.push(points.at(-1));
    return { ...edge, points: [...points, bottom], isBack: !isDownward(edge) };
  });

  rows.forEach(placeRow);
  const all = rows.flat();
  const left = Math.min(...all.map((box) => box.x - reachOf(box))) - MARGIN;
  const width = Math.max(...all.map((box) => box.x + reachOf(box))) + MARGIN - left;
  return { boxes, lines, left, width, height: rows.length * (HEIGHT + ROW_GAP) - ROW_GAP + 2 * MARGIN };
}

const reachOf = (box) => box.width / 2 + (box.padding ?? 0);

const mean = (boxes) => boxes.reduce((sum, box) => sum + (box.x ?? 0), 0) / (boxes.length || 1);

/** Each box goes below those that lead to it, and the row's nodes are centred, so that a chain is a straight line. */
function placeRow(row, number) {
  let left = 0;
  for (const box of row.sort((a, b) => mean(a.above) - mean(b.above))) {
    Object.assign(box, { x: left + reachOf(box), y: MARGIN + HEIGHT / 2 + number * (HEIGHT + ROW_GAP) });
    left += 2 * reachOf(box) + GAP;
  }
  const middle = mean(row.filter((box) => box.width));
  for (const box of row) box.x -= middle;
}
