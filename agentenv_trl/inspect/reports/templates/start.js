// Connects the page's controls, and shows what the address asks for.

function showAddress() {
  const wanted = filtersInAddress();
  setFilters(wanted);
  return filter(() => showKey(wanted.group));
}

function followLink(event) {
  const link = event.target.closest("[data-filters]");
  if (!link) return;
  setFilters(JSON.parse(link.dataset.filters));
  filter();
  if (!byId("figures").contains(link)) return;
  byId("outcome").focus({ preventScroll: true });
  byId("transcripts").scrollIntoView();
}

async function start() {
  showStatus();
  useGroups(await readGroups(all("script.chunk")));
  byId("filters").addEventListener("input", () => filter());
  byId("previous").addEventListener("click", () => showPage(page - 1));
  byId("next").addEventListener("click", () => showPage(page + 1));
  byId("groups").addEventListener("keydown", moveInList);
  addEventListener("click", followLink);
  addEventListener("hashchange", showAddress);
  await showAddress();
  await follow();
}

function showFailure(error) {
  byId("count").textContent = `This browser could not unpack the transcripts: ${error}`;
}

if (parentsVersion) handOver();
else addEventListener("DOMContentLoaded", () => start().catch(showFailure));
