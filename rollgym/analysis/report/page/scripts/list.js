// The list of the episodes that pass the filters.

const list = byId("list");
const rows = new Map(episodes.map((episode) => [episode, makeRow(episode)]));
let listed = [];

function makeRow(episode) {
  const details = dotted(placeName(episode), episode.verdict, episode.masked && "masked");
  const row = element(
    "button",
    { tabIndex: -1, title: dotted(taskName(episode), details) },
    element("span", {}, `${taskName(episode)} #${episode.sample}`),
    element("span", { className: episode.status }, outcome(episode)),
    details && element("small", {}, details),
  );
  row.dataset.address = episode.address;
  return row;
}

function showList(view) {
  const found = episodes.filter((episode) => matches(episode, view));
  byId("matches").textContent = counted(found.length, "episode");
  // Drawing the same rows again would take the focus from one of them.
  if (found.length === listed.length && found.every((episode, at) => episode === listed[at])) return;
  listed = found;
  list.replaceChildren();
  for (const episode of found) list.append(rows.get(episode));
}

// Marks the open episode and its group, and makes its row the list's one stop for Tab.
function markInList(chosen) {
  const beside = new Set(chosen ? groupsBeside(chosen).flat() : []);
  for (const [episode, row] of rows) {
    row.classList.toggle("open", beside.has(episode));
    row.ariaCurrent = episode === chosen ? "true" : null;
  }
  const row = rows.get(listed.includes(chosen) ? chosen : listed[0]);
  if (!row) return;
  setTabStop(list, row);
  scrollWithin(list, row, row.offsetHeight);
}
