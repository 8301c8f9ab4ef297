// What the viewer shows is written after the # of the page's address, so that links and Back work.
// A view is an object of texts: each filter, `episode`, `wide` and `curve`. What is unset is left out.

function readAddress() {
  const parts = [...new URLSearchParams(location.hash.slice(1))];
  return Object.fromEntries(parts.filter(([, value]) => value));
}

function addressOf(view) {
  const parts = new URLSearchParams(Object.entries(view).filter(([, value]) => value));
  return `#${String(parts).replaceAll("%2F", "/")}`;
}

let lastAction = null;

// Repeats of one action, such as the letters typed into a box, are one step for Back.
function writeAddress(view, action) {
  const address = addressOf(view);
  if (address === (location.hash || "#")) return;
  if (action && action === lastAction) history.replaceState({}, "", address);
  else history.pushState({}, "", address);
  lastAction = action;
}

// `listener(isLink)` is told whether a link was followed, as opposed to Back or Forward.
function onAddressChange(listener) {
  // Only an entry that this script has not yet seen has no state.
  history.replaceState({}, "");
  addEventListener("popstate", ({ state }) => {
    lastAction = null;
    history.replaceState({}, "");
    listener(state === null);
  });
}
