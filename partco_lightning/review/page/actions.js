// What a person can do with images and classes. Each action's promise tells whether it was saved.
import { askName, confirm, pickClass } from "./dialogs.js";
import { fillFrom, images, onSingleClick } from "./dom.js";
import { ACCEPTED, ASIDE, UNDECIDED, attempt, decide, membersOf, store } from "./store.js";

const IMAGE_ACTIONS = {
  accept: { needs: [UNDECIDED], act: (rows) => attempt("accept", { rows }) },
  withdraw: { needs: [ACCEPTED], act: (rows) => attempt("withdraw", { rows }) },
  move: { needs: [UNDECIDED, ACCEPTED, ASIDE], act: move },
  makeClass: { needs: [UNDECIDED, ACCEPTED, ASIDE], act: makeClass },
  setAside: { needs: [UNDECIDED, ACCEPTED], act: (rows) => attempt("set-aside", { rows }) },
  putBack: { needs: [ASIDE], act: (rows) => attempt("put-back", { rows }) },
};

// The buttons that act on the images that `targets()` gives.
export class ImageTools {
  constructor(element, targets, afterSaving) {
    fillFrom("#image-tools", element);
    this.buttons = [...element.children];
    this.targets = targets;
    for (const button of this.buttons) {
      button.onclick = onSingleClick(async () => {
        const rows = targets();
        if (await IMAGE_ACTIONS[button.dataset.do].act(rows)) afterSaving(rows, button.dataset.do);
      });
    }
  }

  update() {
    const present = new Set(this.targets().map((row) => store.statusOf[row]));
    for (const button of this.buttons) {
      const action = button.dataset.do;
      button.disabled = !IMAGE_ACTIONS[action].needs.some((status) => present.has(status));
      button.hidden = action === (present.has(ASIDE) ? "setAside" : "putBack");
    }
  }
}

async function move(rows) {
  const [first] = rows;
  const isOfOneClass = rows.every((row) => store.classOf[row] === store.classOf[first]);
  const choice = await pickClass({
    title: `Move ${images(rows.length)} to`,
    rows,
    except: isOfOneClass && store.statusOf[first] !== ASIDE ? store.classOf[first] : undefined,
    createTexts: ["Make a class"],
  });
  if (!choice) return false;
  if (choice.createText) return attempt("make-class", { rows, name: choice.name });
  return attempt("move", { rows, target: choice.id });
}

// Makes a decision that gives a name. If a class has that name, `instead` gets that class.
async function decideName(action, fields, instead) {
  try {
    await decide(action, fields);
    return true;
  } catch (error) {
    if (!store.byId.has(error.owner)) throw error;
    return instead(store.byId.get(error.owner));
  }
}

const confirmJoining = (owner, text, verb) =>
  confirm({ title: `There is a class “${owner.name}” already`, text, rows: owner.covers, verb });

function makeClass(rows) {
  async function moveInstead(owner) {
    const agrees = await confirmJoining(owner, `Move ${images(rows.length)} there?`, "Move");
    return agrees && attempt("move", { rows, target: owner.id });
  }
  return askName({
    title: `Make a class of ${images(rows.length)}`,
    rows,
    placeholder: "Its name (optional)",
    save: (name) => decideName("make-class", { rows, name }, moveInstead),
  });
}

export function nameClass(id) {
  const own = store.byId.get(id);
  async function mergeInstead(owner) {
    const accepted = acceptedByMerging(own, owner);
    const note = accepted ? ` That accepts ${images(accepted)}.` : "";
    const agrees = await confirmJoining(owner, `Merge “${own.name}” into it?${note}`, "Merge");
    return agrees && merge(own, owner);
  }
  const hasUndecided = own.accepted < own.size;
  return askName({
    title: own.named ? `Rename “${own.name}”` : "What is this class?",
    rows: own.covers,
    name: own.named ? own.name : "",
    placeholder: "Its name",
    acceptText: !own.named && hasUndecided ? `Accept its ${images(own.size)} as labels` : null,
    onRemove: own.named ? () => attempt("remove-name", { id }) : null,
    save: (name, accept) => decideName("name", { id, name, accept }, mergeInstead),
  });
}

export async function mergeClass(id) {
  const own = store.byId.get(id);
  const text = "Merging accepts the images of a class that has no name, or no accepted image.";
  const target = await pickClass({ title: `Merge “${own.name}” with`, text, rows: membersOf(id), except: id });
  return target !== null && merge(own, target);
}

function acceptedByMerging(...classes) {
  const vouchedFor = classes.filter((c) => !c.named || !c.accepted);
  return vouchedFor.reduce((sum, c) => sum + c.size - c.accepted, 0);
}

async function merge(own, target) {
  const isSaved = await attempt("merge", { id: own.id, target: target.id });
  const isOnShow = location.hash === `#class/${own.id}`;
  if (isSaved && isOnShow && !store.byId.has(own.id)) location.hash = `class/${target.id}`;
  return isSaved;
}
