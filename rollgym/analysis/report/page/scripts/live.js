// A live page polls a small script for the newest version. Then it loads itself again, and hands on the
// reader's place in the tab's history. When the script has gone, the newest version is the last.

const POLL_MS = 500;
// The page is loaded again only after the reader has done nothing for this long.
const IDLE_MS = 1000;
// It stays at least this many times as long as it took to load.
const STAY_FACTOR = 3;
const READER_EVENTS = ["keydown", "input", "pointerdown", "pointermove", "wheel", "scroll"];

// The newest version, or null if the script cannot be had.
function newestVersion() {
  return new Promise((resolve) => {
    const script = element("script", { src: `${polling.script}?${Date.now()}` });
    script.onload = script.onerror = () => {
      script.remove();
      resolve(script.dataset.version ?? null);
    };
    document.head.append(script);
  });
}

// Whether a server still has the page. This also renews the cached copy, whose date counts only seconds.
async function canLoadAgain() {
  if (location.protocol === "file:") return true;
  try {
    const response = await fetch(location.href, { cache: "reload" });
    await response.blob();
    return response.ok;
  } catch {
    return false;
  }
}

// The chosen episode with those beside it, their prompts, and the addresses that follow them in the list.
function openGroup(chosen) {
  const beside = new Set(groupsBeside(chosen).flat());
  const shown = episodes.filter((episode) => beside.has(episode));
  const digests = shown.flatMap((episode) => [episode, ...episode.segments].map((part) => part.prompt)).filter(Boolean);
  return {
    episodes: shown.map(({ searchText, ...episode }) => episode),
    prompts: Object.fromEntries(digests.map((digest) => [digest, prompts[digest]])),
    later: episodes.slice(episodes.indexOf(shown.at(-1)) + 1).map((episode) => episode.address),
  };
}

function loadAgain({ view, chosen }, attempt) {
  const state = { handedOn: { place: currentPlace(), open: chosen && openGroup(chosen), readings: [...readings], attempt } };
  // The address names the open episode, since the first in the list may become another.
  history.replaceState(state, "", addressOf({ ...view, episode: chosen?.address ?? view.episode }));
  history.scrollRestoration = "manual";
  location.reload();
}

// `shown()` gives the view and the open episode.
function followRun(shown) {
  let lastActive = 0;
  for (const type of READER_EVENTS) addEventListener(type, () => (lastActive = performance.now()), { capture: true, passive: true });
  const isChoosing = () => CSS.supports("selector(:open)") && document.querySelector("select:open");
  const isBusy = () => document.hidden || performance.now() - lastActive < IDLE_MS || isChoosing();

  // Loads the page again if it is time to, or else says how things stand.
  async function poll() {
    const newest = await newestVersion();
    if (newest === polling.version) return "Following the run";
    // If this very step gave the same page before, the page is a copy, and would be loaded for ever.
    const attempt = `${polling.version} to ${newest}`;
    if (attempt === handedOn?.attempt) return "No longer following the run";
    if (!getSelection().isCollapsed) return "Newer episodes will show when no text is selected";
    if (isBusy()) return "Following the run";
    if (!(await canLoadAgain())) return "The page's server does not answer";
    if (!isBusy()) loadAgain(shown(), attempt);
    return "Following the run";
  }

  async function keepPolling() {
    byId("following").textContent = await poll();
    setTimeout(keepPolling, POLL_MS);
  }
  setTimeout(keepPolling, STAY_FACTOR * performance.now());
}
