// The filters above the list.

const filters = byId("filters");

// For each menu, the values under which it finds an episode.
const MENUS = {
  run: (episode) => [runs[episode.run]],
  split: (episode) => [episode.split],
  step: (episode) => [episode.step === null ? null : String(episode.step)],
  source: (episode) => [episode.source],
  status: (episode) => [episode.status, episode.masked ? "masked" : null],
  reason: (episode) => [episode.reason, episode.verdict],
  change: (episode) => episode.changes,
};
const FILTERS = [...Object.keys(MENUS), "least", "most", "text"];
const LONGEST_OPTION = 80;

function addOption(menu, value) {
  const prefix = { step: "step ", change: "tasks that " }[menu.name] ?? "";
  menu.append(new Option(prefix + value.slice(0, LONGEST_OPTION), value));
  menu.hidden = false;
}

function fillMenus() {
  const { compare } = new Intl.Collator("en", { numeric: true });
  for (const [name, valuesOf] of Object.entries(MENUS)) {
    const menu = filters.elements[name];
    const values = distinct(episodes.flatMap(valuesOf)).filter(Boolean).sort(compare);
    for (const value of values) addOption(menu, value);
    menu.hidden = values.length < (name === "run" ? 2 : 1);
  }
}

function showFilters(view) {
  for (const name of FILTERS) {
    const field = filters.elements[name];
    const value = view[name] ?? "";
    // A link may ask for a value that no episode here has. The menu must still say why the list is empty.
    if (name in MENUS && ![...field.options].some((option) => option.value === value)) addOption(field, value);
    // Setting the same value would wipe a number that is half typed, such as "-".
    if (field.value !== value) field.value = value;
  }
}

// A reward counts as it is shown, too: 0.1 + 0.2 is a little over 0.3, and a third is shown as 0.333.
function rewardInRange(reward, view) {
  const [least, most] = [parseFloat(view.least), parseFloat(view.most)];
  if (isNaN(least) && isNaN(most)) return true;
  if (reward === null) return false;
  return [reward, Number(short(reward))].some((value) => !(value < least || value > most));
}

function matches(episode, view) {
  for (const [name, valuesOf] of Object.entries(MENUS)) {
    if (view[name] && !valuesOf(episode).includes(view[name])) return false;
  }
  if (!rewardInRange(episode.reward, view)) return false;
  return !view.text || searchText(episode).includes(searchForm(view.text));
}
