// An array in the panel: a table with its indices, a heat map and a histogram.

const SMALL = 36; // elements; up to here a table is shown without being asked for
const ROW = 5; // a long vector is wrapped into rows of so many

/** Blue for positive and orange for negative, stronger with size. It suits both themes. */
function heat(x, largest) {
  if (!Number.isFinite(x)) return x < 0 ? "rgb(128 128 128 / 0.35)" : "rgb(225 29 72 / 0.85)";
  return `rgb(${x < 0 ? "234 120 20" : "40 130 220"} / ${(0.6 * Math.abs(x)) / largest})`;
}

/** One matrix of an array, as rows of [flat position, value]. */
function matrixOf(array, values, leading) {
  const shape = array.held ?? array.shape, isWrapped = shape.length === 1 && shape[0] > ROW;
  const columns = isWrapped ? ROW : (shape.at(-1) ?? 1), size = sizeOf(shape.slice(-2));
  const start = size * leading.reduce((flat, i, axis) => flat * shape[axis] + i, 0);
  const rows = [];
  for (let at = 0; at < size; at += columns) rows.push(values.slice(start + at, start + Math.min(at + columns, size)));
  return { rows, columns, isWrapped };
}

function tableOf(array, { rows, columns, isWrapped }, leading, largest) {
  const rank = array.shape.length, hasRowIndex = rank > 1 || isWrapped;
  const header = (words, scope) => Object.assign(element("th", "", words), { scope });
  const table = element("table", "");
  if (rank) {
    const heads = Array.from({ length: columns }, (_, j) => header(isWrapped ? `+${j}` : j, "col"));
    table.append(element("tr", "", hasRowIndex && header("", "col"), ...heads));
  }
  rows.forEach((row, i) => {
    const cells = Array.from(row, (x, j) => {
      const cell = element("td", "", numeral(x, array.type)), index = rank > 1 ? [...leading, i, j] : [i * ROW + j];
      cell.title = rank ? `[${index.join(", ")}] = ${x}` : x;
      if (rank) cell.style.background = heat(Number(x), largest);
      return cell;
    });
    table.append(element("tr", "", hasRowIndex && header(isWrapped ? i * ROW : i, "row"), ...cells));
  });
  const scroller = Object.assign(element("div", "table", table), { tabIndex: sizeOf(array.shape) > 4 ? 0 : -1 });
  new ResizeObserver(() => requestAnimationFrame(() => showWholeColumns(scroller, hasRowIndex))).observe(scroller);
  return scroller;
}

/** A table that must scroll gets equal columns, a whole number of which fill it. So no number is cut. */
function showWholeColumns(scroller, hasRowIndex) {
  const heads = [...scroller.querySelector("tr").cells], index = hasRowIndex ? heads.shift().getBoundingClientRect().width : 0;
  for (const head of heads) head.style.minWidth = "";
  if (scroller.scrollWidth <= scroller.clientWidth) return;
  const room = scroller.clientWidth - index, widest = Math.max(...heads.map((head) => head.getBoundingClientRect().width));
  for (const head of heads) head.style.minWidth = `${room / Math.max(Math.floor(room / widest), 1)}px`;
  scroller.style.scrollPaddingLeft = `${index}px`;
}

function heatMapOf({ rows, columns }, largest) {
  const map = Object.assign(element("canvas", "heat-map"), { width: columns, height: rows.length });
  const pen = map.getContext("2d"), cell = Math.min(18, 200 / rows.length);
  rows.forEach((row, i) => row.forEach((x, j) => {
    pen.fillStyle = heat(Number(x), largest * 0.6);
    pen.fillRect(j, i, 1, 1);
  }));
  Object.assign(map.style, { width: `${Math.max(cell, 2) * columns}px`, height: `${cell * rows.length}px` });
  map.setAttribute("role", "img");
  map.ariaLabel = "Heat map: blue is positive, and orange negative";
  return map;
}

/** All the elements that the page holds. Beyond two axes, the reader picks the matrix. */
function elementsOf(array, values) {
  const shape = array.held ?? array.shape, leading = shape.slice(0, -2).map(() => 0), shown = element("div", "");
  const largest = values.reduce((most, x) => (Number.isFinite(Number(x)) ? Math.max(most, Math.abs(Number(x))) : most), 0) || 1;
  const show = () => {
    const matrix = matrixOf(array, values, leading), isLarge = sizeOf(shape.slice(-2)) > 16;
    shown.replaceChildren(...(isLarge ? [heatMapOf(matrix, largest)] : []), tableOf(array, matrix, leading, largest));
  };
  const pickers = leading.flatMap((_, axis) => {
    const picker = Object.assign(element("input", ""), { type: "number", min: 0, max: shape[axis] - 1, value: 0 });
    picker.ariaLabel = `Index on axis ${axis}`;
    picker.addEventListener("input", () => {
      leading[axis] = Math.min(Math.max(Math.floor(picker.value) || 0, 0), shape[axis] - 1);
      show();
    });
    return [shape[axis] > 1 ? picker : "0", ", "];
  });
  show();
  return element("div", "", pickers.length > 0 && element("p", "pickers", "[", ...pickers, ":, :]"), shown);
}

function histogramOf({ histogram, statistics }) {
  const tallest = Math.max(...histogram);
  const bars = histogram.map((count) => {
    const bar = Object.assign(element("div", ""), { title: count });
    bar.style.height = count ? `max(1px, ${(100 * count) / tallest}%)` : "0";
    return bar;
  });
  const figures = ["min", "mean", "sd", "max"].map((name, i) => element("span", "", `${name} ${statistics[i]}`));
  return element("div", "", element("div", "histogram", ...bars), element("p", "statistics muted", ...figures));
}

/** `inFull` shows a table of any size at once, and the histogram. */
function arrayView(index, className, { absent = "", inFull = false, isSpoilt = false } = {}) {
  const array = arrays[index], values = valuesOf(array);
  if (!array) return element("p", `muted ${className}`, absent);
  const made = element("div", `array ${className}`), isSmall = values && values.length <= SMALL && !array.held;
  if (array.faults) made.append(element("p", isSpoilt ? "alarm" : "muted", array.faults));
  if (!array.faults && !(isSmall && values.length)) made.append(element("p", "brief", array.brief));
  if (!values) made.append(element("p", "muted", "The elements did not fit in this page. Draw it with a larger max_bytes."));
  if (!values?.length) return made;
  if (array.held) made.append(element("p", "muted", `The first ${array.held.join("×")} of ${array.shape.join("×")}:`));
  if (isSmall || (inFull && sizeOf((array.held ?? array.shape).slice(-2)) <= 1200)) {
    made.append(elementsOf(array, values));
  } else {
    const details = element("details", "", element("summary", "", `Show ${counted(values.length)} values`));
    details.addEventListener("toggle", () => details.append(elementsOf(array, values)), { once: true });
    made.append(details);
  }
  if (inFull && array.histogram) made.append(histogramOf(array));
  return made;
}
