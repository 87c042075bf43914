// Shows the best and the worst group of one logged step, with controls for choosing the step.

const score = (name, value, kind = "") => html("span", { class: `score ${kind}` }, `${name} `, html("b", {}, value));
const fields = (pairs) => html("dl", {}, pairs.flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]));

function messageView({ role, name, turn, reward, reasoning, content, calls, images }, thumbnails) {
  const heading = html(
    "div",
    { class: "scores" },
    score(role, name),
    turn !== null && score("turn", turn),
    reward !== null && score("reward", formatNumber(reward)),
  );
  return html(
    "div",
    { class: role === "assistant" ? "message" : "message given" },
    heading,
    reasoning !== "" && html("pre", { class: "reasoning" }, reasoning),
    (content !== "" || calls === "") && html("pre", {}, content),
    calls !== "" && html("pre", { class: "calls" }, calls),
    imagesView(images, thumbnails, "message"),
  );
}

function transcriptView({ messages, omitted, ending, crashed }, thumbnails) {
  const views = messages.map((message) => messageView(message, thumbnails));
  if (omitted) views.splice(views.length / 2, 0, html("p", { class: "note" }, `${omitted} messages not shown`));
  return html("div", { class: "transcript" }, views, html("p", { class: crashed ? "warning" : "note" }, ending));
}

function completionView({ text, transcript, reward, rewards, advantage, length, finished, extras }, thumbnails) {
  const scores = html(
    "div",
    { class: "scores" },
    reward !== null && score("reward", formatNumber(reward), "total"),
    rewards.map(([name, value]) => score(name, formatNumber(value))),
    (reward !== null || Boolean(advantage)) && score("advantage", formatNumber(advantage)),
    score("tokens", length),
    !finished && html("span", { class: "score warning" }, "truncated"),
  );
  const push = advantage > 0 ? "raised" : advantage < 0 ? "lowered" : "";
  const reply = transcript ? transcriptView(transcript, thumbnails) : html("pre", {}, text);
  return html("li", { class: push }, scores, reply, fields(extras));
}

function imageView(url, alt) {
  const absent = html("span", {}, "no thumbnail");
  if (!url) return absent;
  const image = html("img", { src: url, alt });
  image.onerror = () => image.replaceWith(absent);
  return image;
}

function imagesView(names, thumbnails, owner) {
  const urls = names.map((name) => Object.hasOwn(thumbnails, name) && thumbnails[name]);
  const views = urls.map((url, number) => imageView(url, `Image ${number + 1} of the ${owner}`));
  return views.length > 0 && html("div", { class: "images" }, views);
}

function groupView({ heading, reward, row, size, distinct, prompt, images, columns, completions }, thumbnails) {
  const words = html("div", { class: "words" }, html("pre", {}, prompt), fields(columns));
  const facts = [
    reward !== null && `mean reward ${formatNumber(reward)}`,
    `row ${row}`,
    size > 1 && `${distinct} of ${size} distinct`,
    completions.length < size && `${size - completions.length} from the middle not shown`,
  ];
  return html(
    "article",
    { class: "card" },
    html("h3", {}, heading, html("small", {}, facts.filter(Boolean).join(" · "))),
    html("div", { class: "prompt" }, imagesView(images, thumbnails, "prompt"), words),
    html("ol", {}, completions.map((one) => completionView(one, thumbnails))),
  );
}

/** Fill the completions section, and return a function that shows the logged step nearest to a given step. */
function browseGroups(logs, thumbnails, labelOf) {
  const [choice, position, earlier, later] = ["log", "position", "earlier", "later"].map(byId);
  const steps = () => logs[choice.selectedIndex].steps;
  let shown;

  function show(at) {
    shown = steps()[at];
    position.max = steps().length - 1;
    position.value = at;
    earlier.disabled = at === 0;
    later.disabled = at === steps().length - 1;
    byId("step").value = `Step ${shown.step}`;
    const ofRun = thumbnails[logs[choice.selectedIndex].run];
    byId("groups").replaceChildren(...shown.groups.map((group) => groupView(group, ofRun)));
  }
  const showNear = (step) => show(nearest(steps().map((each) => each.step), step));

  choice.append(...logs.map((log) => html("option", {}, labelOf(log))));
  choice.onchange = () => showNear(shown.step);
  position.oninput = () => show(position.valueAsNumber);
  earlier.onclick = () => show(position.valueAsNumber - 1);
  later.onclick = () => show(position.valueAsNumber + 1);
  show(steps().length - 1);
  return showNear;
}
