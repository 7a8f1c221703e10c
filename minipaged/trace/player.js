// The controls: play, pause, slider and keys.
"use strict";

const MILLISECONDS_PER_STEP = 1200;
const byId = (id) => document.getElementById(id);
const trace = JSON.parse(byId("trace").textContent);
const blockIds = blocksToDraw(trace);
const last = trace.frames.length - 1;
let current = 0;
let timer = null;

function show(index) {
  if (last < 0) return;
  current = Math.max(0, Math.min(last, index));
  byId("slider").value = current;
  byId("position").textContent = `Step ${current + 1} of ${last + 1}`;
  byId("sentence").textContent = trace.frames[current].sentence;
  drawFrame(byId("stage"), trace, trace.frames[current], blockIds);
  if (current === last) pause();
}

function pause() {
  clearInterval(timer);
  timer = null;
  byId("play").textContent = "Play";
}

function togglePlay() {
  if (timer !== null) return pause();
  if (current === last) show(0);
  timer = setInterval(() => show(current + 1), MILLISECONDS_PER_STEP);
  byId("play").textContent = "Pause";
}

function jump(index) {
  pause();
  show(index);
}

byId("slider").max = last;
byId("play").onclick = togglePlay;
byId("back").onclick = () => jump(current - 1);
byId("forward").onclick = () => jump(current + 1);
byId("slider").oninput = (event) => jump(Number(event.target.value));
document.onkeydown = (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (move) {
    event.preventDefault(); // or a focused slider would move twice
    jump(current + move);
  }
};
window.onresize = () => show(current);
show(0);
