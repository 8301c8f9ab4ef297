// The report's data, and what to call an episode.

const data = JSON.parse(byId("data").textContent);
const { runs, checkpoints, metric, total, bounds, episodes, prompts, curves, polling } = data;
// How many episodes of each kind the page does not hold.
const leftOut = data.leftOut.map(([run, split, step, source, status, masked, count]) => {
  return { run, split, step, source, status, masked, count };
});

// What an earlier version of a live page handed on to this one, in this tab.
const handedOn = history.state?.handedOn;
if (handedOn?.open) takeOver(handedOn.open);

// The group that the reader has open stays, even if this version no longer holds it.
function takeOver(open) {
  const held = new Set(episodes.map((episode) => episode.address));
  const missing = open.episodes.filter((episode) => !held.has(episode.address));
  const later = new Set(open.later);
  const at = episodes.findIndex((episode) => later.has(episode.address));
  episodes.splice(at < 0 ? episodes.length : at, 0, ...missing);
  Object.assign(prompts, open.prompts);
  for (const episode of missing) {
    const isOfKind = ({ count, ...kind }) => count && Object.entries(kind).every(([name, value]) => episode[name] === value);
    const kind = leftOut.find(isOfKind);
    if (kind) kind.count--;
  }
}

const taskKey = (episode) => JSON.stringify([episode.split, episode.source, episode.task_id]);
const episodesByTask = groupBy(episodes, taskKey);
const episodeByAddress = new Map(episodes.map((episode) => [episode.address, episode]));

const taskName = (episode) => `${episode.source}/${episode.task_id}`;
const runName = (episode) => runs.length > 1 && runs[episode.run];
const stepName = (episode) => episode.step !== null && `step ${episode.step}`;
// The run, split and step, as far as the report has such things.
const placeName = (episode) => dotted(runName(episode), episode.split, stepName(episode));
const outcome = (episode) => (episode.reward === null ? episode.status : short(episode.reward));

const sameGroup = (a, b) => a.run === b.run && a.step === b.step && a.group === b.group;

// The episode's group, and a group of the same task from each other run. They are in the runs' order.
function groupsBeside(chosen) {
  const ofTask = episodesByTask.get(taskKey(chosen));
  // A comparison takes each run's last step, even if one run is longer.
  const isLast = !ofTask.some((episode) => episode.run === chosen.run && episode.step > chosen.step);
  const groups = [];
  for (const run of runs.keys()) {
    const held = ofTask.filter((episode) => episode.run === run);
    const atSameStep = !isLast && held.find((episode) => episode.step === chosen.step);
    const member = run === chosen.run ? chosen : atSameStep || held.at(-1);
    if (member) groups.push(held.filter((episode) => sameGroup(episode, member)));
  }
  return groups;
}

const segmentText = (segment) => (segment.origin === "restart" ? prompts[segment.prompt] : segment.pieces.join(""));

// So that `wrong_answer`, as the tables write it, finds "wrong answer".
const searchForm = (text) => text.toLowerCase().replaceAll("_", " ");

// Everything that the page can show of an episode, but its metrics.
function searchText(episode) {
  episode.searchText ??= searchForm(
    [
      `${taskName(episode)} #${episode.sample}`,
      `reward ${short(episode.reward)}`,
      episode.status,
      episode.reason,
      episode.verdict,
      episode.answer,
      episode.gold,
      ...Object.entries(episode.flags).flat(),
      ...Object.values(episode.notes),
      ...episode.segments.map((segment) => segment.cause),
      episode.question,
      prompts[episode.prompt],
      episode.segments.map(segmentText).join(""),
    ].join("\n"),
  );
  return episode.searchText;
}
