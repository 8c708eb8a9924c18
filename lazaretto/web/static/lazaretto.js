"use strict";

// A button with data-post sends its data-body, and the named fields around it, to a JSON route.
document.addEventListener("click", async (event) => {
  const button = event.target.closest("[data-post]");
  if (!button) return;
  const controls = button.closest("[data-controls]");
  const report = (text, kind) => {
    const outcome = controls.querySelector("[data-outcome]");
    outcome.textContent = text;
    outcome.className = `alert mb-0 mt-2 alert-${kind}`;
  };
  try {
    const body = bodyOf(button, controls);
    if (button.dataset.confirm && !body.dry_run && !confirm(button.dataset.confirm)) return;
    button.disabled = true;
    const results = await post(button.dataset.post, body);
    const refusals = results.filter((each) => each.refused);
    const done = results.length - refusals.length;
    if (refusals.length) report(`${done} done, ${refusals.length} refused. ${refusals[0].refused}`, "warning");
    else if (body.dry_run) report(`Dry run: ${done} would be changed, and none is refused.`, "info");
    else if (controls.dataset.then) location.assign(controls.dataset.then);
    else if (controls.querySelector("[data-live]")) report("Recorded.", "success");
    else location.reload();
  } catch (error) {
    report(error.message, "danger");
  } finally {
    button.disabled = false;
  }
});

function bodyOf(button, controls) {
  const body = JSON.parse(button.dataset.body || "{}");
  for (const field of controls.querySelectorAll("[name]")) {
    const value = field.type === "checkbox" ? field.checked : field.value;
    if (value) body[field.name] = value;
  }
  if (button.dataset.json) {
    const text = document.getElementById(button.dataset.from).value;
    JSON.parse(text);
    // Sent as it was typed, because a large integer would not survive JavaScript.
    body.raw = `"${button.dataset.json}":${text},`;
  }
  return body;
}

async function post(url, { raw, ...body }) {
  const response = await fetch(new URL(url, location.origin), {
    method: "POST",
    headers: {
      "Content-Type": "application/json",
      "X-XSRFToken": document.querySelector("[data-xsrf]").dataset.xsrf,
    },
    body: `{${raw || ""}${JSON.stringify({ reason: "", ...body }).slice(1)}`,
  });
  const answer = await response.json().catch(() => ({ error: response.statusText }));
  if (!response.ok) throw new Error(answer.error);
  return [answer].flat();
}

async function refresh(live) {
  if (live.querySelector("[data-ended]")) {
    document.querySelector("[data-while-live]")?.remove();
    return;
  }
  await new Promise((resolve) => setTimeout(resolve, 1500));
  if (!document.hidden) {
    const response = await fetch(new URL(live.dataset.live, location.origin)).catch(() => null);
    if (response?.ok && !response.redirected) live.innerHTML = await response.text();
  }
  refresh(live);
}

document.querySelectorAll("[data-live]").forEach(refresh);
