// Keeps the report of a run in progress up to date, in place, so that the reader loses nothing.
//
// A page that was opened from a file may not fetch anything, but it may show its own file in a hidden frame. The copy in
// that frame runs this script too, and hands its content over if it is newer.

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 30000;

const root = document.documentElement;
const isLive = () => root.hasAttribute("data-live");
const parentsVersion = window === parent ? null : new URLSearchParams(location.search).get("since");

function handOver() {
  const send = (html) => parent.postMessage(html, location.protocol === "file:" ? "*" : location.origin);
  if (parentsVersion === root.dataset.written) send("");
  else addEventListener("DOMContentLoaded", () => send(root.outerHTML));
}

// The file's content if it has changed. A file that is gone, or that is no report, gives no answer.
async function newerPage() {
  const frame = Object.assign(element("iframe", ""), { hidden: true });
  const listening = new AbortController();
  frame.src = `?since=${root.dataset.written}&at=${Date.now()}`;
  const html = await new Promise((resolve) => {
    const hear = (event) => event.source === frame.contentWindow && resolve(event.data);
    addEventListener("message", hear, { signal: listening.signal });
    setTimeout(resolve, PATIENCE_MILLISECONDS);
    document.body.append(frame);
  });
  listening.abort();
  frame.remove();
  return html && new DOMParser().parseFromString(html, "text/html");
}

// Replacing the figures would end a selection in them, or a click that has begun.
const isInUse = () =>
  document.querySelector("button:active, summary:active") !== null ||
  (!getSelection().isCollapsed && byId("figures").contains(getSelection().anchorNode));

// A tab that was opened on a live page never stops looking, since a run that has stopped may be resumed.
async function follow() {
  if (!isLive() || !hasAddress) return;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    const newer = !document.hidden && !isInUse() && (await newerPage());
    if (newer) await takeOver(newer);
  }
}

async function takeOver(newer) {
  const held = await readGroups(all("script.chunk", newer));
  if (isInUse() || byId("transcripts").getAttribute("aria-busy") === "true") return; // The next poll brings it again.
  root.dataset.written = newer.documentElement.dataset.written;
  root.toggleAttribute("data-live", newer.documentElement.hasAttribute("data-live"));
  // The open group stays, even if the newer page's sample lacks it.
  if (selected && !held.some((group) => keyOf(group) === keyOf(selected))) held.push(selected);
  keepingScroll(() => {
    replaceFigures(newer.getElementById("figures"));
    for (const list of all("select[data-from-traces]")) addOptions(list, newer.getElementById(list.id));
    useGroups(held);
    showStatus();
  });
  await filter(() => keepingScroll(updateList));
}

// What is in the middle of the window stays there, however much grows above it.
function keepingScroll(change) {
  const anchor = all("section[id], .browser").findLast((each) => each.getBoundingClientRect().top < innerHeight / 2);
  const top = () => byId(anchor.id)?.getBoundingClientRect().top;
  const before = anchor && scrollY > 0 ? top() : undefined;
  const result = change();
  if (before !== undefined) scrollBy(0, (top() ?? before) - before);
  return result;
}

function replaceFigures(newer) {
  const figures = byId("figures");
  const open = new Set(all("details[open]", figures).map((each) => each.dataset.key));
  const scrolled = new Map(all("section[id] > .panel", figures).map((each) => [each.parentNode.id, each.scrollLeft]));
  const nameOf = (node) => node?.dataset.filters ?? node?.closest("details")?.dataset.key;
  const focused = figures.contains(document.activeElement) && nameOf(document.activeElement);
  figures.replaceWith(newer);
  for (const each of all("details", newer)) each.open = open.has(each.dataset.key);
  for (const each of all("section[id] > .panel", newer)) each.scrollLeft = scrolled.get(each.parentNode.id) ?? 0;
  all("button, summary", newer).find((each) => nameOf(each) === focused)?.focus({ preventScroll: true });
}

// Options are only added, so a choice stays, and so does a menu that is open.
function addOptions(list, newer) {
  const known = new Set([...list.options].map((option) => option.value));
  list.append(...[...newer.options].filter((option) => !known.has(option.value)));
  list.parentNode.hidden = newer.parentNode.hidden;
}

// A reader at the top of the list sees new groups arrive. Anywhere else, the list holds still.
function updateList() {
  const list = byId("groups");
  const items = () => [...list.children];
  const indexOf = (group) => (group ? matches.findIndex((each) => keyOf(each) === keyOf(group)) : -1);
  const itemOf = (group) => items().find((item) => group && keyOf(item.group) === keyOf(group));
  const isInView = (item) => item.getBoundingClientRect().bottom > list.getBoundingClientRect().top;
  const first = (page > 0 || list.scrollTop > 0) && items().find((item) => isInView(item) && indexOf(item.group) >= 0);
  const offset = first && first.offsetTop - list.scrollTop;
  const focused = document.activeElement?.group;
  listPage(first ? pageOf(indexOf(first.group)) : 0);
  if (first) list.scrollTop = itemOf(first.group).offsetTop - offset;
  itemOf(focused)?.focus({ preventScroll: true });
  const same = matches[indexOf(selected)];
  // A group is drawn again only if more of its rollouts have ended.
  if (!same || same.rollouts.length !== selected.rollouts.length) return select(same ?? matches[page * PAGE_SIZE]);
  selected = same;
  markSelected();
}

function showStatus() {
  const time = new Date(root.dataset.written / 1000).toLocaleString();
  byId("live")?.replaceChildren(`Live as of ${time}. This page updates itself while the run goes on.`);
}
