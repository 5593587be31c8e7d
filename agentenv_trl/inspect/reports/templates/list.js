// The list of groups, a page at a time, and which of them is open.

const PAGE_SIZE = 50;
const MAX_DOTS = 8;

let page = 0;
let selected = null;

const pageOf = (index) => Math.floor(Math.max(0, index) / PAGE_SIZE);

// Shows a page of the list, and its first group.
function showPage(number) {
  listPage(number);
  return select(matches[number * PAGE_SIZE]);
}

// Shows a group with its page of the list, or the first group if no match has that key.
function showKey(key) {
  const index = Math.max(0, matches.findIndex((group) => keyOf(group) === key));
  listPage(pageOf(index));
  const item = byId("groups").children[index % PAGE_SIZE];
  if (item) byId("groups").scrollTop = item.offsetTop - byId("groups").firstChild.offsetTop;
  return select(matches[index]);
}

function listPage(number) {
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

function markSelected() {
  const items = [...byId("groups").children];
  const stop = items.find((item) => item.group === selected) ?? items[0];
  for (const item of items) {
    item.setAttribute("aria-current", item.group === selected);
    item.tabIndex = item === stop ? 0 : -1;
  }
}

async function select(group) {
  selected = group;
  markSelected();
  keepInAddress(group);
  if (!group) {
    const scope = query ? ` The search covered ${byId("scope").selectedOptions[0].text}.` : "";
    const task = byId("task").value ? " A task needs its whole id, in which * stands for any text." : "";
    return byId("group").replaceChildren(element("p", "note", `No transcript matches these filters.${scope}${task}`));
  }
  const bodies = (await unpack(group.chunk.textContent))[group.place];
  if (selected && keyOf(selected) === keyOf(group)) showGroup(group, bodies);
}
