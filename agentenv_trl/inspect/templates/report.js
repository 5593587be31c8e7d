"use strict";
// Text from a trace reaches the page through `textContent` alone.

const PAGE_SIZE = 50;
const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");
const short = (number) => String(Number(number.toPrecision(3)));

let groups = [];
let matches = [];
let page = 0;
let selected = null;
let filtering = 0;
let lastSearch = { text: "", hits: null };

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
    return { reward, outcome, result: solved === null ? "unscored" : solved ? "solved" : "unsolved" };
  });
  const rewards = rollouts.map((rollout) => rollout.reward).filter((reward) => reward !== null);
  const mean = rewards.length ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;
  return { ...line, rollouts, mean, chunk, place };
}

// The rollouts that hold `text`, or null once a newer filter has taken over.
async function search(text, ticket) {
  if (lastSearch.text === text) return lastSearch.hits;
  const hits = new Set();
  let chunk, bodies;
  for (const [done, group] of groups.entries()) {
    if (group.chunk !== chunk) {
      byId("count").textContent = `Searching, ${Math.floor((100 * done) / groups.length)}%`;
      chunk = group.chunk;
      bodies = await unpack(chunk.textContent);
      if (ticket !== filtering) return null;
    }
    bodies[group.place].forEach((body, at) => {
      const holds = ([, content]) => content.toLowerCase().includes(text);
      if (body.blocks.some(holds) || body.prompt.some(holds)) hits.add(group.rollouts[at]);
    });
  }
  lastSearch = { text, hits };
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
const ORDERS = {
  latest: (a, b) => (b.step ?? -1) - (a.step ?? -1),
  earliest: (a, b) => (a.step ?? -1) - (b.step ?? -1),
  best: (a, b) => unscoredLast(a, b) || b.mean - a.mean,
  worst: (a, b) => unscoredLast(a, b) || a.mean - b.mean,
};

async function filter() {
  const ticket = ++filtering;
  const wanted = {};
  for (const control of document.querySelectorAll("#filters [id]")) wanted[control.id] = control.value;
  byId("transcripts").setAttribute("aria-busy", "true");
  const hits = wanted.text ? await search(wanted.text.toLowerCase(), ticket) : null;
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
  showPage(0);
  await select(matches[0]);
  if (ticket === filtering) byId("transcripts").setAttribute("aria-busy", "false");
}

const when = (group) => (group.step === null ? group.phase : `${group.phase}, step ${group.step}`);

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
}

function listItem(group) {
  const dots = group.rollouts.slice(0, 8).map((rollout) => element("i", `dot ${rollout.result}`));
  const reward = element("span", "", group.mean === null ? "" : `${group.mean.toFixed(2)} `, ...dots);
  const item = element("button", "", group.task, element("small", "", when(group), reward));
  item.group = group;
  item.setAttribute("aria-current", group === selected);
  item.addEventListener("click", () => select(group));
  return item;
}

function block([kind, text]) {
  const node = element("div", "block", element("pre", "", text));
  node.dataset.kind = kind;
  return node;
}

function folded(label, blocks, open) {
  const node = element("details", "", element("summary", "", label), ...blocks.map(block));
  node.open = open;
  return node;
}

function column(group, rollout, body, ownPrompt) {
  const title = rollout.reward === null ? "Unscored" : `Reward ${short(rollout.reward)}`;
  const edge = group.flat === false && rollout.reward !== null ? rollout.reward - group.mean : null;
  const facts = rollout.result === "unscored" ? [rollout.outcome] : [rollout.result, rollout.outcome];
  const header = element(
    "header",
    "",
    element("b", "", title),
    edge === null ? "" : ` (${edge < 0 ? "" : "+"}${edge.toFixed(2)})`,
    element("small", "", facts.join(" \u00b7 ")),
  );
  const metrics = Object.entries(body.metrics).map(([name, value]) => `${name} ${short(value)}`);
  const blocks = [...(ownPrompt ? body.prompt : []), ...body.blocks].map(block);
  const kind = `rollout ${rollout.result} ${rollout.fits ? "" : "unmatched"}`;
  return element("article", kind, header, ...blocks, element("small", "", metrics.join(" \u00b7 ")));
}

async function select(group) {
  selected = group;
  for (const item of byId("groups").children) item.setAttribute("aria-current", item.group === group);
  if (!group) return byId("group").replaceChildren(element("p", "note", "No transcript matches these filters."));
  const bodies = (await unpack(group.chunk.textContent))[group.place];
  if (selected !== group) return;
  const shared = new Set(bodies.map((body) => JSON.stringify(body.prompt))).size === 1;
  const ranked = group.rollouts.map((rollout, at) => [rollout, bodies[at]]);
  ranked.sort(([a], [b]) => b.fits - a.fits || (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
  // The best stands next to the worst, since their difference is what GRPO learns.
  if (group.flat === false && ranked.every(([rollout]) => rollout.fits)) ranked.splice(1, 0, ranked.pop());
  const world = byId("series").options[group.series + 1].text;
  const facts = [world, when(group), ...(group.flat ? ["all rewards equal"] : [])];
  byId("group").replaceChildren(
    element("h3", "", `${group.task} `, element("small", "", facts.join(" \u00b7 "))),
    bodies[0].tools ? folded("Tools", [["tools", bodies[0].tools]], false) : "",
    shared ? folded("Prompt", bodies[0].prompt, true) : element("small", "bad", "These rollouts got different prompts."),
    element("div", "rollouts", ...ranked.map(([rollout, body]) => column(group, rollout, body, !shared))),
  );
}

async function start() {
  const chunks = [...document.querySelectorAll("script.chunk")];
  const indexes = await Promise.all(chunks.map((chunk) => unpack(chunk.dataset.listing)));
  groups = indexes.flatMap((lines, at) => lines.map((line, place) => toGroup(line, chunks[at], place)));
  const held = groups.reduce((sum, group) => sum + group.rollouts.length, 0);
  const total = Number(document.body.dataset.episodes);
  byId("sample").hidden = held === total;
  byId("sample").textContent =
    `This page holds ${count(held)} of ${count(total)} transcripts: examples of each outcome, then whole groups ` +
    "drawn evenly from the run. The figures above count every episode. For more, open the file that " +
    "`agentenv-trl report --max-megabytes N` writes.";
  byId("filters").addEventListener("input", filter);
  byId("previous").addEventListener("click", () => showPage(page - 1));
  byId("next").addEventListener("click", () => showPage(page + 1));
  for (const link of document.querySelectorAll("[data-outcome]")) {
    link.addEventListener("click", () => {
      byId("outcome").value = link.dataset.outcome;
      byId("transcripts").scrollIntoView();
      filter();
    });
  }
  await filter();
}

start().catch((error) => {
  byId("count").textContent = `This browser could not unpack the transcripts: ${error}`;
});
