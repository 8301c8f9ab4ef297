// Keeps the page in step with the view, and turns what the reader does into a new view.

// After a letter, the open episode stays this long, even if it no longer matches.
const TYPING_PAUSE_MS = 300;
const MOVES = [{ id: "previous", label: "Previous", step: -1 }, { id: "next", label: "Next", step: 1 }];

let view = {};
// What is drawn now, so that nothing is drawn twice.
const drawn = { episode: undefined, wide: false, curve: null, chartsWidth: 0 };
let typingTimer;

function drawCurves() {
  byId("curve").value = drawn.curve;
  drawn.chartsWidth = byId("charts").clientWidth;
  showCurves(drawn.curve, (split, step) => {
    const place = checkpoints ? { run: runs[checkpoints.indexOf(step)] } : { split, step: String(step) };
    go({ curve: view.curve, ...place });
    jumpTo(byId("episodes"));
  });
}

function drawEpisode() {
  const episode = view.episode ? episodeByAddress.get(view.episode) : listed[0];
  const wide = Boolean(view.wide);
  if (wide !== drawn.wide) keepingPlaceInCard(() => byId("browser").classList.toggle("wide", wide));
  byId("wide").ariaPressed = String(wide);
  if (!episode) showNoGroup(view.episode ? `This page does not hold ${view.episode}.` : "No episode on this page matches.");
  else if (episode !== drawn.episode) showGroup(episode, wide);
  Object.assign(drawn, { episode, wide });
  markOpenEpisode();
}

function markOpenEpisode() {
  markInList(drawn.episode);
  markTurns(group, view.text);
  linkCards(group, view);
  for (const { id, label, step } of MOVES) {
    byId(id).disabled = !neighbourOf(drawn.episode, step, view);
    byId(id).textContent = view.change ? `${label} task` : label;
  }
}

function draw({ typing = false } = {}) {
  showFilters(view);
  showList(view);
  clearTimeout(typingTimer);
  if (typing) {
    markOpenEpisode();
    typingTimer = setTimeout(drawEpisode, TYPING_PAUSE_MS);
  } else {
    drawEpisode();
  }
  const curve = [view.curve, metric, "reward"].find((figure) => curveFigures.includes(figure)) ?? curveFigures[0];
  if (curve && curve !== drawn.curve) {
    drawn.curve = curve;
    drawCurves();
  }
}

function go(next, { action = null, typing = false } = {}) {
  view = next;
  draw({ typing });
  writeAddress(view, action);
}

// The view without its filters.
const unfiltered = () => ({ curve: view.curve, wide: view.wide });

// Opens an episode that was named outside the list. Filters that would hide it are cleared.
function reveal(address) {
  const kept = matches(episodeByAddress.get(address), view) ? view : unfiltered();
  go({ ...kept, episode: address });
  jumpToCard();
}

// Opens a task that fell or rose, and lists the others that did.
function revealChange({ change, run }, address) {
  go({ ...unfiltered(), change, run: runs.length > 2 ? run : null, episode: address });
  jumpToCard();
}

function listFlagged({ flag, run }) {
  go({ curve: view.curve, flag, run: runs.length > 1 ? run : null });
  jumpTo(byId("episodes"));
}

function followAddress(isLink) {
  view = readAddress();
  draw();
  if (!isLink) return;
  if (view.episode) jumpToCard();
  else if (FILTERS.some((name) => view[name])) jumpTo(byId("episodes"));
}

function onFilter({ target: field }) {
  const next = { ...view, [field.name]: field.value };
  // The open episode stays open for as long as it matches.
  const stays = drawn.episode && matches(drawn.episode, next);
  next.episode = stays ? drawn.episode.address : null;
  const typing = field.tagName === "INPUT";
  go(next, { action: typing ? field.name : null, typing });
}

function listen() {
  filters.oninput = onFilter;
  filters.onsubmit = (event) => event.preventDefault();
  filters.onkeydown = (event) => {
    if (event.key !== "Enter" || event.target.tagName !== "INPUT") return;
    draw();
    if (chosenCard()) jumpToCard();
  };
  byId("clear").onclick = () => go({ ...unfiltered(), episode: drawn.episode?.address });

  moveWithArrows(list, (row) => go({ ...view, episode: row.dataset.address }, { action: "arrows" }));
  byId("browser").onclick = (event) => {
    const button = event.target.closest("[data-address]");
    if (!button) return;
    const isClick = event.detail > 0;
    const isInList = list.contains(button);
    go({ ...view, episode: button.dataset.address });
    if (!isClick || isBelowWindow(chosenCard())) jumpToCard();
    else if (!isInList) chosenCard().focus({ preventScroll: true });
  };
  group.onkeydown = (event) => {
    if (event.key !== "Escape") return;
    if (view.wide) go({ ...view, wide: null });
    list.querySelector("[tabindex='0']")?.focus();
  };
  for (const { id, step } of MOVES) {
    byId(id).onclick = () => go({ ...view, episode: neighbourOf(drawn.episode, step, view).address });
  }
  byId("wide").onclick = () => go({ ...view, wide: view.wide ? null : "1" });

  for (const button of document.querySelectorAll("[data-episode]")) {
    const changes = button.closest(".changes");
    const address = button.dataset.episode;
    button.onclick = () => (changes ? revealChange(changes.dataset, address) : reveal(address));
  }
  for (const button of document.querySelectorAll("[data-flag]")) button.onclick = () => listFlagged(button.dataset);
  for (const changes of document.querySelectorAll(".changes")) moveWithArrows(changes);
  // Following these links would replace the view in the address.
  for (const link of document.querySelectorAll("nav a")) {
    link.onclick = (event) => {
      event.preventDefault();
      jumpTo(document.querySelector(link.hash));
    };
  }

  byId("curve").onchange = (event) => go({ ...view, curve: event.target.value });
  addEventListener("resize", () => {
    if (byId("charts").clientWidth !== drawn.chartsWidth) drawCurves();
  });
  onAddressChange(followAddress);
}

fillMenus();
byId("curve").append(...curveFigures.map((figure) => new Option(figure, figure)));
byId("curves").hidden = !curves.length;
listen();
followAddress(!handedOn);
if (handedOn) {
  returnTo(handedOn.place);
  // Once the browser can no longer put its own idea of the place over ours, Back needs it again.
  addEventListener("pageshow", () => setTimeout(() => (history.scrollRestoration = "auto")));
}
if (polling) followRun(() => ({ view, chosen: drawn.episode }));
