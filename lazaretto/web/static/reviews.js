// The cards of the Reviews page: sending an answer, and keeping up with the jobs.
import { refresh } from "./live.js";
import { fetchPage, post } from "./requests.js";
import { clearFaults, control, focusFirstFault, showFaults } from "./review-fields.js";

const JSON_BOX = { kind: "json", label: "The answer, as JSON", parts: [], initial: "" };
const FREE_HINT = 'For anything but yes or no, such as 42, "some text" or {"field": 1}.';

const list = document.getElementById("reviews");
// By token, all that are open, and those whose answer a worker may yet refuse.
const cards = new Map();
// By token, the record of each question that is closed. The same words may be asked anew.
const closed = new Map();

class Card {
  // "open", "sending", "sent" (and not yet checked) or "closed".
  state = "open";

  constructor(element) {
    this.element = element;
    this.token = element.dataset.token;
    this.jobId = JSON.parse(element.dataset.job);
    this.asked = Number(element.dataset.asked);
    this.outcome = this.find("[data-outcome]");
    this.form = this.find("form");
    cards.set(this.token, this);
    if (this.form) this.setUpForm();
  }

  find(selector) {
    return this.element.querySelector(selector);
  }

  setUpForm() {
    const { fields, draft, faults } = JSON.parse(this.element.dataset.form);
    const style = this.element.dataset.style;
    const kept = keptDraft(this.token);
    this.json = control([], { ...JSON_BOX, hint: style === "free" ? FREE_HINT : "" }, kept?.json);
    this.find("[data-json]")?.append(this.json.element);
    if (style === "fields") {
      const [root] = fields;
      this.fields = control(fields, root, kept?.fields ?? draft, root.kind === "group" ? "" : root.label || "Your answer");
      if (this.fields.element) this.find("[data-fields]").append(this.fields.element);
      if (!kept && this.fields.element) showFaults(this.fields, faults);
      this.useJson(Boolean(kept?.usesJson));
    }
    if (kept) this.find("[data-reason]").value = kept.reason;
    this.form.addEventListener("input", () => this.keepDraft());
    this.form.addEventListener("change", () => this.keepDraft());
    this.form.addEventListener("click", (event) => this.clicked(event));
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.fields && !this.usesJson) this.send("form", this.fields.read());
      else if (style !== "yes or no") this.send("json", this.json.read());
    });
  }

  clicked(event) {
    const button = event.target.closest("button");
    if (!button) return;
    if ("switch" in button.dataset) return this.useJson(!this.usesJson);
    const sends = button.type === "submit" || "send" in button.dataset || "asText" in button.dataset;
    // The second half of a double click may land on the card that has moved up.
    if (sends && event.detail > 1) event.preventDefault();
    else if ("send" in button.dataset) this.send("json", button.dataset.send);
    else if ("asText" in button.dataset) this.send("text", unquoted(this.json.read().trim()));
  }

  useJson(usesJson) {
    this.usesJson = usesJson;
    this.find("[data-fields]").hidden = usesJson;
    this.find("[data-json]").hidden = !usesJson;
    this.find("[data-switch]").textContent = usesJson ? "Use the form instead" : "Use JSON instead";
  }

  // For this tab, so that a look at the job's page, or at the next page, loses nothing.
  keepDraft() {
    const draft = { fields: this.fields?.read(), json: this.json.read(), usesJson: this.usesJson, reason: this.find("[data-reason]").value };
    keepDraft(this.token, draft);
  }

  async send(entered, draft) {
    if (this.state !== "open") return;
    this.state = "sending";
    this.tell("secondary", "Sending…");
    const dryRun = this.find("[data-dry-run]").checked;
    const question = { job_id: this.jobId, stage: JSON.parse(this.element.dataset.stage), token: this.token };
    try {
      const [sent] = await post(list.dataset.url, { ...question, entered, draft, reason: this.find("[data-reason]").value, dry_run: dryRun });
      this.state = "open";
      clearFaults(this.form);
      this.find("[data-as-text]")?.toggleAttribute("hidden", !sent.could_be_text);
      if (sent.faults.length) this.refused(sent.faults, entered === "form" ? this.fields : this.json);
      else if (!dryRun) this.answered(sent);
      else this.tell("info", `Dry run, so nothing was sent. ${sent.checked ? "The job would take" : "A worker would have to check"} this answer: ${sent.answer}`);
    } catch (error) {
      this.state = "open";
      this.failure = error.message;
      this.tell("danger", error.message);
      this.outcome.scrollIntoView({ block: "nearest" });
    }
  }

  refused(faults, root) {
    if (!root.element?.isConnected) return this.tell("danger", `The answer was not sent. ${faults.map((each) => each.text).join(" ")}`);
    showFaults(root, faults);
    this.tell("danger", `The answer was not sent. ${faults.length > 1 ? `${faults.length} things are` : "One thing is"} marked above.`);
    if (this.hasFocus) focusFirstFault(root.element);
  }

  answered({ answer, asked, checked }) {
    const hadFocus = this.hasFocus;
    this.answer = answer;
    this.asked = asked;
    this.state = "sent";
    keepDraft(this.token, null);
    this.element.classList.add("lz-answered");
    delete this.element.dataset.review;
    if (checked) this.accepted();
    else this.confirm("info", "A worker has yet to check it. If it does not fit, the form comes back here.");
    if (hadFocus) this.outcome.focus();
    refresh();
  }

  get hasFocus() {
    return this.element.contains(document.activeElement) || document.activeElement === document.body;
  }

  accepted() {
    this.confirm("success", "");
    this.close();
  }

  confirm(kind, more) {
    const answer = Object.assign(document.createElement("strong"), { textContent: this.answer });
    const name = this.find("h2").textContent;
    this.tell(kind, `You answered “${name}” for job `, this.find("[data-job-link]").cloneNode(true), ": ", answer, more && `\n${more}`);
  }

  tell(kind, ...content) {
    this.outcome.className = `alert alert-${kind} lz-text mt-3 mb-0`;
    this.outcome.replaceChildren(...content);
  }

  close() {
    this.state = "closed";
    cards.delete(this.token);
    closed.set(this.token, this.asked);
    this.element.removeAttribute("id");
    delete this.element.dataset.review;
  }

  // It stays, with its draft: if it went, another card's Yes could slide under the pointer.
  closedElsewhere(why) {
    const notSent = this.answer ? `Your answer was not taken (${this.answer}). ` : this.failure ? `${this.failure}\n` : "";
    this.tell(notSent ? "warning" : "secondary", `${notSent}This review is closed. ${why}`);
    this.element.classList.add("lz-closed");
    if (this.form?.contains(document.activeElement) && !document.activeElement.matches("textarea, input[type=text]")) {
      this.outcome.focus({ preventScroll: true });
    }
    for (const each of this.form?.querySelectorAll("input, textarea, select, button") ?? []) {
      each[each.matches("textarea, input[type=text]") ? "readOnly" : "disabled"] = true;
    }
    keepDraft(this.token, null);
    this.close();
  }

  // `fresh` is the same question, as the server has it now.
  update(fresh) {
    const asked = Number(fresh.dataset.asked);
    if (this.state === "open" && asked >= this.asked) {
      this.asked = asked;
      this.element.dataset.paused = fresh.dataset.paused;
      const notices = fresh.querySelector("[data-notices]");
      if (!notices.isEqualNode(this.find("[data-notices]"))) this.find("[data-notices]").replaceWith(notices);
    } else if (this.state === "sent" && asked > this.asked) {
      const hadFocus = this.element.contains(document.activeElement);
      fresh.querySelector("[data-reason]").defaultValue = this.find("[data-reason]").value;
      this.element.replaceWith(fresh);
      new Card(fresh).tell("danger", `Your answer was not taken (${this.answer}).`);
      if (hadFocus) focusFirstFault(fresh);
    }
  }

  // For a card that the page no longer lists. It may only have moved to another page.
  async inquire() {
    const { state, asked } = this;
    const query = new URLSearchParams({ job: this.jobId, asked });
    const page = await fetchPage(`${list.dataset.url}?${query}`);
    if (this.state !== state || this.asked !== asked) return;
    const fresh = page.getElementById(this.element.id);
    const closing = page.getElementById("closing");
    if (fresh) this.update(fresh);
    else if (!closing) return;
    else if (state === "open" && closing.dataset.how === "answered" && !("final" in closing.dataset)) {
      this.tell("secondary", `${closing.textContent.trim()}\nA worker has yet to take that answer.`);
    } else if (state === "open" || closing.dataset.how !== "answered") this.closedElsewhere(closing.textContent.trim());
    else if ("final" in closing.dataset) this.accepted();
  }
}

function unquoted(text) {
  return text.replace(/^"(.*)"$/s, "$1");
}

function keptDraft(token) {
  return JSON.parse(sessionStorage.getItem(`lazaretto-draft-${token}`));
}

function keepDraft(token, draft) {
  try {
    if (draft) sessionStorage.setItem(`lazaretto-draft-${token}`, JSON.stringify(draft));
    else sessionStorage.removeItem(`lazaretto-draft-${token}`);
  } catch {
    // The storage is full. The draft is still in the form.
  }
}

let isCatchingUp = false;

async function catchUp() {
  const open = JSON.parse(document.getElementById("reviews-header").dataset.open);
  const isKnown = ([token, [asked, isPaused]]) => cards.get(token)?.asked === asked && cards.get(token).element.dataset.paused === String(isPaused);
  if (!Object.entries(open).every(isKnown)) {
    const page = await fetchPage(location.href);
    for (const fresh of page.querySelectorAll("[data-review]")) {
      const token = fresh.dataset.token;
      if (cards.has(token)) cards.get(token).update(fresh);
      else if (Number(fresh.dataset.asked) > (closed.get(token) ?? 0)) new Card(list.appendChild(fresh));
    }
  }
  for (const card of [...cards.values()]) {
    // A job that has been deleted has no page, which must not hold up the other cards.
    if (!(card.token in open) && card.state !== "sending") await card.inquire().catch(() => {});
  }
}

document.addEventListener("lazaretto:refreshed", async () => {
  if (isCatchingUp) return;
  isCatchingUp = true;
  // The next refresh tries again, and it is that which says if something is down.
  await catchUp().catch(() => {});
  isCatchingUp = false;
});

for (const element of list.querySelectorAll("[data-review]")) new Card(element);
