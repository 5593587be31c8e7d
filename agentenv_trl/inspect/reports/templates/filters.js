// Which groups are listed, and in what order. The address holds the filters, so they survive a reload.

let groups = [];
let isSample = false;
let matches = [];
let filtering = 0;
let query = null;
let lastSearch = { key: "", hits: null };

function toGroup(line, chunk, place) {
  const rollouts = line.rollouts.map(([reward, solved, outcome, error, [called, mistake, fault]]) => {
    const silent = outcome.startsWith("unscored") ? "unscored" : "";
    const result = solved === null ? silent : solved ? "solved" : "unsolved";
    return { reward, outcome, error, result, tools: { called, mistake, fault } };
  });
  const rewards = rollouts.map((rollout) => rollout.reward).filter((reward) => reward !== null);
  const mean = rewards.length ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;
  return { ...line, rollouts, rewards, mean, chunk, place };
}

const keyOf = (group) => `${group.id} ${group.series}`;

const SCOPES = {
  play: ["model", "world"],
  model: ["model"],
  world: ["world"],
  prompt: ["prompt"],
  all: ["model", "world", "prompt"],
};
const author = (kind) => (["assistant", "reasoning", "call", "malformed"].includes(kind) ? "model" : "world");

const literal = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;

// A world's `<think>` holds a zero-width space, so that it is no control token. A reader cannot see it or type it.
function toQuery(text, scope) {
  const characters = [...text.replaceAll("\u200b", "")].map(literal);
  if (!characters.length) return null;
  return { pattern: new RegExp(`(${characters.join("\\u200b*")})`, "iu"), parts: SCOPES[scope], key: `${scope} ${text}` };
}

const toolBlocks = (body) => (body.tools ? [["tools", body.tools]] : []);

function holds(body, { pattern, parts }) {
  return (
    body.blocks.some(([kind, text]) => kind !== "image" && parts.includes(author(kind)) && pattern.test(text)) ||
    (parts.includes("prompt") && [...body.prompt, ...toolBlocks(body)].some(([kind, text]) => kind !== "image" && pattern.test(text)))
  );
}

// The rollouts that hold the text, or null once a newer filter has taken over.
async function search(ticket) {
  if (lastSearch.key === query.key) return lastSearch.hits;
  const hits = new Set();
  let chunk, bodies;
  for (const [done, group] of groups.entries()) {
    if (group.chunk !== chunk) {
      byId("count").textContent = `Searching, ${Math.floor((100 * done) / groups.length)}%`;
      chunk = group.chunk;
      bodies = await unpack(chunk.textContent);
      if (ticket !== filtering) return null;
    }
    bodies[group.place].forEach((body, at) => holds(body, query) && hits.add(group.rollouts[at]));
  }
  lastSearch = { key: query.key, hits };
  return hits;
}

function groupFits(group, wanted) {
  return (
    (!wanted.series || group.series === wanted.series) &&
    (!wanted.phase || group.phase === wanted.phase || (group.step === null && `${group.phase}, no step` === wanted.phase)) &&
    (!wanted.signal || group.flat === (wanted.signal === "equal")) &&
    (!wanted.from || (group.step !== null && group.step >= Number(wanted.from))) &&
    (!wanted.to || (group.step !== null && group.step <= Number(wanted.to)))
  );
}

function rolloutFits(rollout, wanted) {
  const tools = rollout.tools[wanted.calls || "called"];
  return (
    (!wanted.outcome || rollout.outcome === wanted.outcome) &&
    (!wanted.error || rollout.error === wanted.error) &&
    (!wanted.result || rollout.result === wanted.result) &&
    (wanted.tool ? tools.includes(wanted.tool) : !wanted.calls || tools.length > 0)
  );
}

// A task is named by its whole id, in which `*` stands for any text.
function taskPattern(text) {
  const pieces = (text.trim() || "*").split(/\*+/).map((piece) => [...piece].map(literal).join(""));
  return new RegExp(`^${pieces.join(".*")}$`, "su");
}

const byTask = new Intl.Collator("en", { numeric: true }).compare;
const unscoredLast = (a, b) => (a.mean === null) - (b.mean === null);
// An evaluation has a step too, and may fill twenty pages with single games.
const trainingFirst = (a, b) => (b.phase === "train") - (a.phase === "train");
const ORDERS = {
  latest: (a, b) => trainingFirst(a, b) || (b.step ?? -1) - (a.step ?? -1),
  earliest: (a, b) => trainingFirst(a, b) || (a.step ?? -1) - (b.step ?? -1),
  best: (a, b) => unscoredLast(a, b) || b.mean - a.mean,
  worst: (a, b) => unscoredLast(a, b) || a.mean - b.mean,
};

async function readGroups(chunks) {
  const listings = await Promise.all(chunks.map((chunk) => unpack(chunk.dataset.listing)));
  return listings.flatMap((lines, at) => lines.map((line, place) => toGroup(line, chunks[at], place)));
}

function useGroups(held) {
  groups = held;
  lastSearch = { key: "", hits: null };
  const episodes = groups.reduce((sum, group) => sum + group.rollouts.length, 0);
  const total = Number(byId("figures").dataset.episodes);
  const more = isLive()
    ? "The report holds more once the run has ended."
    : "For more, open the file that `agentenv-trl report --max-megabytes N` writes.";
  isSample = episodes < total;
  byId("sample").hidden = !isSample;
  byId("sample").textContent =
    `This page holds ${count(episodes)} of ${count(total)} transcripts: examples of each outcome and error, the last step, then ` +
    `whole groups drawn evenly from the run. The figures above count every episode. ${more}`;
}

const controls = () => all("#filters input, #filters select");

// Finds the matches, and has `show` list them.
async function filter(show = () => showPage(0)) {
  const ticket = ++filtering;
  const wanted = Object.fromEntries(controls().map((control) => [control.id, control.value]));
  byId("transcripts").setAttribute("aria-busy", "true");
  query = toQuery(wanted.text, wanted.scope);
  const hits = query && (await search(ticket));
  if (ticket !== filtering) return;
  const task = taskPattern(wanted.task);
  matches = groups.filter((group) => {
    for (const rollout of group.rollouts) rollout.fits = rolloutFits(rollout, wanted) && (!hits || hits.has(rollout));
    return groupFits(group, wanted) && task.test(group.task) && group.rollouts.some((rollout) => rollout.fits);
  });
  matches.sort((a, b) => ORDERS[wanted.order](a, b) || byTask(a.task, b.task));
  const episodes = matches.reduce((sum, group) => sum + group.rollouts.filter((rollout) => rollout.fits).length, 0);
  const where = isSample ? ", of those that this page holds" : "";
  byId("matched").textContent = `${several(episodes, "episode")} in ${several(matches.length, "group")}${where}`;
  await show();
  if (ticket === filtering) byId("transcripts").setAttribute("aria-busy", "false");
}

function setFilters(values) {
  byId("filters").reset();
  for (const control of controls().filter((each) => each.id in values)) setControl(control, String(values[control.id]));
}

// A filter that no episode has yet lists nothing. It must not turn into "any".
function setControl(control, value) {
  const lacksIt = control.options && ![...control.options].some((option) => option.value === value);
  if (lacksIt && !control.hasAttribute("data-from-traces")) return;
  if (lacksIt) control.add(new Option(value, value));
  control.value = value;
}

const filtersInAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function keepInAddress(group) {
  const changed = controls().filter((control) => (control.options ? control.selectedIndex > 0 : control.value));
  const kept = new URLSearchParams(changed.map((control) => [control.id, control.value]));
  if (group) kept.set("group", keyOf(group));
  try {
    if (hasAddress) history.replaceState(null, "", `#${kept}`);
  } catch {
    // Browsers limit how often a page may do this, and the next change tries again.
  }
}
