// The report's data, and what to call an episode.

const { runs, metric, total, bounds, episodes, prompts, curves } = JSON.parse(byId("data").textContent);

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
      ...Object.values(episode.notes),
      ...episode.segments.map((segment) => segment.cause),
      episode.question,
      prompts[episode.prompt],
      episode.segments.map(segmentText).join(""),
    ].join("\n"),
  );
  return episode.searchText;
}
