// Shows one group, with its rollouts side by side.

const when = (group) => (group.step === null ? group.phase : `${group.phase}, step ${group.step}`);

function block([kind, text], part) {
  if (kind === "image") return Object.assign(element("img", "picture"), { src: text, alt: "An image that the model was shown" });
  // The pattern captures, so every second piece is a match.
  const pieces = query?.parts.includes(part) ? text.split(query.pattern) : [text];
  const pre = element("pre", "");
  pieces.forEach((piece, at) => pre.append(at % 2 ? element("mark", "", piece) : piece));
  const node = element("div", "block", pre);
  node.dataset.kind = kind;
  return kind === "traceback" ? folded("Traceback", node, false) : node;
}

// A box that is too short for its content says so, until the reader has scrolled to its end or opened it whole.
function clipped(box) {
  const more = element("button", "more", "More below \u00b7 show all");
  const update = () => (more.hidden = box.scrollHeight - box.scrollTop - box.clientHeight < 2);
  more.addEventListener("click", () => box.classList.add("whole"));
  box.addEventListener("scroll", update);
  box.addEventListener("toggle", update, true);
  new ResizeObserver(update).observe(box);
  box.append(element("div", "edge", more));
  return box;
}

const promptBlocks = (blocks) => blocks.map((each) => block(each, "prompt"));

const promptBox = (blocks) => clipped(element("div", "prompt", ...promptBlocks(blocks)));

function folded(label, content, open) {
  const node = element("details", "", element("summary", "", label), content);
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
  const ending = [...byId("outcome").options].find((option) => option.value === rollout.outcome)?.text ?? rollout.outcome;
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
  const columns = ranked.map(([rollout, body], at) => clipped(column(heading(group, rollout, at + 1), rollout, body, !shared)));
  byId("group").replaceChildren(
    element("h3", "", `${group.task} `, element("small", "", joined([group.series, when(group)]))),
    bodies[0].tools ? folded("Tools", promptBox(toolBlocks(bodies[0])), false) : "",
    shared ? folded("Prompt", promptBox(bodies[0].prompt), true) : element("small", "bad", "These rollouts got different prompts."),
    element("p", "note", aboutRollouts(group)),
    element("div", "rollouts", ...columns),
  );
  byId("group").querySelectorAll(".rollout, .prompt").forEach(scrollToMark);
}

function scrollToMark(box) {
  const mark = box.querySelector("mark")?.getBoundingClientRect();
  const { top, bottom, height } = box.getBoundingClientRect();
  if (mark && mark.bottom > bottom) box.scrollTop = mark.top - top - height / 2;
}
