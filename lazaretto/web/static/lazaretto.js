// The buttons of every page.
import { refresh } from "./live.js";
import { post } from "./requests.js";

// What a bulk action did, kept for the page that is loaded after it.
const LAST_OUTCOME = "lazaretto-outcome";
// A job that is not in this state after the action has only been asked.
const STATE_AFTER = { pause: "paused", cancel: "cancelled" };
let refusal = null;

// By then, all the scripts of the page have run.
document.addEventListener("DOMContentLoaded", () => document.querySelector(".lz-loading").classList.remove("lz-loading"));

// A button with data-post sends its data-body, and the named fields around it, to a JSON route.
document.addEventListener("click", async (event) => {
  const button = event.target.closest("[data-post]");
  if (!button || button.ariaDisabled === "true") return;
  const controls = button.closest("[data-controls]");
  const report = (text, kind) => show(controls.querySelector("[data-outcome]"), text, kind);
  try {
    let body = bodyOf(button, controls);
    let question = button.dataset.confirm;
    const bulk = "bulk" in button.dataset;
    // Not `disabled`, which would take the focus away.
    button.ariaDisabled = "true";
    if (bulk) {
      // The server names those that are meant, so that the action takes no others.
      const [preview] = await post(button.dataset.post, { ...body, preview: true });
      if (!preview.count) return report("None of those on this page can take that action now.", "info");
      body = { ...body, ...preview.body };
      question = preview.question;
    }
    if (question && !body.dry_run && !confirm(question)) return;
    const results = await post(button.dataset.post, body);
    const refusals = results.filter((each) => each.refused);
    const done = results.length - refusals.length;
    const aim = STATE_AFTER[button.dataset.post.split("/").pop()];
    const pending = results.filter((each) => aim && !each.refused && each.state !== aim).length;
    const refused = `${refusals.length} refused. ${refusals.slice(0, 5).map((each) => each.refused).join(" ")}`;
    const kind = refusals.length ? "warning" : "success";
    if (body.dry_run) report(`Dry run: ${done} would be changed, ${refused}`, refusals.length ? kind : "info");
    else if (!bulk) {
      report(pending ? "Requested. The job goes on until its worker carries that out." : "Recorded.", kind);
      refresh();
    } else {
      const waiting = pending ? `${pending} requested of running jobs, ` : "";
      const text = `${button.textContent}: ${done - pending} done, ${waiting}${refused}`;
      showNext(text, kind);
      location.reload();
    }
  } catch (error) {
    report(error.message, "danger");
  } finally {
    button.ariaDisabled = null;
  }
});

export function show(outcome, text, kind) {
  outcome.textContent = text;
  outcome.className = `alert my-2 alert-${kind}`;
  refusal = kind === "danger" ? outcome : null;
  keepRefusal();
}

// A refresh may take a refusal off the page, with its button. It is then shown at the top.
function keepRefusal() {
  if (!refusal || refusal.isConnected) return;
  const top = document.querySelector("[data-last-outcome]");
  show(top, refusal.textContent, "danger");
  top.scrollIntoView({ block: "nearest" });
}

document.addEventListener("lazaretto:refreshed", keepRefusal);

// For the page that is loaded next.
export function showNext(text, kind) {
  sessionStorage.setItem(LAST_OUTCOME, JSON.stringify([text, kind]));
}

export function bodyOf(button, controls) {
  const body = JSON.parse(button.dataset.body || controls.dataset.body || "{}");
  for (const field of controls.querySelectorAll("[name]")) {
    const value = field.type === "checkbox" ? field.checked : field.value;
    if (value) body[field.name] = value;
  }
  if (button.dataset.json) {
    const text = document.getElementById(button.dataset.from).value;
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

if (sessionStorage.getItem(LAST_OUTCOME)) {
  show(document.querySelector("[data-last-outcome]"), ...JSON.parse(sessionStorage.getItem(LAST_OUTCOME)));
  sessionStorage.removeItem(LAST_OUTCOME);
}
