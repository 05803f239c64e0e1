// The collection as dots on a canvas, with each class's name at its most typical image.
import { get } from "./api.js";
import { $, clamp, make, picture, reconcile, setText } from "./dom.js";
import { matchingClasses } from "./search.js";
import { ASIDE, classOf, membersOf, store } from "./store.js";
import { openViewer } from "./viewer.js";
import { Zoom } from "./zoom.js";

const SIDE = 10_000; // of the square in which the server gives places
const [MARGIN_ACROSS, MARGIN_DOWN] = [56, 44];
const REACH = 12; // pixels from the pointer to a dot
const NAME_HEIGHT = 24;

const element = $("#map");
const stage = $("#map-stage");
const canvas = $("canvas", stage);
const hover = $("#map-hover");
const zoom = new Zoom(element, stage, drawSoon);
let places = null; // x and y of each row in turn
let loading = null;
let frame = 0;

export const map = { element, render, focus: () => element.focus() };

const colour = (id) => `hsl(${(id * 137.508) % 360} 62% ${44 + (id % 3) * 8}%)`;

async function render() {
  try {
    places = await (loading ??= get("api/map"));
  } catch (error) {
    loading = null;
    return setText($(".empty", stage), error.message);
  }
  $(".empty", stage).hidden = true;
  drawSoon();
}

function drawSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => places && !element.hidden && draw());
}

// Gives the function from a row to its point on the stage.
function projection() {
  const across = (stage.clientWidth - 2 * MARGIN_ACROSS) / SIDE;
  const down = (stage.clientHeight - 2 * MARGIN_DOWN) / SIDE;
  return (row) => [
    zoom.x + zoom.scale * (MARGIN_ACROSS + across * places[2 * row]),
    zoom.y + zoom.scale * (MARGIN_DOWN + down * places[2 * row + 1]),
  ];
}

function draw() {
  const [pointOf, found] = [projection(), matchingClasses(store.classes)];
  canvas.width = stage.clientWidth * devicePixelRatio;
  canvas.height = stage.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const radius = clamp((150 * Math.sqrt(zoom.scale)) / Math.sqrt(store.classOf.length), 0.8, 6);
  const members = new Map(store.classes.map((c) => [c, []]));
  store.statusOf.forEach((status, row) => status === ASIDE || members.get(classOf(row)).push(row));
  const isFound = new Set(found);
  for (const [c, rows] of members) {
    Object.assign(pen, { fillStyle: colour(c.id), globalAlpha: isFound.has(c) ? 0.85 : 0.1 });
    for (const row of rows) drawDot(pen, pointOf(row), radius);
  }
  reconcile($("#map-names"), namesThatFit(found, pointOf), nameLink, paintName);
}

function drawDot(pen, [x, y], radius) {
  if (radius < 2) return pen.fillRect(x - radius, y - radius, 2 * radius, 2 * radius);
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  pen.fill();
}

// Where two would overlap, the larger class wins. Zooming or a search shows the other.
function namesThatFit(classes, pointOf) {
  const [placed, { clientWidth, clientHeight }] = [[], stage];
  for (const c of classes.filter((each) => each.size).sort((a, b) => b.size - a.size)) {
    const [across, y] = pointOf(c.covers[0]);
    if (across < 0 || across > clientWidth || y < 0 || y > clientHeight) continue;
    const half = Math.min(90, 12 + 3.8 * c.name.length);
    const x = clamp(across, half, clientWidth - half);
    const overlaps = (other) => Math.abs(other.x - x) < other.half + half && Math.abs(other.y - y) < NAME_HEIGHT;
    if (!placed.some(overlaps)) placed.push({ id: c.id, name: c.name, x, y, half });
  }
  return placed;
}

const nameLink = ({ id }) => make("a", { className: "name", href: `#class/${id}`, draggable: false });

function paintName(node, { id, name, x, y }) {
  setText(node, name);
  Object.assign(node.style, { left: `${x}px`, top: `${y}px`, borderColor: colour(id) });
}

function rowAt(event) {
  const [[x, y], pointOf] = [zoom.pointOf(event), projection()];
  let [nearest, least] = [undefined, REACH];
  for (let row = 0; places && row < store.statusOf.length; row++) {
    const [across, down] = pointOf(row);
    const distance = Math.abs(across - x) + Math.abs(down - y);
    if (distance < least && store.statusOf[row] !== ASIDE) [nearest, least] = [row, distance];
  }
  return nearest;
}

canvas.onpointermove = (event) => {
  const row = event.buttons ? undefined : rowAt(event);
  hover.hidden = row === undefined;
  if (hover.hidden) return;
  const [x, y] = zoom.pointOf(event);
  const caption = make("figcaption", { className: "name" }, classOf(row).name);
  hover.replaceChildren(picture(row), caption);
  hover.style.left = `${x + 190 > stage.clientWidth ? x - 184 : x + 14}px`;
  hover.style.top = `${Math.min(y + 14, stage.clientHeight - 170)}px`;
};
canvas.onpointerleave = () => (hover.hidden = true);
canvas.onclick = (event) => {
  const row = zoom.wasDragged ? undefined : rowAt(event);
  if (row === undefined) return;
  const classmates = membersOf(store.classOf[row]);
  openViewer(classmates, classmates.indexOf(row));
};
new ResizeObserver(drawSoon).observe(stage);
