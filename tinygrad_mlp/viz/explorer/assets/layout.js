// A layered layout, top to bottom. An open group is laid out on its own, and then counts as one
// large box in the group that holds it.

const GAP = 14, RANK_GAP = 20, PADDING = 9, HEADING = 22;

/** Give each box and frame of the view its `left` and `top`, and each edge its waypoints. */
function layOutView() {
  const lineage = (box) => (box === root ? [] : [...lineage(box.frame), box]);
  const links = new Map();
  for (const edge of view.edges) {
    const uppers = lineage(edge.from), lowers = lineage(edge.to);
    const level = uppers.findIndex((box, i) => box !== lowers[i]);
    // It goes down to the bottom of the frames that it leaves, and then into those that it enters.
    const leaving = uppers.slice(level + 1).reverse().map((upper) => ({ upper, frame: upper.frame }));
    const entering = lowers.slice(level).map((lower, i) => ({ upper: i ? null : uppers[level], lower, frame: lower.frame }));
    edge.stretches = [...leaving, ...entering];
    for (const stretch of edge.stretches) {
      if (!links.has(stretch.frame)) links.set(stretch.frame, []);
      links.get(stretch.frame).push(Object.assign(stretch, { from: edge.from }));
    }
  }
  layOut(root, links);
  for (const edge of view.edges) edge.via = edge.stretches.flatMap((stretch) => stretch.via);
  settle(Object.assign(root, { left: 0, top: 0 }));
}

/**
 * Size `group` and place its children. `links` maps each group to the stretches of edges within it,
 * each from the child `upper` to the child `lower`, either of which is missing if it lies outside.
 */
function layOut(group, links) {
  const children = group.shown;
  for (const child of children) {
    if (child.shown) layOut(child, links);
    Object.assign(child, { rank: 0, x: 0, above: [], below: [] });
  }
  const edges = links.get(group) ?? [];
  assignRanks(children, edges.filter((edge) => edge.upper && edge.lower));

  const rows = [];
  const put = (box) => (rows[box.rank] ??= []).push(box);
  children.forEach(put);
  const lanes = new Map(); // long edges from one box share a lane of waypoints
  for (const edge of edges) {
    const source = edge.from, first = (edge.upper?.rank ?? -1) + 1;
    if (!lanes.has(source)) lanes.set(source, []);
    const lane = lanes.get(source), length = (edge.lower?.rank ?? rows.length) - first;
    while (lane.length < length) {
      const point = { rank: first + lane.length, x: 0, width: 0, height: 0, above: [], below: [] };
      join(lane.at(-1) ?? edge.upper, point);
      lane.push(point);
      put(point);
    }
    edge.via = lane.slice(0, Math.max(length, 0));
    join(edge.via.at(-1) ?? edge.upper, edge.lower);
  }

  const filled = rows.filter(Boolean);
  for (const side of ["below", "above", "below", "above", "below"]) {
    for (const row of side === "above" ? filled : [...filled].reverse()) align(row, side);
  }
  const boxes = filled.flat();
  const left = boxes.reduce((least, box) => Math.min(least, box.x - box.width / 2), Infinity);
  let y = group === root ? PADDING : HEADING, right = group.titleWidth ?? 0;
  for (const row of filled) {
    const height = row.reduce((most, box) => Math.max(most, box.height), 0);
    for (const box of row) {
      box.x += PADDING - left;
      if (!box.kind) box.height = height; // a waypoint runs past the whole row
      box.y = y + (box.above.length ? 0 : height - box.height);
      right = Math.max(right, box.x + box.width / 2);
    }
    y += height + RANK_GAP;
  }
  group.width = right + PADDING;
  group.height = y - RANK_GAP + PADDING;
  group.waypoints = boxes.filter((box) => !box.kind);
}

/** Each box goes below all that it reads, and then as near as it can to what reads it. */
function assignRanks(children, edges) {
  const forward = edges.toSorted((a, b) => a.lower.id - b.lower.id);
  for (const { upper, lower } of forward) lower.rank = Math.max(lower.rank, upper.rank + 1);
  const latest = new Map();
  for (const { upper, lower } of forward.reverse()) {
    latest.set(upper, Math.min(latest.get(upper) ?? Infinity, (latest.get(lower) ?? lower.rank) - 1));
  }
  for (const child of children) child.rank = latest.get(child) ?? child.rank;
}

function join(upper, lower) {
  if (!upper || !lower) return;
  upper.below.push(lower);
  lower.above.push(upper);
}

/** Move each box of a row towards its neighbours on one side. Boxes that collide move as a block. */
function align(row, side) {
  for (const box of row) {
    box.wish = box[side].length ? box[side].reduce((sum, other) => sum + other.x, 0) / box[side].length : box.x;
  }
  row.sort((a, b) => a.wish - b.wish);
  const blocks = [];
  let edge = 0;
  for (const box of row) {
    box.x = edge + box.width / 2; // packed tight; each block is then shifted as a whole
    edge += box.width + GAP;
    let block = { boxes: [box], pull: box.wish - box.x };
    const shift = ({ pull, boxes }) => pull / boxes.length;
    while (blocks.length && shift(blocks.at(-1)) > shift(block)) {
      const before = blocks.pop();
      block = { boxes: before.boxes.concat(block.boxes), pull: before.pull + block.pull };
    }
    blocks.push(block);
  }
  for (const { boxes, pull } of blocks) for (const box of boxes) box.x += pull / boxes.length;
}

/** Turn places within groups into places in the scene: `left` and `top`. */
function settle(group) {
  for (const box of [...group.shown, ...group.waypoints]) {
    box.left = group.left + box.x - box.width / 2;
    box.top = group.top + box.y;
    if (box.shown) settle(box);
  }
}

/** The path of an edge, which arrives at `fraction` of the way along the top of its target. */
function route({ from, to, via }, fraction) {
  let x = from.left + from.width / 2, y = from.top + from.height, path = `M${x} ${y}`;
  const curveTo = (nextX, nextY) => {
    const bend = Math.min((nextY - y) / 2, RANK_GAP);
    path += `C${x} ${y + bend} ${nextX} ${y + bend} ${nextX} ${Math.min(y + 2 * bend, nextY)}V${nextY}`;
    [x, y] = [nextX, nextY];
  };
  for (const point of via) {
    curveTo(point.left, point.top);
    path += `V${(y += point.height)}`;
  }
  curveTo(to.left + to.width * fraction, to.top - 5);
  return `${path}v5`;
}
