// Talking to our routes. Every error that these throw has a sentence for the user.

// Longer than the server waits for a store, so that it is the server that names what is down.
const SECONDS_TO_READ = 35;
const SECONDS_TO_CHANGE = 600;

const AWAY = "Flower does not answer. It may be down, or your connection to it may be.";
const LOGGED_OUT = "Your login to Flower has ended. Load the page again to log in.";

const CLOCK = new Intl.DateTimeFormat("en-GB", {
  year: "numeric", month: "2-digit", day: "2-digit",
  hour: "2-digit", minute: "2-digit", second: "2-digit", timeZoneName: "short",
});

// A moment in the browser's zone, in the form that the command line has.
export function localTime(moment) {
  const part = Object.fromEntries(CLOCK.formatToParts(moment).map(({ type, value }) => [type, value]));
  return `${part.year}-${part.month}-${part.day} ${part.hour}:${part.minute}:${part.second} ${part.timeZoneName}`;
}

// The server writes each time in its own zone, since it does not know the browser's.
export function showLocalTimes(page) {
  for (const time of page.querySelectorAll("time")) time.textContent = localTime(new Date(time.dateTime));
}

// The page at `url`, as a document with its times in the browser's zone.
export async function fetchPage(url) {
  const { response, text } = await exchange(url, {}, SECONDS_TO_READ, AWAY);
  const page = new DOMParser().parseFromString(text, "text/html");
  showLocalTimes(page);
  if (response.ok && page.querySelector("#lz-page")) return page;
  throw new Error(page.querySelector("[data-problem]")?.textContent || unexpected(response, AWAY));
}

// The route's answer, always as a list. `raw` is JSON text of more members, each with its comma.
export async function post(url, { raw, ...body }) {
  const request = {
    method: "POST",
    headers: {
      "Content-Type": "application/json",
      "X-XSRFToken": document.querySelector("[data-xsrf]").dataset.xsrf,
    },
    body: `{${raw || ""}${JSON.stringify({ reason: "", ...body }).slice(1)}`,
  };
  const away = `${AWAY} This may not have been recorded: check before you try again.`;
  const { response, text } = await exchange(url, request, SECONDS_TO_CHANGE, away);
  if (!response.headers.get("Content-Type")?.includes("json")) throw new Error(unexpected(response, away));
  const answer = JSON.parse(text);
  if (!response.ok) throw new Error(answer.error);
  return [answer].flat();
}

async function exchange(url, request, seconds, away) {
  // Without the credentials that the address bar may have, which `fetch` refuses.
  const { pathname, search } = new URL(url, location.origin);
  try {
    const limits = { redirect: "manual", signal: AbortSignal.timeout(seconds * 1000) };
    const response = await fetch(location.origin + pathname + search, { ...request, ...limits });
    return { response, text: await response.text() };
  } catch {
    throw new Error(away);
  }
}

function unexpected(response, away) {
  if (response.type === "opaqueredirect" || response.status === 401) return LOGGED_OUT;
  // A proxy's answers for a server that it cannot reach.
  if ([502, 503, 504].includes(response.status)) return away;
  return `Flower answered with an error (${response.status}). Its log says more.`;
}
