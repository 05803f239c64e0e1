// Starts the page, and shows the screen that the address names.
import { get, post } from "./api.js";
import { $ } from "./dom.js";
import { startFinishing } from "./finish.js";
import { gallery } from "./gallery.js";
import { startKeys } from "./keys.js";
import { startLearning } from "./learn.js";
import { map } from "./map.js";
import { complain, setBanner, showSaved } from "./notices.js";
import { overview } from "./overview.js";
import { questions } from "./questions.js";
import { loadPaths, matchingClasses, searched } from "./search.js";
import { renderSidebar } from "./sidebar.js";
import { announce, attempt, keepFresh, onChange, refresh, store } from "./store.js";
import { viewAt } from "./views.js";

const WARM_UP_AFTER = 1500; // milliseconds, in which the first pictures have the server to themselves
const search = $("#search");
let screen = null;

const address = () => location.hash.slice(1) || "classes";

function route() {
  const view = viewAt(address());
  if (address() !== "all") search.value = ""; // a search leads to the images that match
  screen = view ? gallery : address() === "map" ? map : address() === "questions" ? questions : overview;
  for (const each of [overview, gallery, map, questions]) each.element.hidden = each !== screen;
  screen.open?.(view);
  announce();
  screen.focus();
  $("#sidebar [aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function goTo(wanted) {
  if (address() === wanted) route();
  else location.hash = wanted;
}

function render() {
  if (!screen) return;
  for (const button of document.querySelectorAll("[data-action]")) {
    const title = store[button.dataset.action];
    button.disabled = !title;
    button.title = title ?? "";
  }
  renderSidebar(address());
  screen.render();
}

// Enter opens the first class that matches, and Escape clears the search.
function onSearchKey(event) {
  if (!["Enter", "Escape", "ArrowDown"].includes(event.key) || event.isComposing) return;
  event.preventDefault();
  if (event.key === "Escape") search.value = "";
  if (event.key === "Enter" && searched()) {
    const [first] = matchingClasses(store.classes);
    if (first) return goTo(`class/${first.id}`);
    if (screen !== gallery) return goTo("all");
  }
  render();
  screen.focus();
}

function toggleBrightness() {
  const isOn = document.body.classList.toggle("brightened");
  for (const button of document.querySelectorAll(".brighten")) button.ariaPressed = isOn;
}

function startControls() {
  for (const button of document.querySelectorAll(".brighten")) button.onclick = toggleBrightness;
  for (const button of document.querySelectorAll("[data-action]")) {
    button.onclick = () => {
      (button.closest("dialog") ?? screen).focus(); // the button may be disabled by its own work
      attempt(button.dataset.action);
    };
  }
  for (const button of document.querySelectorAll("[data-close]")) {
    button.onclick = () => button.closest("dialog").close();
  }
  search.oninput = render;
  search.onkeydown = onSearchKey;
  addEventListener("hashchange", route);
  document.addEventListener("visibilitychange", refresh);
  startKeys();
  startLearning(() => goTo("moved"));
}

async function start() {
  const [run] = await Promise.all([get("api/run"), refresh()]);
  document.title = `${run.name} · partco review`;
  $("#run-name").textContent = run.name;
  $("#loading").hidden = true;
  setBanner("missing", run.missingNote);
  showSaved(store.readOnly ? "readOnly" : "saved");
  startControls();
  startFinishing(run);
  onChange(render);
  route();
  keepFresh();
  setTimeout(() => post("api/warm-up").catch(() => {}), WARM_UP_AFTER);
  await loadPaths();
  render();
}

start().catch(complain);
