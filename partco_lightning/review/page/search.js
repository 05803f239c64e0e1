// A search that forgives case, accents, spaces and punctuation.
import { get } from "./api.js";
import { $ } from "./dom.js";
import { classOf } from "./store.js";

// Letters that Unicode does not take apart.
const PLAIN = { ø: "o", ł: "l", đ: "d", ð: "d", æ: "ae", œ: "oe", þ: "th", ς: "σ" };
const UNPLAIN = new RegExp(`[${Object.keys(PLAIN).join("")}]`, "g");

let paths = [];
let foldedPaths = null;

export function fold(text) {
  const lower = text.normalize("NFKD").toLowerCase().toUpperCase().toLowerCase(); // ß becomes ss
  return lower.replace(/[\p{M}\p{P}\s]/gu, "").replace(UNPLAIN, (letter) => PLAIN[letter]);
}

export async function loadPaths() {
  paths = await get("api/paths");
  foldedPaths = null;
}

export const pathOf = (row) => paths[row] ?? "";
export const searched = () => fold($("#search").value);

export function matchingClasses(classes, wanted = searched()) {
  return wanted ? classes.filter((c) => fold(c.name).includes(wanted)) : classes;
}

// Those whose file or class matches.
export function matchingRows(rows) {
  const wanted = searched();
  if (!wanted) return rows;
  foldedPaths ??= paths.map(fold);
  const classes = new Set(matchingClasses([...new Set(rows.map(classOf))]).map((c) => c.id));
  return rows.filter((row) => classes.has(classOf(row).id) || foldedPaths[row]?.includes(wanted));
}
