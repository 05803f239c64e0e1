// The queue: one image at a time, from those whose answers would teach most.
import { get } from "./api.js";
import { pickClass } from "./dialogs.js";
import { $, make, onSingleClick, reconcile, setText, showName, showPictures } from "./dom.js";
import { complain } from "./notices.js";
import { UNDECIDED, attempt, classOf, store } from "./store.js";
import { openViewer } from "./viewer.js";

const element = $("#questions");
const skipped = new Set();
let batch = null; // null while it is fetched
let asked; // the row on show

export const questions = { element, open, render, focus: () => element.focus() };

async function open() {
  batch = null;
  render();
  try {
    const rows = await get(`api/questions?skipped=${skipped.size}`);
    batch = rows.filter((row) => !skipped.has(row));
  } catch (error) {
    batch = [];
    complain(error);
  }
  render();
}

// The question is the batch's first undecided image, so an undo brings the last one back.
const nextRow = () => batch?.find((row) => store.statusOf[row] === UNDECIDED && !skipped.has(row));

async function render() {
  const row = nextRow();
  if (row !== asked) asked = undefined; // no key may answer for an image that is not on show
  if (row === undefined) return renderPause();
  const facts = await get(`images/${row}/facts`).catch(complain);
  if (!facts || row !== nextRow()) return;
  asked = row;
  $("#question").hidden = false;
  $("#no-question").hidden = true;
  const progress = `Question ${batch.indexOf(row) + 1} of ${batch.length}.`;
  setText($("#question-progress"), `${progress} These answers teach Learn the most.`);
  showPictures($("#asked"), [row], { size: "original", whole: true });
  $("#asked").title = facts.path;
  const candidates = facts.candidates.filter((id) => store.byId.has(id));
  const numbered = candidates.map((id, place) => ({ ...store.byId.get(id), key: place + 1 }));
  reconcile($("#candidates"), numbered, candidateButton, paintCandidate);
}

function renderPause() {
  let text = "That was the last of these. Press Learn to sort again from your answers.";
  if (batch === null) text = "Choosing the images whose answers would teach most…";
  else if (!batch.length) text = store.totals[UNDECIDED] ? "You skipped all the rest." : "Every image is decided.";
  setText($("#no-question p"), text);
  setText($("#question-progress"), "");
  $("#question").hidden = true;
  $("#no-question").hidden = false;
  $("#more-questions").hidden = batch === null || !store.totals[UNDECIDED];
}

function candidateButton({ id }) {
  const title = make("span", { className: "title" }, make("kbd"), make("span", { className: "name" }), make("small"));
  const onclick = answering((row) => attempt("move", { rows: [row], target: id }));
  return make("button", { className: "candidate", onclick }, title, make("span", { className: "samples" }));
}

function paintCandidate(node, c) {
  node.dataset.key = c.key;
  setText($("kbd", node), String(c.key));
  showName($(".name", node), c);
  setText($("small", node), c.id === store.classOf[asked] ? "the model's guess" : "");
  showPictures($(".samples", node), c.covers.filter((row) => row !== asked));
}

function answering(answer) {
  return onSingleClick(async () => {
    const row = asked;
    if (row === undefined) return;
    asked = undefined;
    element.focus();
    await answer(row);
    render();
  });
}

async function pickAnswer(row) {
  const own = classOf(row);
  const alone = "Call only this image";
  const withItsClass = `Call it and its class, ${own.name},`;
  const createTexts = own.named || own.accepted ? [alone] : [withItsClass, alone];
  const choice = await pickClass({ title: "This image is", rows: [row], createTexts });
  if (choice?.createText === alone) await attempt("make-class", { rows: [row], name: choice.name });
  else if (choice?.createText) await attempt("answer", { row, name: choice.name });
  else if (choice) await attempt("move", { rows: [row], target: choice.id });
}

$("#other-answer").onclick = answering(pickAnswer);
$("#aside-answer").onclick = answering((row) => attempt("set-aside", { rows: [row] }));
$("#skip").onclick = answering((row) => skipped.add(row));
$("#asked").onclick = () => asked === undefined || openViewer([asked], 0);
$("#more-questions").onclick = () => {
  if (!batch.length) skipped.clear();
  open();
};
