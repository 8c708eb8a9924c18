// On Flower's Tasks list: a link from each row that is a job to that job's page.
const table = $("#tasks-table");

function addLinks() {
  const list = table.DataTable();
  // Under the id, or in the first cell where --tasks-columns leaves that out.
  const column = Math.max(0, list.columns().dataSrc().indexOf("uuid"));
  list.rows().every(function () {
    const { uuid, lazaretto_link: href } = this.data();
    if (!href || this.node().querySelector("[data-job-link]")) return;
    const link = Object.assign(document.createElement("a"), { href, textContent: "Job page" });
    link.ariaLabel = `Job page of ${uuid}`;
    link.dataset.jobLink = "";
    const line = Object.assign(document.createElement("div"), { className: "small" });
    line.append(link);
    this.node().cells[column].append(line);
  });
}

table.on("draw.dt", addLinks);
if ($.fn.dataTable.isDataTable(table)) addLinks();
