// The dialog that divides a class in two, starting from the model's suggestion.
import { get } from "./api.js";
import { ask, onSubmit } from "./dialogs.js";
import { $, images, setText } from "./dom.js";
import { Grid } from "./grid.js";
import { complain, whileBusy } from "./notices.js";
import { pathOf } from "./search.js";
import { ACCEPTED, decide, store } from "./store.js";

const dialog = $("#splitter");
const staying = half($("#staying"), () => sendAcross(staying, leaving));
const leaving = half($("#leaving"), () => sendAcross(leaving, staying));
let className;

function half(element, send) {
  return new Grid(element, {
    tileWidth: innerWidth < 760 ? 100 : 140,
    paint(tile, row) {
      tile.title = pathOf(row);
      setText($(".note", tile), store.statusOf[row] === ACCEPTED ? "✓ accepted" : "");
      $(".note", tile).classList.add("accepted");
    },
    onClick: (event) => event.detail < 2 && send(),
    onKey(event) {
      if (event.key !== " ") return;
      event.preventDefault();
      send();
    },
  });
}

function sendAcross(from, to) {
  const row = from.current;
  if (row === undefined) return;
  from.show(from.rows.filter((other) => other !== row));
  to.show([row, ...to.rows]);
  showCounts();
}

function showCounts() {
  const [first, second] = dialog.querySelectorAll("h3");
  first.textContent = `${className} keeps ${images(staying.rows.length)}`;
  second.textContent = `The new class gets ${images(leaving.rows.length)}`;
  $(".primary", dialog).disabled = !staying.rows.length || !leaving.rows.length;
}

export async function splitClass(id) {
  className = store.byId.get(id).name;
  let division;
  try {
    division = await whileBusy("Looking for a division", () => get(`api/classes/${id}/division`));
  } catch (error) {
    return complain(error);
  }
  const [input, problem] = [$("input", dialog), $(".problem", dialog)];
  $("h2", dialog).textContent = `Split “${className}”`;
  input.value = problem.textContent = "";
  return ask(dialog, (answer) => {
    for (const [grid, rows] of [[staying, division.staying], [leaving, division.leaving]]) {
      grid.reset();
      grid.show(rows);
    }
    showCounts();
    onSubmit($("form", dialog), problem, async () => {
      await decide("split", { id, rows: leaving.rows, name: input.value });
      answer(true);
    });
  });
}
