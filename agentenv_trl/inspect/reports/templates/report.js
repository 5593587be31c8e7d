"use strict";
// Text from a trace reaches the page through `textContent` alone.

const PAGE_SIZE = 50;
const MAX_DOTS = 8;
const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");
const several = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const joined = (facts) => facts.filter(Boolean).join(" \u00b7 ");

let groups = [];
let isSample = false;
let matches = [];
let page = 0;
let selected = null;
let filtering = 0;
let query = null;
let lastSearch = { key: "", hits: null };

// That many decimals, or that many significant digits for a number below 1.
function short(number, digits = 3) {
  return String(Number(Math.abs(number) < 1 ? number.toPrecision(digits) : number.toFixed(digits)));
}

// The fewest digits that tell the numbers apart. Those that differ by a rounding error count as equal.
function digitsFor(numbers) {
  const different = new Set(numbers.map((number) => number.toPrecision(12))).size;
  let digits = 3;
  while (digits < 12 && new Set(numbers.map((number) => short(number, digits))).size < different) digits++;
  return digits;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children); // a string becomes a text node
  return node;
}

async function unpack(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).json();
}

function toGroup(line, chunk, place) {
  const rollouts = line.rollouts.map(([reward, solved, outcome]) => {
    const silent = outcome.startsWith("unscored") ? "unscored" : "";
    return { reward, outcome, result: solved === null ? silent : solved ? "solved" : "unsolved" };
  });
  const rewards = rollouts.map((rollout) => rollout.reward).filter((reward) => reward !== null);
  const mean = rewards.length ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;
  return { ...line, rollouts, rewards, mean, chunk, place };
}

const SCOPES = {
  play: ["model", "world"],
  model: ["model"],
  world: ["world"],
  prompt: ["prompt"],
  all: ["model", "world", "prompt"],
};
const author = (kind) => (["assistant", "reasoning", "call"].includes(kind) ? "model" : "world");

// A world's `<think>` holds a zero-width space, so that it is no control token. A reader cannot see it or type it.
function toQuery(text, scope) {
  const characters = [...text.replaceAll("\u200b", "")].map((each) => `\\u{${each.codePointAt(0).toString(16)}}`);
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
    (!wanted.series || group.series === Number(wanted.series)) &&
    (!wanted.phase || group.phase === wanted.phase) &&
    (!wanted.signal || group.flat === (wanted.signal === "equal")) &&
    (!wanted.from || (group.step !== null && group.step >= Number(wanted.from))) &&
    (!wanted.to || (group.step !== null && group.step <= Number(wanted.to))) &&
    group.task.toLowerCase().includes(wanted.task.toLowerCase())
  );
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

async function filter() {
  const ticket = ++filtering;
  const wanted = {};
  for (const control of document.querySelectorAll("#filters [id]")) wanted[control.id] = control.value;
  byId("transcripts").setAttribute("aria-busy", "true");
  query = toQuery(wanted.text, wanted.scope);
  const hits = query && (await search(ticket));
  if (ticket !== filtering) return;
  matches = groups.filter((group) => {
    for (const rollout of group.rollouts) {
      rollout.fits =
        (!wanted.outcome || rollout.outcome === wanted.outcome) &&
        (!wanted.result || rollout.result === wanted.result) &&
        (!hits || hits.has(rollout));
    }
    return groupFits(group, wanted) && group.rollouts.some((rollout) => rollout.fits);
  });
  matches.sort((a, b) => ORDERS[wanted.order](a, b) || byTask(a.task, b.task));
  const episodes = matches.reduce((sum, group) => sum + group.rollouts.filter((rollout) => rollout.fits).length, 0);
  const where = isSample ? ", of those that this page holds" : "";
  byId("matched").textContent = `${several(episodes, "episode")} in ${several(matches.length, "group")}${where}`;
  await showPage(0);
  if (ticket === filtering) byId("transcripts").setAttribute("aria-busy", "false");
}

const when = (group) => (group.step === null ? group.phase : `${group.phase}, step ${group.step}`);

// Shows a page of the list, and its first group.
function showPage(number) {
  page = number;
  const start = page * PAGE_SIZE;
  const shown = matches.slice(start, start + PAGE_SIZE);
  byId("groups").replaceChildren(...shown.map(listItem));
  byId("groups").scrollTop = 0;
  byId("count").textContent = shown.length
    ? `${count(start + 1)}\u2013${count(start + shown.length)} of ${count(matches.length)} groups`
    : "No groups";
  byId("previous").disabled = page === 0;
  byId("next").disabled = start + PAGE_SIZE >= matches.length;
  return select(shown[0]);
}

function listItem(group) {
  const dots = group.rollouts.slice(0, MAX_DOTS).map((rollout) => element("i", `dot ${rollout.result}`));
  const more = group.rollouts.length > MAX_DOTS ? ` +${group.rollouts.length - MAX_DOTS}` : "";
  const reward = element("span", "", group.mean === null ? "" : `${short(group.mean, 2)} `, ...dots, more);
  const item = element("button", "", group.task, element("small", "", when(group), reward));
  item.group = group;
  item.addEventListener("click", () => select(group));
  return item;
}

// The list is one stop for Tab, and these keys move within it.
function moveInList(event) {
  const { previousElementSibling, nextElementSibling } = event.target;
  const { firstChild, lastChild } = byId("groups");
  const item = { ArrowUp: previousElementSibling, ArrowDown: nextElementSibling, Home: firstChild, End: lastChild }[event.key];
  if (item === undefined) return;
  event.preventDefault();
  if (!item?.group) return;
  item.focus();
  select(item.group);
}

function block([kind, text], part) {
  if (kind === "image") return Object.assign(element("img", "picture"), { src: text, alt: "An image that the model was shown" });
  // The pattern captures, so every second piece is a match.
  const pieces = query?.parts.includes(part) ? text.split(query.pattern) : [text];
  const pre = element("pre", "");
  pieces.forEach((piece, at) => pre.append(at % 2 ? element("mark", "", piece) : piece));
  const node = element("div", "block", pre);
  node.dataset.kind = kind;
  return node;
}

const promptBlocks = (blocks) => blocks.map((each) => block(each, "prompt"));

function folded(label, blocks, open) {
  const node = element("details", "", element("summary", "", label), ...promptBlocks(blocks));
  node.open = open || node.querySelector("mark") !== null;
  return node;
}

function advantage(group, rollout) {
  if (group.flat !== false || rollout.reward === null) return "";
  const isMean = rollout.reward.toPrecision(12) === group.mean.toPrecision(12);
  const edge = isMean ? 0 : rollout.reward - group.mean;
  return `advantage ${edge > 0 ? "+" : ""}${short(edge)}`;
}

function heading(group, rollout, place) {
  const title = rollout.reward === null ? "Unscored" : `Reward ${short(rollout.reward, digitsFor(group.rewards))}`;
  const ending = [...byId("outcome").options].find((option) => option.value === rollout.outcome).text;
  const isSingledOut = rollout.fits && !group.rollouts.every((each) => each.fits);
  return element(
    "header",
    "",
    element("small", "place", group.rollouts.length > 1 ? `${place} of ${group.rollouts.length}` : ""),
    element("b", "", title),
    element("small", "", joined([rollout.result !== "unscored" && rollout.result, advantage(group, rollout)])),
    element("small", "", ending),
    element("small", "matches", isSingledOut ? "Matches the filters" : ""),
  );
}

function column(header, rollout, body, ownPrompt) {
  return element(
    "article",
    `rollout ${rollout.result} ${rollout.fits ? "" : "unmatched"}`,
    header,
    ...promptBlocks(ownPrompt ? body.prompt : []),
    ...body.blocks.map((each) => block(each, author(each[0]))),
    element("small", "", joined(Object.entries(body.metrics).map(([name, value]) => `${name} ${short(value)}`))),
  );
}

function aboutRollouts(group) {
  const size = several(group.rollouts.length, "rollout");
  if (group.flat === null) return size;
  if (group.flat) return `${size}. Their rewards are all equal, so none has an advantage.`;
  const mean = short(group.mean, digitsFor(group.rewards));
  return `${size}. The advantage is a reward minus the group's mean, ${mean}, before the trainer scales it.`;
}

function showGroup(group, bodies) {
  const shared = new Set(bodies.map((body) => JSON.stringify(body.prompt))).size === 1;
  const ranked = group.rollouts.map((rollout, at) => [rollout, bodies[at]]);
  ranked.sort(([a], [b]) => b.fits - a.fits || (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
  // The best stands next to the worst, since their difference is what GRPO learns.
  if (group.flat === false && ranked.every(([rollout]) => rollout.fits)) {
    ranked.splice(1, 0, ...ranked.splice(group.rewards.length - 1, 1));
  }
  const columns = ranked.map(([rollout, body], at) => column(heading(group, rollout, at + 1), rollout, body, !shared));
  const world = byId("series").options[group.series + 1].text;
  byId("group").replaceChildren(
    element("h3", "", `${group.task} `, element("small", "", joined([world, when(group)]))),
    bodies[0].tools ? folded("Tools", toolBlocks(bodies[0]), false) : "",
    shared ? folded("Prompt", bodies[0].prompt, true) : element("small", "bad", "These rollouts got different prompts."),
    element("p", "note", aboutRollouts(group)),
    element("div", "rollouts", ...columns),
  );
  byId("group").querySelectorAll(".rollout, details pre").forEach(scrollToMark);
}

function scrollToMark(box) {
  const mark = box.querySelector("mark")?.getBoundingClientRect();
  const { top, bottom, height } = box.getBoundingClientRect();
  if (mark && mark.bottom > bottom) box.scrollTop = mark.top - top - height / 2;
}

async function select(group) {
  selected = group;
  for (const item of byId("groups").children) {
    item.setAttribute("aria-current", item.group === group);
    item.tabIndex = item.group === group ? 0 : -1;
  }
  if (!group) {
    const scope = query ? ` The search covered ${byId("scope").selectedOptions[0].text}.` : "";
    return byId("group").replaceChildren(element("p", "note", `No transcript matches these filters.${scope}`));
  }
  const bodies = (await unpack(group.chunk.textContent))[group.place];
  if (selected === group) showGroup(group, bodies);
}

function showOutcome(outcome) {
  byId("filters").reset();
  byId("outcome").value = outcome;
  filter();
}

async function start() {
  // After Back, a browser puts the old values into the filters without an event. It has done so by `pageshow`.
  const shown = new Promise((resolve) => addEventListener("pageshow", resolve));
  const chunks = [...document.querySelectorAll("script.chunk")];
  const indexes = await Promise.all(chunks.map((chunk) => unpack(chunk.dataset.listing)));
  groups = indexes.flatMap((lines, at) => lines.map((line, place) => toGroup(line, chunks[at], place)));
  const held = groups.reduce((sum, group) => sum + group.rollouts.length, 0);
  const total = Number(document.body.dataset.episodes);
  isSample = held < total;
  byId("sample").hidden = !isSample;
  byId("sample").textContent =
    `This page holds ${count(held)} of ${count(total)} transcripts: examples of each outcome, then whole groups ` +
    "drawn evenly from the run. The figures above count every episode. For more, open the file that " +
    "`agentenv-trl report --max-megabytes N` writes.";
  byId("filters").addEventListener("input", filter);
  byId("previous").addEventListener("click", () => showPage(page - 1));
  byId("next").addEventListener("click", () => showPage(page + 1));
  byId("clear").addEventListener("click", () => showOutcome(""));
  byId("groups").addEventListener("keydown", moveInList);
  for (const link of document.querySelectorAll("[data-outcome]")) {
    link.addEventListener("click", () => {
      showOutcome(link.dataset.outcome);
      byId("outcome").focus({ preventScroll: true });
      byId("transcripts").scrollIntoView();
    });
  }
  await shown;
  await filter();
}

start().catch((error) => {
  byId("count").textContent = `This browser could not unpack the transcripts: ${error}`;
});
