const kernels = [...document.querySelectorAll(".kernel")];
const edges = [...document.querySelectorAll("path")];
const main = document.querySelector("main");
const graph = document.querySelector("nav");
let current = 0;

function choose(number) {
  const kernel = kernels[number];
  if (!kernel) return;
  kernels[current].removeAttribute("aria-current");
  kernel.setAttribute("aria-current", "true");
  current = number;
  const shown = [`details-${number}`, `source-${kernel.dataset.source}`];
  for (const part of main.children) part.hidden = !shown.includes(part.id);
  main.scrollTo(0, 0);
  for (const edge of edges) {
    const touches = [edge.dataset.from, edge.dataset.to].includes(String(number));
    edge.classList.toggle("chosen", touches);
    if (touches) edge.parentNode.querySelector("circle").before(edge); // over the other edges
  }
}

// Not scrollIntoView, which would also scroll a notebook around the page.
function goTo(number) {
  choose(number);
  const box = kernels[current].getBoundingClientRect();
  const pane = graph.getBoundingClientRect();
  if (box.top < pane.top || box.bottom > pane.bottom) graph.scrollBy(0, box.top - pane.top - 40);
  kernels[current].focus({ preventScroll: true });
}

kernels.forEach((kernel, number) => kernel.addEventListener("click", () => choose(number)));
main.addEventListener("click", ({ target }) => {
  if (target.dataset.kernel) goTo(Number(target.dataset.kernel));
});
graph.addEventListener("keydown", (event) => {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (step && kernels.length) {
    event.preventDefault();
    goTo(current + step);
  }
});
choose(0);
