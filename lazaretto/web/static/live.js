// A page with `data-live` loads itself again and again, and changes only what differs.
// It loads its `data-address`, if it has one. A page that says that Redis is down is live too.
// Fields, open details, outcomes and all that has `data-keep` stay as the user left them.
import { fetchPage, localTime } from "./requests.js";

const SECONDS_BETWEEN = 1.5;
// A refresh that takes longer marks the page, though it may yet succeed.
const SECONDS_UNTIL_SLOW = 7;
const KEPT = "input, textarea, select, [data-outcome], [data-keep]";

const page = document.getElementById("lz-page");
const banner = document.getElementById("lz-stale");
let shownAt = new Date();
let pressed = false;
let turn = 0;
let timer;

addEventListener("pointerdown", (event) => (pressed = event.button === 0), true);
for (const name of ["pointerup", "pointercancel", "dragend", "blur"]) {
  addEventListener(name, () => setTimeout(() => (pressed = false), 50));
}
document.addEventListener("visibilitychange", () => document.hidden || refresh());

// Load the page again now, and from then on at intervals while it is live or out of date.
export async function refresh({ evenIfStill = false } = {}) {
  const isLive = "live" in page.dataset || document.getElementById("redis-down");
  if (!(isLive || evenIfStill || !banner.hidden)) return;
  clearTimeout(timer);
  const mine = ++turn;
  const began = performance.now();
  const slow = setTimeout(() => mine === turn && banner.hidden && markStale("Flower is slow to answer, or down."), SECONDS_UNTIL_SLOW * 1000);
  try {
    const fresh = await fetchPage(page.dataset.address || location.href);
    // Between the press and the release, a button must not move.
    while (pressed) await new Promise((resolve) => setTimeout(resolve, 50));
    if (mine === turn) take(fresh.getElementById("lz-page"));
  } catch (error) {
    if (mine === turn) markStale(error.message);
  }
  clearTimeout(slow);
  // A page that is costly to make is asked for less often.
  const pause = Math.min(Math.max(SECONDS_BETWEEN * 1000, performance.now() - began), 5000);
  if (mine === turn) timer = setTimeout(() => document.hidden || refresh(), pause);
}

function take(fresh) {
  // The page that stood in for another lacks that one's scripts.
  if (page.querySelector("[data-problem]")) return location.reload();
  const section = document.activeElement.closest("section");
  const selection = getSelection();
  const isSelected = (node) => !selection.isCollapsed && selection.containsNode(node, true);
  Idiomorph.morph(page, fresh, {
    callbacks: {
      beforeNodeMorphed: (old) => !(old instanceof Text ? isSelected(old) : old.matches?.(KEPT)),
      beforeAttributeUpdated: (name) => !["open", "aria-disabled"].includes(name),
    },
  });
  // The button that had the focus has gone, so the keyboard goes on from where it was.
  if (section?.isConnected && document.activeElement === document.body) {
    section.tabIndex = -1;
    section.focus({ preventScroll: true });
  }
  shownAt = new Date();
  banner.hidden = true;
  page.classList.remove("lz-stale");
  page.dispatchEvent(new Event("lazaretto:refreshed", { bubbles: true }));
}

function markStale(why) {
  const problem = page.querySelector("[data-problem]");
  const text = problem ? why : `This page is out of date: it is from ${localTime(shownAt)}. ${why} It will catch up by itself.`;
  const place = problem || banner;
  if (place.textContent !== text) place.textContent = text;
  place.hidden = false;
  page.classList.toggle("lz-stale", !problem);
}

timer = setTimeout(refresh, SECONDS_BETWEEN * 1000);
