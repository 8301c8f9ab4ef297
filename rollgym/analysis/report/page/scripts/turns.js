// An episode's turns and tokens. Each token is an element, so a long episode draws only a part of them.

// How many tokens of a segment show when the reader unfolds its turn.
const UNFOLDED_TOKENS = 2000;
// Text that is not split into tokens is measured at this rate.
const CHARACTERS_A_TOKEN = 4;
const PREVIEW_CHARACTERS = 200;
// Why a sequence began, by its recorded cause.
const CAUSES = new Map([
  ["restart", "the environment began a new context"],
  ["drop_results", "the context was full, so older tool results were dropped"],
  ["summarize", "the context was full, so the model went on from its summary"],
  ["new", "the agent began another conversation"],
  ["branch", "the agent went on from an earlier turn"],
  ["repeat", "the agent sent a request again"],
  ["edit", "the agent changed its earlier messages"],
  ["tools", "the agent changed its tools"],
  ["thought", "the agent changed or dropped an earlier thought"],
  ["ambiguous", "several earlier turns matched the agent's request"],
]);

// What the reader did to each episode, by its address, so that it looks the same when it is drawn again.
const readings = new Map(handedOn?.readings);

// `blocks` has, by a block's place, how many tokens it was unfolded with, or 0 if it was folded.
// `whole` has the places of the segments whose middle was asked for. `most` is set when it is first chosen.
function readingOf(episode) {
  if (!readings.has(episode.address)) readings.set(episode.address, { blocks: {}, whole: [], most: null });
  return readings.get(episode.address);
}

function sizeOf(segment) {
  if (segment.origin === "restart") return 0;
  return segment.ids ? segment.ids.length : segmentText(segment).length / CHARACTERS_A_TOKEN;
}

function showTokens(segment, start, end) {
  const tokens = document.createDocumentFragment();
  for (let at = start; at < end; at++) {
    const token = element("span", { className: segment.origin }, segment.pieces[at]);
    const logprob = segment.logprobs[at];
    token.title = logprob === undefined ? `id ${segment.ids[at]}` : `id ${segment.ids[at]}, log-prob ${logprob}`;
    if (logprob) token.style.setProperty("--doubt", (0.6 * (1 - Math.exp(logprob / 2))).toFixed(2));
    tokens.append(token);
  }
  return tokens;
}

// A segment's text. If it has over `most` tokens, a button stands for the middle.
function showText(episode, segment, most) {
  const { whole } = readingOf(episode);
  const place = episode.segments.indexOf(segment);
  let length, noun, showPart;
  if (segment.ids) {
    [length, noun] = [segment.ids.length, "more token"];
    showPart = (start, end) => showTokens(segment, start, end);
  } else {
    const characters = [...segmentText(segment)];
    [length, noun] = [characters.length, "more character"];
    showPart = (start, end) => element("span", { className: segment.origin }, characters.slice(start, end).join(""));
    most *= CHARACTERS_A_TOKEN;
  }
  const text = element("p", { className: "tokens", tabIndex: -1 });
  if (length <= most || whole.includes(place)) {
    text.append(showPart(0, length));
    return text;
  }
  const headEnd = Math.floor(most / 3);
  const tailStart = length - headEnd;
  const more = element("button", { className: "more" }, `Show ${counted(tailStart - headEnd, noun)}`);
  more.onclick = () => {
    whole.push(place);
    more.replaceWith(showPart(headEnd, tailStart));
    text.focus({ preventScroll: true });
  };
  text.append(showPart(0, headEnd), more, showPart(tailStart, length));
  return text;
}

const duration = (seconds) => (seconds < 1 ? `${Number((seconds * 1000).toFixed(1))} ms` : `${short(seconds)} s`);

function showSegment(episode, segment, most) {
  if (segment.origin === "logged") return [showText(episode, segment, most)];
  const facts = dotted(
    segment.origin === "env" ? "tool" : "model",
    segment.tokens !== null && counted(segment.tokens, "token"),
    segment.seconds !== null && duration(segment.seconds),
    segment.finish && `ended by ${segment.finish}`,
    segment.reward !== null && `turn reward ${short(segment.reward)}`,
    segment.cut && `${segment.cut} cut`,
  );
  const beam = segment.ranked.map(([text, logprob]) => element("p", { className: "text quiet" }, `${short(logprob)} ${text}`));
  return [element("p", { className: "caption" }, facts), showText(episode, segment, most), ...beam];
}

// A block under a button that folds it. `draw` makes its contents when it is first unfolded.
// `showTurns` gives it `setUnfolded`.
function foldable(className, label, text, draw) {
  const body = element("div", { hidden: true });
  const button = element("button", { className: "plain fold", ariaExpanded: "false" }, label);
  const block = element("div", { className }, button, body);
  block.fullText = text;
  // Shows up to `most` tokens of each segment, or folds it for 0.
  block.show = (most) => {
    if (most && !body.hasChildNodes()) {
      body.append(...draw(most));
      block.drawnWith = most;
    }
    body.hidden = !most;
    button.ariaExpanded = String(most > 0);
  };
  button.onclick = () => block.setUnfolded(body.hidden);
  return block;
}

// A turn is what the model wrote, and the observation that answered it. A summary is shown like one.
function showTurn(episode, segments) {
  const text = segments.map(segmentText).join("");
  const { turn, summary, role } = segments[0];
  const name = turn === null ? "Output" : dotted(summary ? "Summary" : `Turn ${turn}`, role);
  const paid = segments.find((segment) => segment.reward);
  const preview = dotted(paid && `reward ${short(paid.reward)}`, text.slice(0, PREVIEW_CHARACTERS));
  const label = [
    element("strong", {}, name),
    element("span", { className: "preview" }, preview),
  ];
  const draw = (most) => segments.flatMap((segment) => showSegment(episode, segment, most));
  return foldable(summary ? "turn summary" : "turn", label, text, draw);
}

function showRestart(restart, sequences) {
  const label = [
    element("strong", {}, `Sequence ${restart.sequence} of ${sequences}`),
    restart.role && ` · role: ${restart.role}`,
    restart.cause && ` · cause: ${restart.cause}`,
    CAUSES.has(restart.cause) && ` (${CAUSES.get(restart.cause)})`,
    restart.tokens && ` · a new prompt of ${counted(restart.tokens, "token")}`,
  ];
  const prompt = segmentText(restart);
  return foldable("restart", label, prompt, () => [element("p", { className: "text" }, prompt)]);
}

function blockKey(segment) {
  if (segment.origin === "restart") return segment;
  return segment.summary ? `summary ${segment.sequence}` : segment.turn;
}

// An episode of over `most` tokens opens with only its last turn unfolded.
function showTurns(episode, most) {
  const restarts = episode.segments.filter((segment) => segment.origin === "restart");
  const parts = groupBy(episode.segments, blockKey);
  const blocks = [];
  for (const segments of parts.values()) {
    const isRestart = segments[0].origin === "restart";
    blocks.push(isRestart ? showRestart(segments[0], restarts.length + 1) : showTurn(episode, segments));
  }
  const turns = blocks.filter((block) => block.className === "turn");
  const size = episode.segments.reduce((sum, segment) => sum + sizeOf(segment), 0);
  const unfoldedAtFirst = size <= most ? blocks.filter((block) => block.matches(".turn")) : turns.slice(-1);
  const reading = readingOf(episode);
  blocks.forEach((block, place) => {
    block.show(reading.blocks[place] ?? (unfoldedAtFirst.includes(block) ? most : 0));
    block.setUnfolded = (unfolded) => {
      reading.blocks[place] = unfolded ? (block.drawnWith ?? UNFOLDED_TOKENS) : 0;
      block.show(reading.blocks[place]);
    };
  });
  if (blocks.length < 2) return blocks;

  const forAll = (label, unfolded) => {
    const onclick = () => blocks.forEach((block) => block.setUnfolded(unfolded));
    return element("button", { className: "plain", onclick }, label);
  };
  const counts = dotted(counted(turns.length, "turn"), restarts.length && counted(restarts.length + 1, "sequence"));
  const controls = [counts, " · ", forAll("Unfold all", true), " · ", forAll("Fold all", false)];
  return [element("p", { className: "caption" }, controls), ...blocks];
}

// Highlights the heading of each turn that holds the text, folded or not. Nothing is drawn again.
function markTurns(container, text) {
  for (const block of container.querySelectorAll(".turn, .restart")) {
    block.classList.toggle("match", Boolean(text) && searchForm(block.fullText).includes(searchForm(text)));
  }
}
