// Which jobs the list's buttons take: those that are ticked, or else all that the list shows.

const boxes = () => [...document.querySelectorAll("[data-job]")];
const ticked = () => boxes().filter((box) => box.checked);

function update() {
  const controls = document.querySelector("[data-steering]");
  if (!controls) return;
  const where = JSON.parse(controls.dataset.where);
  const chosen = ticked().length ? ticked() : boxes();
  const everyPage = !ticked().length && document.getElementById("every-page")?.checked;
  const search = { all: true, search: where.search, task_part: where.task };
  const body = everyPage ? search : { ids: chosen.map((box) => box.dataset.job) };
  controls.dataset.body = JSON.stringify({ ...body, state: where.state });
  for (const word of controls.querySelectorAll("[data-whom]")) word.textContent = ticked().length || "all";
}

document.addEventListener("change", (event) => {
  if (event.target.matches("[data-job]:checked")) document.querySelector("[data-steering]").open = true;
  update();
});
document.addEventListener("lazaretto:refreshed", update);
update();
