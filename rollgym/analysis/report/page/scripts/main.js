// Keeps the page in step with the view, and turns what the reader does into a new view.

// After a letter, the open episode stays this long, even if it no longer matches.
const TYPING_PAUSE_MS = 300;

let view = {};
// What is drawn now, so that nothing is drawn twice.
const drawn = { episode: undefined, wide: false, curve: null, chartsWidth: 0 };
let typingTimer;

function drawCurves() {
  byId("curve").value = drawn.curve;
  drawn.chartsWidth = byId("charts").clientWidth;
  showCurves(drawn.curve, (split, step) => {
    go({ curve: view.curve, split, step: String(step) });
    jumpTo(byId("episodes"));
  });
}

function drawEpisode() {
  const episode = view.episode ? episodeByAddress.get(view.episode) : listed[0];
  const wide = Boolean(view.wide);
  byId("browser").classList.toggle("wide", wide);
  byId("wide").ariaPressed = String(wide);
  if (!episode) showNoGroup(view.episode ? `This page does not hold ${view.episode}.` : "No episode on this page matches.");
  else if (episode !== drawn.episode || wide !== drawn.wide) showGroup(episode, wide);
  Object.assign(drawn, { episode, wide });
  markOpenEpisode();
}

function markOpenEpisode() {
  markInList(drawn.episode);
  markTurns(group, view.text);
  const place = listed.indexOf(drawn.episode);
  byId("previous").disabled = place <= 0;
  byId("next").disabled = place === listed.length - 1;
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

function jumpTo(target, focused = target) {
  target.scrollIntoView();
  focused?.focus({ preventScroll: true });
}

const chosenCard = () => group.querySelector(".chosen");

// Opens an episode that was named outside the list. Filters that would hide it are cleared.
function reveal(address) {
  const kept = matches(episodeByAddress.get(address), view) ? view : { curve: view.curve, wide: view.wide };
  go({ ...kept, episode: address });
  jumpTo(byId("browser"), chosenCard());
}

function followAddress() {
  view = readAddress();
  draw();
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
    chosenCard()?.focus();
  };
  byId("clear").onclick = () => go({ curve: view.curve, wide: view.wide, episode: drawn.episode?.address });

  moveWithArrows(list, (row) => go({ ...view, episode: row.dataset.address }, { action: "arrows" }));
  byId("browser").onclick = (event) => {
    const button = event.target.closest("[data-address]");
    if (!button) return;
    const isMouseInList = list.contains(button) && event.detail > 0;
    go({ ...view, episode: button.dataset.address });
    if (!isMouseInList) chosenCard().focus({ preventScroll: true });
  };
  group.onkeydown = (event) => {
    if (event.key !== "Escape") return;
    if (view.wide) go({ ...view, wide: null });
    list.querySelector("[tabindex='0']")?.focus();
  };
  for (const [id, step] of [["previous", -1], ["next", 1]]) {
    byId(id).onclick = () => go({ ...view, episode: listed[listed.indexOf(drawn.episode) + step].address });
  }
  byId("wide").onclick = () => go({ ...view, wide: view.wide ? null : "1" });

  for (const button of document.querySelectorAll("[data-episode]")) button.onclick = () => reveal(button.dataset.episode);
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
followAddress();
if (view.episode) jumpTo(byId("browser"), chosenCard());
else if (FILTERS.some((name) => view[name])) jumpTo(byId("episodes"));
