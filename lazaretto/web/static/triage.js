// Acting on entries of the quarantine: on one, on those that are selected, or on a group. And notes.
import { bodyOf, show, showNext } from "./lazaretto.js";
import { fetchAgain } from "./live.js";
import { post } from "./requests.js";

const DONE = {
  retry: "Retried",
  skip: "Skipped",
  patch: "Patched",
  supply: "Supplied the output of",
  accept: "Accepted the change of",
  restart: "Restarted",
  dismiss: "Dismissed",
  cancel: "Cancelled the job at",
};
// These take a whole job or stage, however many of its entries are selected.
const ONCE_A_JOB = ["cancel", "restart"];
const REFUSALS_SHOWN = 5;
const ACTIONS = { entry: actOnEntry, selected: actOnSelected, group: actOnGroup, note: keepNote };

document.addEventListener("click", async ({ target }) => {
  if (target.closest("[data-include]")) return includeNewcomers(target.closest("[data-group]"));
  const button = target.closest("[data-act]");
  if (!button || button.ariaDisabled === "true") return;
  const controls = button.closest("[data-controls]");
  const report = (text, kind) => {
    const outcome = controls.querySelector("[data-outcome]");
    show(outcome, text, kind);
    outcome.scrollIntoView({ block: "nearest" });
  };
  // Not `disabled`, which would take the focus away.
  button.ariaDisabled = "true";
  try {
    await ACTIONS[button.dataset.act](button, bodyOf(button, controls), report);
  } catch (error) {
    report(error.message, "danger");
  }
  button.ariaDisabled = null;
});

async function actOnEntry(button, body, report) {
  const { verb, url, confirm: question } = button.dataset;
  if (question && !body.dry_run && !confirm(question)) return;
  // A refresh may take the entry off the page before the answer is here.
  const { place } = button.closest("[data-place]").dataset;
  const next = pageAfter(verb);
  const [result] = await post(url, body);
  let said = `${DONE[verb]} ${place}.`;
  if (body.dry_run) said = `Dry run: this ${verb} of ${place} is allowed. Nothing was changed.`;
  else if (result.state === "running") said = `Requested: ${verb} ${place}. Its worker will carry it out.`;
  const lines = [said, ...result.changes.map((each) => `${each.field}: ${each.before} → ${each.after}`)];
  if (verb === "patch" && !result.changes.length) lines.push("The input is the same as before.");
  if (["patch", "supply"].includes(verb) && !result.checked) lines.push("The value could not be checked from here. Its worker will check it.");
  const text = [...lines, result.warning].filter(Boolean).join("\n");
  if (body.dry_run) report(text, "info");
  else await goOn(next, text, result.warning ? "warning" : "success");
}

async function actOnSelected(button, body, report) {
  const { verb, url } = button.dataset;
  const rows = selectedFor(verb);
  const chosen = ONCE_A_JOB.includes(verb) ? onePerJob(rows) : rows;
  const things = ONCE_A_JOB.includes(verb) ? ["job", "jobs"] : ["entry", "entries"];
  if (!body.dry_run && !confirm(`This will ${verb} ${chosen.length} ${things[+(chosen.length !== 1)]}.`)) return;
  const tokens = Object.fromEntries(chosen.map(({ dataset }) => [dataset.token, JSON.parse(dataset.job)]));
  const leavesThisEntry = ONCE_A_JOB.includes(verb) || rows.some((row) => row.ariaCurrent === "true");
  const next = leavesThisEntry && pageAfter(verb);
  await actOnMany(verb, url, { ...body, tokens }, report, next);
}

async function actOnGroup(button, body, report) {
  const { verb, url } = button.dataset;
  const seen = JSON.parse(button.closest("[data-group]").querySelector("[data-seen]").dataset.seen);
  // The server names those that are meant, so that the action takes no others.
  const [preview] = await post(url, { ...body, ...seen, preview: true });
  if (!preview.count) return report("None of those that this page showed can take that action now.", "info");
  if (!body.dry_run && !confirm(preview.question)) return;
  await actOnMany(verb, url, { ...body, ...preview.body }, report);
}

async function actOnMany(verb, url, body, report, next) {
  const results = await post(url, body);
  const refusals = results.filter((each) => each.refused).map((each) => each.refused);
  const pending = results.filter((each) => each.state === "running").length;
  const accepted = results.length - refusals.length;
  const name = verb[0].toUpperCase() + verb.slice(1);
  const waiting = pending ? `${pending} requested of running jobs, ` : "";
  const counts = body.dry_run ? `Dry run: ${accepted} would be changed, ` : `${name}: ${accepted - pending} done, ${waiting}`;
  const reasons = [...new Set(refusals)];
  const more = reasons.length > REFUSALS_SHOWN ? [`And ${reasons.length - REFUSALS_SHOWN} more reasons.`] : [];
  const text = [`${counts}${refusals.length} refused.`, ...reasons.slice(0, REFUSALS_SHOWN), ...more].join("\n");
  if (body.dry_run) report(text, refusals.length ? "warning" : "info");
  else await goOn(next || location.pathname + location.search, text, refusals.length ? "warning" : "success");
}

// Where an entry's page leads, once that entry has been dealt with.
function pageAfter(verb) {
  return document.getElementById("release")?.dataset[verb === "cancel" ? "jobPage" : "next"];
}

// Never settles, so that the button cannot be pressed again while the next page loads.
function goOn(url, text, kind) {
  showNext(text, kind);
  location.assign(url);
  return new Promise(() => {});
}

async function keepNote(button, body, report) {
  const controls = button.closest("[data-controls]");
  await post(button.dataset.url, body);
  controls.querySelector("textarea").value = "";
  report("The note is kept.", "success");
  // Loading the page again would lose what has been typed elsewhere on it.
  const fresh = await fetchAgain().catch(() => null);
  const notes = controls.querySelector("[data-notes]");
  const now = fresh?.getElementById(notes.id);
  if (now) notes.replaceChildren(...now.childNodes);
}

// ---- The selection. A row is only ever selected by hand, and its token never changes.

const boxes = () => [...document.querySelectorAll("[data-token] input")];
const selectedRows = () => boxes().filter((box) => box.checked).map((box) => box.closest("[data-token]"));
const selectedFor = (verb) => selectedRows().filter((row) => row.dataset.verbs.split(" ").includes(verb));
const onePerJob = (rows) => [...new Map(rows.map((row) => [row.dataset.job, row])).values()];

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-select-all]")) for (const box of boxes()) box.checked = target.checked;
  showSelection();
});

function showSelection() {
  const bar = document.getElementById("selection");
  if (!bar) return;
  const count = selectedRows().length;
  const all = document.querySelector("[data-select-all]");
  all.checked = count > 0 && count === boxes().length;
  all.indeterminate = count > 0 && !all.checked;
  bar.hidden = !count;
  setText(bar.querySelector("[data-count]"), `${count} selected`);
  for (const button of bar.querySelectorAll("[data-act]")) {
    const { verb, name } = button.dataset;
    const suited = selectedFor(verb).length;
    button.hidden = !suited;
    setText(button, suited === count ? `${name} selected` : `${name} ${suited} of the selected`);
  }
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// ---- A group's buttons keep to the entries that it had when it first appeared on this page.

function showNewcomers() {
  for (const notice of document.querySelectorAll("[data-seen]")) {
    const seen = JSON.parse(notice.dataset.seen);
    const now = JSON.parse(notice.closest("[data-group]").dataset.group);
    notice.hidden = now.until <= seen.until && now.count <= seen.count;
  }
}

function includeNewcomers(group) {
  group.querySelector("[data-seen]").dataset.seen = group.dataset.group;
  showNewcomers();
  group.querySelector("[data-act]").focus();
}

document.addEventListener("lazaretto:refreshed", () => {
  showSelection();
  showNewcomers();
});

// Rows may have been ticked while this script was on its way.
showSelection();

// A page that Back brings out of the browser's memory shows an entry that may have been released.
addEventListener("pageshow", (event) => event.persisted && location.reload());

const current = document.querySelector(".lz-others [aria-current]");
if (current) current.parentElement.scrollTop = current.offsetTop - current.parentElement.clientHeight / 2 + current.clientHeight / 2;
