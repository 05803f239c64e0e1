const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const review = new Review(data);
const CLASSES_AT_ONCE = 60;
const IMAGES_AT_ONCE = 120;
const opened = new Map(); // class id to the number of its images on show
let classesShown = CLASSES_AT_ONCE;

// Users' text only ever becomes text nodes and properties, never markup.
function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function picture(image) {
  const jpeg = data.thumbnails[image];
  const path = data.paths[image];
  if (!jpeg) return make("span", { className: "no-picture" }, path.split("/").pop());
  return make("img", { src: `data:image/jpeg;base64,${jpeg}`, alt: path, loading: "lazy" });
}

function change(...edit) {
  review.edit(edit);
  render();
}

function choose({ title, preview, verb, choices, selected, then }) {
  const dialog = $("#chooser");
  const select = dialog.querySelector("select");
  dialog.querySelector("h3").textContent = title;
  dialog.querySelector(".preview").replaceChildren(...preview);
  dialog.querySelector(".primary").textContent = verb;
  select.replaceChildren(...choices.map((c) => new Option(c.name, c.id, false, c.id === selected)));
  dialog.querySelector("form").onsubmit = (event) => {
    if (event.submitter.value === "ok") then(Number(select.value));
  };
  dialog.showModal();
}

const byName = () => review.living.sort((a, b) => a.name.localeCompare(b.name));

function tile(image) {
  const note = review.labelled[image] ? "labelled" : `${Math.round(data.confidence[image] / 10)}%`;
  const onclick = () =>
    choose({
      title: data.paths[image],
      preview: [picture(image)],
      verb: "Move",
      choices: [{ id: -1, name: "(no class: sort it again)" }, ...byName()],
      selected: review.clusters[image],
      then: (to) => change("move", image, to),
    });
  const properties = { className: "tile", title: data.paths[image], onclick };
  return make("button", properties, picture(image), make("small", {}, note));
}

function strip(title, images) {
  const tiles = make("div", { className: "tiles" }, ...images.map(tile));
  return make("div", { className: "strip" }, make("h4", {}, title), tiles);
}

function card(c) {
  const typical = [...c.members].sort((a, b) => data.typicality[b] - data.typicality[a]);
  const doubtful = c.members.filter((image) => !review.labelled[image]);
  doubtful.sort((a, b) => data.confidence[a] - data.confidence[b]);
  const nearest = c.nearest === null || c.known ? undefined : review.resolve(c.nearest);
  const name = make("input", { value: c.name, className: "name", ariaLabel: "Name of the class" });
  name.onchange = () => {
    const typed = name.value.trim().normalize().replace(/\s+/g, " ");
    if (typed) change("name", c.id, typed);
    else name.value = c.name;
  };
  const merge = make("button", { className: "merge", disabled: review.living.length < 2 }, "Merge");
  merge.onclick = () =>
    choose({
      title: `Merge ${c.name} into`,
      preview: typical.slice(0, 3).map(picture),
      verb: "Merge",
      choices: byName().filter((other) => other.id !== c.id),
      selected: nearest?.id,
      then: (into) => change("merge", c.id, into),
    });
  const shown = opened.get(c.id) ?? 0;
  const all = shown >= c.members.length;
  const open = make("button", { className: "open" }, !shown ? "Show all" : all ? "Show fewer" : "Show more");
  open.onclick = () => {
    opened.set(c.id, all ? 0 : shown + IMAGES_AT_ONCE);
    render();
  };
  const kind = c.known ? "known" : c.accepted ? "accepted" : "new";
  const facts = [count(c.members.length, "image")];
  if (c.known) facts.push(`${c.members.length - doubtful.length} labelled`);
  if (nearest && nearest !== c) facts.push(`nearest known class: ${nearest.name}`);
  const head = make(
    "div",
    { className: "head" },
    make("span", { className: "dot", style: `background: ${colour(c.id)}` }),
    name,
    make("span", { className: `badge ${kind}` }, kind),
    make("span", { className: "facts" }, facts.join(" · ")),
    merge,
    open,
  );
  const rest = typical.filter((image) => review.labelled[image]);
  const strips = shown
    ? [strip("From the least certain", [...doubtful, ...rest].slice(0, shown))]
    : [strip("Typical", typical.slice(0, data.shown)), strip("Least certain", doubtful.slice(0, data.shown))];
  const body = make("div", { className: shown ? "whole" : "ends" }, ...strips);
  return make("article", { id: `class-${c.id}` }, head, ...(c.members.length ? [body] : []));
}

// In the run's own order, so that a class stays where it is while it is edited.
const firstSizes = data.classes.map(() => 0);
for (const id of data.clusters) firstSizes[id] += 1;

function listed() {
  const [text, kind] = [$("#search").value.toLowerCase(), $("#kind").value];
  const known = (c) => data.classes[c.id].known;
  return review.living
    .filter((c) => c.name.toLowerCase().includes(text) && kind !== (c.known ? "new" : "known"))
    .sort((a, b) => known(a) - known(b) || firstSizes[b.id] - firstSizes[a.id]);
}

function render() {
  const classes = listed();
  $("#classes").replaceChildren(...classes.slice(0, classesShown).map(card));
  $("#more").hidden = classes.length <= classesShown;
  $("#status").textContent = review.edits.length ? count(review.edits.length, "change") : "";
  $("#undo").disabled = !review.edits.length;
  map.draw();
}

function goTo(image) {
  const id = review.clusters[image];
  [$("#search").value, $("#kind").value] = ["", "all"];
  classesShown = Math.max(classesShown, listed().findIndex((c) => c.id === id) + 1);
  render();
  $(`#class-${id}`)?.scrollIntoView({ block: "center" });
}

const describe = (image) => [picture(image), review.classes[review.clusters[image]]?.name ?? "no class"];
const map = new CollectionMap($("#map"), review, describe, goTo);
$("#search").oninput = $("#kind").onchange = render;
$("#more").onclick = () => {
  classesShown += CLASSES_AT_ONCE;
  render();
};
$("#undo").onclick = () => {
  review.undo();
  render();
};
$("#save").onclick = () => {
  const href = URL.createObjectURL(new Blob([review.csv()], { type: "text/csv" }));
  make("a", { href, download: "labels.csv" }).click();
};
render();
