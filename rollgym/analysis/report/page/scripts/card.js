// One episode: its reward, why it got that, and its turns.

const NOTE_LABELS = new Map([
  ["failed_test", "Failing test"],
  ["group/judge", "The ranking judge's reasons"],
  ["ignored", "In the requests, with no effect"],
  ["overridden", "In the requests, and replaced by the run's"],
  ["program", "The program's output"],
  ["scorer/judge", "The judge's reasons"],
  ["tests", "The end of the tests' output"],
  ["traceback", "Traceback"],
  ["verifier", "About the tests"],
]);

// As in "0.3 = grade 0.07 + turns 0.23". A term that has a weight shows it, after what the term adds.
function asSum(reward, terms) {
  const parts = terms.map(([name, value, weight], at) => {
    const amount = weight * value;
    const sign = at === 0 ? "=" : amount < 0 ? "−" : "+";
    const weighted = weight === 1 ? "" : ` (${short(weight)} × ${short(value)})`;
    return ` ${sign} ${name} ${short(at === 0 ? amount : Math.abs(amount))}${weighted}`;
  });
  return short(reward) + parts.join("");
}

function showWhy(episode) {
  const why = element("dl", { className: "why" });
  const add = (label, text, className = "") => {
    why.append(element("dt", { className }, label), element("dd", { className }, text));
  };
  const failed = episode.reward === null;
  if (failed) add("Failure", episode.reason ?? "no reason was recorded", "note");
  for (const [name, evidence] of Object.entries(episode.flags)) add(`Flagged: ${name}`, evidence, "flag");
  if (episode.terms.length) add("Reward", asSum(episode.reward, episode.terms), "parts");
  for (const role of episode.roles) {
    add(`Role ${role.name}`, role.trained ? `reward ${asSum(role.reward, role.terms)}` : "not trained");
  }
  if (episode.verdict) add("Verdict", episode.verdict);
  // A program has a verdict in place of an answer, and a trainer's log does not say which one was graded.
  const expectsAnswer = !failed && !episode.verdict && episode.segments[0]?.origin !== "logged";
  if (episode.answer !== null) add("Answer", episode.answer || element("i", {}, "empty"));
  else if (expectsAnswer && episode.gold !== null) add("Answer", element("i", {}, "none"));
  if (episode.gold !== null) add("Gold", episode.gold);
  else if (episode.answer !== null) add("Gold", element("i", {}, "not recorded"));
  for (const [name, note] of Object.entries(episode.notes)) add(NOTE_LABELS.get(name) ?? name, note, "note");
  return why.hasChildNodes() && why;
}

function showHeading(episode) {
  // A failure's reason may be long, so it stands below.
  const status = episode.reason && episode.reward !== null ? `${episode.status}: ${episode.reason}` : episode.status;
  const facts = dotted(
    `#${episode.sample}`,
    `reward ${short(episode.reward)}`,
    episode.env_reward !== null && `env_reward ${short(episode.env_reward)}`,
  );
  return element(
    "header",
    {},
    element("h3", {}, `${facts} · `, element("span", { className: episode.status }, status)),
    element("a", { title: "A link to this episode, with the filters as they are" }, "Link"),
  );
}

function showSeconds(episode) {
  const parts = episode.seconds.map(([name, seconds]) => `${name}\u00a0${short(seconds)}\u00a0s`);
  return parts.length > 0 && element("p", { className: "caption seconds" }, dotted(...parts));
}

// `most` is how many of its tokens may be drawn at first.
function showCard(episode, isChosen, most) {
  const metrics = Object.entries(episode.metrics).map(([name, value]) => `${name}\u00a0${short(value)}`);
  const captions = [
    placeName(episode),
    episode.masked && "Masked: it was graded, but training leaves it out.",
  ];
  const card = element(
    "article",
    { className: isChosen ? "sample chosen" : "sample", tabIndex: -1 },
    showHeading(episode),
    captions.map((caption) => caption && element("p", { className: "caption" }, caption)),
    showWhy(episode),
    element("p", { className: "caption" }, dotted(...metrics)),
    showSeconds(episode),
    showTurns(episode, most),
  );
  card.dataset.key = episode.address;
  return card;
}

// Points each card's link at the view, with that card's episode open.
function linkCards(container, view) {
  for (const card of container.querySelectorAll(".sample")) {
    card.querySelector("header a").href = addressOf({ ...view, episode: card.dataset.key });
  }
}
