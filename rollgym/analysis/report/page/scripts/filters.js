// The filters above the list.

const filters = byId("filters");
const ANY_FLAG = "*";

// For each menu, the values under which it finds an episode.
const MENUS = {
  run: (episode) => [runs[episode.run]],
  split: (episode) => [episode.split],
  step: (episode) => [episode.step === null ? null : String(episode.step)],
  source: (episode) => [episode.source],
  status: (episode) => [episode.status, episode.masked ? "masked" : null],
  reason: (episode) => [episode.reason, episode.verdict],
  change: (episode) => Object.keys(episode.changes),
  flag: ({ flags }) => Object.keys(flags).flatMap((name) => [ANY_FLAG, name]),
};
// The page knows this much of the episodes that it does not hold.
const COUNTED_MENUS = ["run", "split", "step", "source", "status"];
const FILTERS = [...Object.keys(MENUS), "least", "most", "text"];
const LONGEST_OPTION = 80;
const NUMBER = String.raw`\s*[+\-]?(\d+\.?\d*|\.\d+)([eE][+\-]?\d+)?\s*`;

function addOption(menu, value) {
  const prefix = { step: "step ", change: "tasks that " }[menu.name] ?? "";
  const label = menu.name === "flag" && value === ANY_FLAG ? "Any flag" : prefix + value.slice(0, LONGEST_OPTION);
  menu.append(new Option(label, value));
  menu.hidden = false;
}

function fillMenus() {
  const { compare } = new Intl.Collator("en", { numeric: true });
  for (const [name, valuesOf] of Object.entries(MENUS)) {
    const menu = filters.elements[name];
    const known = COUNTED_MENUS.includes(name) ? [...episodes, ...leftOut] : episodes;
    const values = distinct(known.flatMap(valuesOf)).filter(Boolean).sort(compare);
    for (const value of values) addOption(menu, value);
    menu.hidden = values.length < (name === "run" ? 2 : 1);
  }
  for (const field of filters.querySelectorAll(".number")) field.pattern = NUMBER;
}

function showFilters(view) {
  for (const name of FILTERS) {
    const field = filters.elements[name];
    const value = view[name] ?? "";
    // A link may ask for a value that no episode here has. The menu must still say why the list is empty.
    if (name in MENUS && ![...field.options].some((option) => option.value === value)) addOption(field, value);
    // Setting the same value would move the caret.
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

const passesMenus = (episode, view, names) => names.every((name) => !view[name] || MENUS[name](episode).includes(view[name]));

function matches(episode, view) {
  if (!passesMenus(episode, view, Object.keys(MENUS)) || !rewardInRange(episode.reward, view)) return false;
  return !view.text || searchText(episode).includes(searchForm(view.text));
}

// How many episodes were found, and of how many, if the page lacks some that might match.
function describeMatches(found, view) {
  const inScope = (episode) => passesMenus(episode, view, COUNTED_MENUS);
  const missing = leftOut.filter(inScope).reduce((sum, kind) => sum + kind.count, 0);
  // The page holds every flagged episode, or else has a note that they are too many.
  if (!missing || view.flag) return counted(found, "episode");
  const held = episodes.filter(inScope).length;
  const advice = `The page does not hold the other ${withCommas(missing)}; --browse raises that.`;
  const isNarrowed = FILTERS.some((name) => view[name] && !COUNTED_MENUS.includes(name));
  if (isNarrowed) return `${counted(found, "episode")}, among ${withCommas(held)} of ${withCommas(held + missing)}. ${advice}`;
  return `${withCommas(held)} of ${counted(held + missing, "episode")}. ${advice}`;
}
