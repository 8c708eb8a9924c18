// The buttons of every page.
//
// A button with `data-post` is an action. The server plans it, the user confirms the plan if the
// server wants that, and the server carries out just what it planned. The page's one reason and
// one "Dry run" go with every action.
import { refresh } from "./live.js";
import { post, showLocalTimes } from "./requests.js";

// In sessionStorage: what an action did, for the page that it leads to.
const LAST_OUTCOME = "lazaretto-outcome";
const REFUSALS_SHOWN = 5;
// A job that is not in this state after the action has only been asked.
const STATE_AFTER = { pause: "paused", cancel: "cancelled" };

const reason = document.getElementById("reason");
const dryRun = document.getElementById("dry-run");
const selection = document.getElementById("selection");
const outcome = document.getElementById("outcome");

// ---- Acting

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("[data-post]");
  if (!button || button.ariaDisabled === "true") return;
  // Not `disabled`, which would take the focus away.
  button.ariaDisabled = "true";
  try {
    await act(button);
  } catch (error) {
    show(error.message, "danger");
  }
  button.ariaDisabled = null;
});

async function act(button) {
  const fields = [...(button.closest("[data-fields]")?.querySelectorAll("[name]") ?? [])];
  if (!fields.every((field) => field.reportValidity())) return;
  // All is read before the first request, since a refresh may change the page meanwhile.
  const url = button.dataset.post;
  const verb = url.split("/").pop();
  const rows = selection?.contains(button) ? selectedFor(verb) : null;
  const next = pageAfter(verb, button, rows);
  const body = { ...bodyOf(button, fields), ...(rows && naming(rows)), reason: reason.value, dry_run: dryRun.checked };

  // A note changes no job, so it has no plan.
  const [plan] = verb === "note" ? [{ count: 1 }] : await post(url, { ...body, preview: true });
  if (!plan.count) return show(plan.question, "info");
  if (plan.must_confirm && !body.dry_run && !confirm(plan.question)) return;
  const results = await post(url, { ...body, ...plan.body });

  const needsCare = results.some((each) => each.refused || each.warning || each.left?.length);
  if (body.dry_run) return show(describeDryRun(plan, results), needsCare ? "warning" : "info");
  const said = [describe(verb, results), needsCare ? "warning" : "success"];
  if (next) return goTo(next, said);
  if (reason.value === body.reason) reason.value = "";
  for (const field of fields) field.value = "";
  for (const row of rows ?? []) row.querySelector("input").checked = false;
  showSelection();
  show(...said);
  await refresh({ evenIfStill: true });
}

// What a button sends: its `data-body`, the fields beside it, and what the page has shown of its group.
function bodyOf(button, fields) {
  const seen = button.closest("[data-group]")?.querySelector("[data-seen]").dataset.seen;
  const body = { ...JSON.parse(button.closest("[data-body]")?.dataset.body ?? "{}"), ...JSON.parse(seen ?? "{}") };
  for (const field of fields) if (field.value) body[field.name] = field.value;
  if (button.dataset.json) {
    const text = document.getElementById("value").value;
    try {
      JSON.parse(text);
    } catch {
      throw new Error('That is not JSON. Put text in double quotes, as in "Bern" or {"city": "Bern"}.');
    }
    // Sent as it was typed, because a large integer would not survive JavaScript.
    body.raw = `"${button.dataset.json}":${text},`;
  }
  return body;
}

// Where an entry's page leads, if this action deals with its entry.
function pageAfter(verb, button, rows) {
  const release = document.getElementById("release");
  const takesEntry = rows ? ["cancel", "restart"].includes(verb) || rows.some((row) => row.ariaCurrent) : release?.contains(button);
  return takesEntry && release?.dataset[verb === "cancel" ? "jobPage" : "next"];
}

// Never settles, so that the button cannot be pressed again while the next page loads.
function goTo(url, said) {
  sessionStorage.setItem(LAST_OUTCOME, JSON.stringify(said));
  location.assign(url);
  return new Promise(() => {});
}

// ---- Saying what came of it

function describe(verb, results) {
  const [first] = results;
  if (verb === "note") return "The note is kept.";
  // The route of one job answers with the job, which has no `action`.
  if (!first.action) return first.state === (STATE_AFTER[verb] ?? first.state) ? "Recorded." : "Requested. The job goes on until its worker carries that out.";
  const summary = results.length === 1 && !first.refused ? first.message : tally(verb, results);
  return lines(summary, ...details(results), ...first.left, first.warning);
}

// The plan's question already has the warnings, and what is left out.
function describeDryRun(plan, results) {
  const isUnchecked = results.some((each) => ["patch", "supply"].includes(each.action) && !each.checked);
  return lines("Dry run: nothing was changed.", plan.question, ...details(results), isUnchecked && "The value could not be checked from here.");
}

function tally(verb, results) {
  const accepted = results.filter((each) => !each.refused);
  const requested = accepted.filter((each) => each.state === "running" && verb !== "resume").length;
  const waiting = requested ? `${requested} requested of running jobs, ` : "";
  return `${verb[0].toUpperCase()}${verb.slice(1)}: ${accepted.length - requested} done, ${waiting}${results.length - accepted.length} refused.`;
}

// Why some were refused, and what a patch changes.
function details(results) {
  const [{ action, changes }] = results;
  const refusals = [...new Set(results.map((each) => each.refused).filter(Boolean))];
  return [
    ...refusals.slice(0, REFUSALS_SHOWN),
    refusals.length > REFUSALS_SHOWN && `And ${refusals.length - REFUSALS_SHOWN} more reasons.`,
    ...(changes ?? []).map((each) => `${each.field}: ${each.before} → ${each.after}`),
    action === "patch" && !changes.length && "The input is the same as before.",
  ];
}

const lines = (...texts) => texts.filter(Boolean).join("\n");

function show(text, kind) {
  outcome.textContent = text;
  outcome.parentElement.className = `alert alert-dismissible alert-${kind}`;
}

document.getElementById("close-outcome").addEventListener("click", () => (outcome.parentElement.className = "d-none"));

// ---- The selection. A row is only ever selected by hand, and no selected row means none.

const boxes = () => [...document.querySelectorAll("[data-verbs] input")];
const selectedRows = () => boxes().filter((box) => box.checked).map((box) => box.closest("[data-verbs]"));
const selectedFor = (verb) => selectedRows().filter((row) => row.dataset.verbs.split(" ").includes(verb));

// The part of a request that names these rows.
function naming(rows) {
  const jobOf = (row) => JSON.parse(row.dataset.job);
  if (selection.dataset.of === "jobs") return { ids: rows.map(jobOf) };
  return { tokens: Object.fromEntries(rows.map((row) => [row.dataset.token, jobOf(row)])) };
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-select-all]")) for (const box of boxes()) box.checked = target.checked;
  showSelection();
});

function showSelection() {
  if (!selection) return;
  const count = selectedRows().length;
  for (const all of document.querySelectorAll("[data-select-all]")) {
    all.checked = count > 0 && count === boxes().length;
    all.indeterminate = count > 0 && !all.checked;
  }
  selection.hidden = !count;
  setText(selection.querySelector("[data-count]"), `${count} selected`);
  for (const button of selection.querySelectorAll("[data-post]")) {
    const { name } = button.dataset;
    const suited = selectedFor(name.toLowerCase()).length;
    button.hidden = !suited;
    setText(button, suited === count ? `${name} selected` : `${name} ${suited} of the selected`);
  }
}

// A screen reader would announce the same text again.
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

document.addEventListener("click", ({ target }) => {
  const group = target.closest("[data-include]")?.closest("[data-group]");
  if (!group) return;
  group.querySelector("[data-seen]").dataset.seen = group.dataset.group;
  showNewcomers();
  group.querySelector("[data-post]").focus();
});

// ---- When the page is loaded, and when it is refreshed

document.addEventListener("lazaretto:refreshed", () => {
  showSelection();
  showNewcomers();
});

// By then, all the scripts of the page have run.
document.addEventListener("DOMContentLoaded", () => document.querySelector(".lz-loading").classList.remove("lz-loading"));

// A page that Back brings out of the browser's memory shows an entry that may have been released.
addEventListener("pageshow", (event) => event.persisted && reason && location.reload());

showLocalTimes(document);
// Rows may have been ticked while this script was on its way.
showSelection();

if (sessionStorage.getItem(LAST_OUTCOME)) {
  show(...JSON.parse(sessionStorage.getItem(LAST_OUTCOME)));
  sessionStorage.removeItem(LAST_OUTCOME);
}

const current = document.querySelector(".lz-others [aria-current]");
if (current) current.parentElement.scrollTop = current.offsetTop - current.parentElement.clientHeight / 2 + current.clientHeight / 2;
