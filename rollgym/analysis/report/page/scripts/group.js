// The open group: a task's samples side by side, or with several runs, a column for each run.

const group = byId("group");
// How many tokens are drawn when a group opens: over all its cards, and the bounds for one card.
const GROUP_TOKENS = 12000;
const CARD_TOKENS = { least: 150, most: 3000 };
// So much of the chosen card is scrolled into view.
const CARD_PIXELS = 300;

const chosenCard = () => group.querySelector(".chosen");

function meanReward(members) {
  const rewards = members.map((episode) => episode.reward).filter((reward) => reward !== null);
  return rewards.length ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;
}

// The mean if each failed episode had earned the least that one could, and if each had earned the most.
function rewardRange(members) {
  if (members.every((episode) => episode.reward !== null)) return null;
  return bounds.map((bound) => meanReward(members.map((episode) => ({ reward: episode.reward ?? bound }))));
}

function groupName(members) {
  const [first] = members;
  const side = runs.length === 2 && (first.run === 0 ? "Before: " : "After: ");
  return (side || "") + dotted(runName(first), stepName(first));
}

// A line with a group's rewards. Each is a button that opens its episode.
function showRewards(members, chosen) {
  const buttons = members.map((episode) => {
    const button = element("button", { className: episode.status }, `#${episode.sample}: ${outcome(episode)}`);
    button.ariaCurrent = episode === chosen ? "true" : null;
    Object.assign(button.dataset, { address: episode.address, key: `reward ${episode.address}` });
    return button;
  });
  const mean = `mean reward ${short(meanReward(members))}${couldBe(rewardRange(members))}`;
  const size = members[0].group_size;
  const part = members.length < size && `the page holds ${members.length} of this group's ${size}`;
  const label = dotted(runs.length > 1 && groupName(members), part || mean);
  const line = element("div", { className: "rewards" }, element("span", { className: "quiet" }, label), buttons);
  moveWithArrows(line);
  return line;
}

// Each distinct prompt once, under the names of the runs or samples that got it.
function showPrompts(shown) {
  const byPrompt = groupBy(shown, (episode) => episode.prompt);
  return [...byPrompt].map(([prompt, readers]) => {
    const names = [];
    for (const [run, some] of groupBy(readers, (episode) => episode.run)) {
      const isWholeRun = some.length === shown.filter((episode) => episode.run === run).length;
      const samples = !isWholeRun && some.map((episode) => `#${episode.sample}`).join(", ");
      names.push([runName(some[0]), samples].filter(Boolean).join(" "));
    }
    const whose = names.filter(Boolean).join(" and ");
    const label = `The prompt of ${taskName(readers[0])}${whose && ` in ${whose}`}`;
    const text = prompts[prompt] || "No prompt was recorded.";
    const details = element("details", {}, element("summary", {}, label), element("p", { className: "text" }, text));
    details.dataset.key = `prompt ${prompt}`;
    return details;
  });
}

// The chosen episode leads its column. Beside it stands the other run's most different one.
function columnOrder(members, chosen) {
  const distance = (episode) => Math.abs((episode.reward ?? chosen.reward) - chosen.reward);
  const mostDifferent = members.reduce((best, episode) => (distance(episode) > distance(best) ? episode : best));
  const leader = members.includes(chosen) ? chosen : mostDifferent;
  return [leader, ...members.filter((episode) => episode !== leader)];
}

function showCards(groups, chosen, wide) {
  const share = Math.floor(GROUP_TOKENS / groups.flat().length);
  const most = Math.min(Math.max(share, CARD_TOKENS.least), CARD_TOKENS.most);
  readingOf(chosen).most ??= wide ? CARD_TOKENS.most : most;
  const cards = (members) => members.map((episode) => showCard(episode, episode === chosen, readingOf(episode).most ?? most));
  if (groups.length === 1) return element("div", { className: "samples" }, cards(groups[0]));
  const columns = groups.map((members) =>
    element("div", { className: "run" }, element("h2", {}, groupName(members)), cards(columnOrder(members, chosen))),
  );
  return element("div", { className: "runs" }, columns);
}

// The wide view draws the same cards, and the style hides all but the chosen one.
function showGroup(chosen, wide) {
  const groups = groupsBeside(chosen);
  byId("title").textContent = dotted(taskName(chosen), chosen.split, stepName(chosen));
  const opened = new Set([...group.querySelectorAll("details[open]")].map((details) => details.dataset.key));
  group.replaceChildren(
    chosen.question ? element("p", { className: "question", dir: "auto" }, chosen.question) : "",
    ...groups.map((members) => showRewards(members, chosen)),
    ...showPrompts(groups.flat()),
    showCards(groups, chosen, wide),
  );
  for (const details of group.querySelectorAll("details")) details.open = opened.has(details.dataset.key);
  group.scrollTop = 0;
  scrollWithin(group, chosenCard(), CARD_PIXELS);
}

function showNoGroup(message) {
  const sampled = episodes.length < total;
  const advice = `It holds ${withCommas(episodes.length)} of ${counted(total, "episode")}, and --browse raises that.`;
  byId("title").textContent = "";
  group.replaceChildren(element("p", { className: "quiet" }, sampled ? `${message} ${advice}` : message));
}
