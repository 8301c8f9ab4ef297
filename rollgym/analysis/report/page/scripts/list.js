// The list of the episodes that pass the filters.

const list = byId("list");
const rows = new Map(episodes.map((episode) => [episode, makeRow(episode)]));
let listed = [];

function makeRow(episode) {
  const details = dotted(placeName(episode), episode.verdict, episode.masked && "masked", ...Object.keys(episode.flags));
  const row = element(
    "button",
    { tabIndex: -1, title: dotted(taskName(episode), details) },
    element("span", {}, `${taskName(episode)} #${episode.sample}`),
    element("span", { className: episode.status }, outcome(episode)),
    details && element("small", {}, details),
  );
  Object.assign(row.dataset, { address: episode.address, key: `row ${episode.address}` });
  return row;
}

function showList(view) {
  const found = episodes.filter((episode) => matches(episode, view));
  if (view.change) found.sort((a, b) => a.changes[view.change] - b.changes[view.change]);
  byId("matches").textContent = describeMatches(found.length, view);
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

// The episode that Previous (-1) or Next (1) opens, if any. Among tasks that changed, they go by task.
function neighbourOf(chosen, step, view) {
  if (!chosen) return step > 0 ? listed[0] : undefined;
  if (view.change) {
    const tasks = groupBy(listed, taskKey);
    const members = [...tasks.values()][[...tasks.keys()].indexOf(taskKey(chosen)) + step];
    const linked = new Set([...document.querySelectorAll("[data-task]")].map((button) => button.dataset.episode));
    return members?.find((episode) => linked.has(episode.address)) ?? members?.at(-1);
  }
  // The open episode need not be listed: it may be a group mate of one that is.
  const isListed = new Set(listed);
  const at = episodes.indexOf(chosen);
  const beyond = step > 0 ? episodes.slice(at + 1) : episodes.slice(0, at).reverse();
  return beyond.find((episode) => isListed.has(episode));
}
