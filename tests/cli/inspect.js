// Appended to a report: uses its first chart as a reader would, then replaces the page with what it saw.
const problems = [];
addEventListener("error", (event) => problems.push(event.message));
addEventListener("securitypolicyviolation", (event) => problems.push(event.blockedURI));

addEventListener("load", async () => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((element) => element.textContent);
  const settle = () => new Promise((resolve) => setTimeout(resolve, 500));
  const mouse = (target, type, clientX, clientY) =>
    target.dispatchEvent(new MouseEvent(type, { clientX, clientY, bubbles: true, buttons: +(type != "mouseup") }));

  await settle();
  const charts = all(".chart");
  const seen = {
    titles: texts("h1, h2"),
    rows: texts("dl div"),
    ticks: texts(".ytick"),
    marks: charts.map((chart) => all(".trace .point, .trace .box, .hm image", chart).length),
  };

  const surface = charts[0].querySelector(".nsewdrag");
  const mark = charts[0].querySelector(".trace .point").getBoundingClientRect();
  const [x, y] = [mark.x + mark.width / 2, mark.y + mark.height / 2];
  surface.dispatchEvent(new MouseEvent("mousemove", { clientX: x, clientY: y, bubbles: true }));
  await settle();
  seen.hover = texts(".hovertext").join();
  seen.foreign = all("main a:not(.modebar-btn), main img, main script, h1 *").length;

  const width = () => charts[0].layout.xaxis.range[1] - charts[0].layout.xaxis.range[0];
  const before = width();
  mouse(surface, "mousedown", x, y);
  mouse(document, "mousemove", x + 100, y);
  mouse(document, "mouseup", x + 100, y);
  await settle();
  seen.zoom = before / width();

  seen.requests = performance.getEntriesByType("resource").map((entry) => entry.name);
  seen.problems = problems;
  document.documentElement.textContent = `SEEN ${JSON.stringify(seen).replace(/[<>&]/g, (c) => `\\u00${c.charCodeAt(0).toString(16)}`)} SEEN`;
});
