"use strict";
// The page's scripts are joined into one. Text from a trace reaches the page through `textContent` alone.

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");
const several = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const joined = (facts) => facts.filter(Boolean).join(" \u00b7 ");
// In a notebook's cell the page has none.
const hasAddress = ["file:", "http:", "https:"].includes(location.protocol);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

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
