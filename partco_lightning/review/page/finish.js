// The last dialog: where the decisions are, and how to take them further.
import { post } from "./api.js";
import { $, figures, images } from "./dom.js";
import { complain, whileBusy } from "./notices.js";
import { ASIDE, UNDECIDED, store } from "./store.js";

function summary() {
  const named = store.classes.filter((c) => c.named);
  const labelled = named.reduce((sum, c) => sum + c.accepted, 0);
  const counts = {
    Labelled: images(labelled),
    Undecided: figures(store.totals[UNDECIDED]),
    "Set aside": figures(store.totals[ASIDE]),
    "Classes without a name": figures(store.classes.length - named.length),
  };
  return Object.entries(counts).map(([what, count]) => `${what}: ${count}.`).join(" ");
}

async function exportClasses() {
  const copy = $("#export-copies").checked;
  try {
    const { folder } = await whileBusy("Exporting", () => post("api/export", { copy }));
    $("#exported").textContent = `Exported to ${folder}`;
  } catch (error) {
    complain(error);
  }
}

export function startFinishing({ exportCommand, discoverCommand }) {
  $("#export-command").textContent = exportCommand;
  $("#discover-command").textContent = discoverCommand;
  $("#train-again").hidden = !discoverCommand;
  $("#export").onclick = exportClasses;
  $("#finish").onclick = () => {
    $("#finish-facts").textContent = summary();
    $("#exported").textContent = "";
    $("#finisher").showModal();
  };
}
