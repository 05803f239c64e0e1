// The dialogs that ask for a class, a name or a yes. Each returns a promise of the answer.
import { post } from "./api.js";
import { $, clamp, make, showName, showPictures } from "./dom.js";
import { complain } from "./notices.js";
import { fold, matchingClasses } from "./search.js";
import { store } from "./store.js";

const MOST_CHOICES = 40;

// Shows the dialog. `prepare` gets the function that closes it with an answer; without one it is null.
export function ask(dialog, prepare) {
  return new Promise((resolve) => {
    dialog.onclose = () => dialog.open || resolve(null);
    dialog.showModal();
    prepare((answer) => {
      resolve(answer);
      dialog.close();
    });
  });
}

export function confirm({ title, text, rows, verb }) {
  const dialog = $("#confirm");
  $("h2", dialog).textContent = title;
  $("p", dialog).textContent = text;
  $(".primary span", dialog).textContent = verb;
  showPictures($(".samples", dialog), rows);
  return ask(dialog, (answer) => ($(".primary", dialog).onclick = () => answer(true)));
}

// `save(name, accepts)` says whether the dialog is done. What it throws is shown there.
export function askName({ title, rows, name = "", placeholder, acceptText, onRemove, save }) {
  const dialog = $("#namer");
  const [input, checkbox, problem] = [$("#typed-name"), $("#accept-too input"), $(".problem", dialog)];
  $("h2", dialog).textContent = title;
  showPictures($(".samples", dialog), rows.slice(0, 4));
  Object.assign(input, { value: name, placeholder });
  $("#accept-too span").textContent = acceptText ?? "";
  $("#accept-too").hidden = !acceptText;
  $("#remove-name").hidden = !onRemove;
  checkbox.checked = Boolean(acceptText);
  problem.textContent = "";
  return ask(dialog, (answer) => {
    input.select();
    $("#remove-name").onclick = () => answer(onRemove());
    onSubmit($("form", dialog), problem, async () => {
      if (await save(input.value, checkbox.checked)) answer(true);
    });
  });
}

// One submission at a time, with its error shown in `problem`.
export function onSubmit(form, problem, submit) {
  let isUnderWay = false;
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (isUnderWay) return;
    isUnderWay = true;
    await submit().catch((error) => (problem.textContent = error.message));
    isUnderWay = false;
  };
}

// The answer is a class, or `{ name, createText }` for a new name. Classes near `rows` come first.
export function pickClass({ title, text = "", rows, except, createTexts = [] }) {
  const dialog = $("#picker");
  const [input, list] = [$("input", dialog), $("#choices")];
  let classes = store.classes.filter((c) => c.id !== except);
  let choices, chosen;

  function choose(place) {
    chosen = clamp(place, 0, choices.length - 1);
    [...list.children].forEach((node, index) => (node.ariaSelected = index === chosen));
    list.children[chosen]?.scrollIntoView({ block: "nearest" });
    input.setAttribute("aria-activedescendant", `choice-${chosen}`);
  }

  function showChoices() {
    choices = choicesFor(input.value.trim(), classes, createTexts);
    list.replaceChildren(...choices.map(choiceNode));
    choose(0);
  }

  function putNearestFirst(near) {
    const rank = new Map(near.map((id, place) => [id, place]));
    classes = classes.toSorted((a, b) => (rank.get(a.id) ?? near.length) - (rank.get(b.id) ?? near.length));
  }

  $("h2", dialog).textContent = title;
  $("p", dialog).textContent = text;
  Object.assign(input, { value: "", placeholder: createTexts.length ? "Find a class, or type a new name" : "Find a class" });
  list.replaceChildren();
  const nearest = rows.length ? post("api/near", { rows }) : Promise.resolve([]);
  const listed = nearest.then(putNearestFirst, complain).then(showChoices);
  return ask(dialog, (answer) => {
    input.oninput = () => listed.then(showChoices);
    input.onkeydown = async (event) => {
      if (!["ArrowDown", "ArrowUp", "Enter"].includes(event.key) || event.isComposing) return;
      event.preventDefault();
      await listed;
      if (event.key !== "Enter") choose(chosen + (event.key === "ArrowDown" ? 1 : -1));
      else if (choices.length) answer(choices[chosen]);
    };
    list.onclick = (event) => {
      const place = [...list.children].indexOf(event.target.closest(".choice"));
      if (place >= 0 && event.detail < 2) answer(choices[place]);
    };
  });
}

function choicesFor(typed, classes, createTexts) {
  const wanted = fold(typed);
  const closeness = (c) => (c.name === typed) + (fold(c.name) === wanted) + fold(c.name).startsWith(wanted);
  const matches = matchingClasses(classes, wanted).toSorted((a, b) => closeness(b) - closeness(a));
  const choices = matches.slice(0, MOST_CHOICES);
  const exists = store.classes.some((c) => c.name.toLowerCase() === typed.toLowerCase());
  if (typed && !exists) choices.push(...createTexts.map((createText) => ({ name: typed, createText })));
  return choices;
}

function choiceNode(choice, place) {
  const name = make("span", { className: "name" });
  const node = make("div", { className: "choice", role: "option", id: `choice-${place}` }, name);
  if (choice.createText) {
    node.classList.add("create");
    name.textContent = `${choice.createText} “${choice.name}”`;
  } else {
    showName(name, choice);
    showPictures(node.appendChild(make("span", { className: "samples" })), choice.covers);
  }
  return node;
}
