"use strict";
(() => {
  const PER_PAGE = 24;
  const SIDE = 560; // a canvas's longer side
  const byId = (id) => document.getElementById(id);
  const { models, paint } = JSON.parse(byId("settings").textContent);
  const items = byId("data").textContent.split("\n").filter((line) => line.trim()).map((line) => JSON.parse(line));
  let shown = items;
  let terms = [];

  // Text reaches the page through textContent alone, so it is never read as markup.
  function element(tag, className, text) {
    const node = document.createElement(tag);
    if (className) node.className = className;
    if (text !== undefined) node.textContent = text;
    return node;
  }

  // Painting. A rectangle is [x, y, width, height] in pixels; a box is its edges as fractions.

  const place = ([left, top, right, bottom], [x, y, width, height]) =>
    [x + left * width, y + top * height, (right - left) * width, (bottom - top) * height];
  const rgb = (colour) => `rgb(${colour.join(",")})`;

  // A canvas whose opacity is the word's attention.
  function light(entry, word, view, size) {
    const mask = Object.assign(element("canvas"), size);
    const context = mask.getContext("2d");
    if (entry.boxes) {
      context.rect(...view);
      context.clip();
      context.globalCompositeOperation = "lighter";
      context.globalAlpha = 1 / entry.boxes[word].length;
      for (const box of entry.boxes[word]) context.fillRect(...place(box, view));
      return mask;
    }
    const [height, width] = entry.grid;
    const levels = atob(entry.weights);
    const cells = new ImageData(width, height);
    for (let cell = 0; cell < width * height; cell++) {
      cells.data[4 * cell + 3] = levels.charCodeAt(word * width * height + cell);
    }
    const grid = Object.assign(element("canvas"), { width, height });
    grid.getContext("2d").putImageData(cells, 0, 0);
    context.imageSmoothingQuality = "high";
    context.drawImage(grid, ...view);
    return mask;
  }

  function drawPath(context, entry, word, view, line) {
    const centres = entry.boxes.slice(0, word + 1).map((boxes) => {
      const [x, y, width, height] = place(boxes[0], view);
      return [x + width / 2, y + height / 2];
    });
    context.strokeStyle = rgb(paint.path);
    context.lineWidth = 0.7 * line;
    context.beginPath();
    for (const centre of centres) context.lineTo(...centre);
    context.stroke();
    centres.forEach((centre, index) => {
      context.fillStyle = rgb(index === word ? paint.mark : paint.path);
      context.beginPath();
      context.arc(...centre, (index === word ? 2 : 1.2) * line, 0, 2 * Math.PI);
      context.fill();
    });
  }

  // The photograph, lit where `word` looked. Where `word` is null, the canvas's plain background shows.
  function draw(canvas, photo, entry, word) {
    const context = canvas.getContext("2d");
    const { width, height } = canvas;
    const whole = [0, 0, width, height];
    context.clearRect(...whole);
    if (word === null) return;
    context.drawImage(photo, ...whole);
    const view = place(entry.view, whole);
    const lit = light(entry, word, view, { width, height });
    const through = lit.getContext("2d");
    context.fillStyle = `rgba(255,255,255,${paint.glow})`;
    context.fillRect(...whole);
    through.globalAlpha = 1;
    through.globalCompositeOperation = "source-in";
    through.drawImage(canvas, 0, 0);
    context.drawImage(photo, ...whole);
    context.fillStyle = `rgba(0,0,0,${1 - paint.shade})`;
    context.fillRect(...whole);
    context.drawImage(lit, 0, 0);

    const line = SIDE / 140;
    context.strokeStyle = "#aaa";
    context.lineWidth = 1;
    if (entry.view.join() !== "0,0,1,1") context.strokeRect(...view);
    if (entry.path) drawPath(context, entry, word, view, line);
    context.strokeStyle = rgb(paint.mark);
    (entry.boxes ? entry.boxes[word] : []).forEach((box, scale) => {
      context.lineWidth = scale ? line / 2 : line;
      context.strokeRect(...place(box, view));
    });
  }

  // Cards

  function panel(item, index, photo) {
    const entry = item.entries[index];
    const figure = element("figure", "panel");
    if (models.length) {
      const header = figure.appendChild(element("header"));
      header.appendChild(element("span", `model model-${index}`, models[index])).title = models[index];
      if (entry.cider !== null) header.append(element("span", "score", `CIDEr ${entry.cider.toFixed(1)}`));
    }
    const canvas = figure.appendChild(element("canvas"));
    canvas.setAttribute("role", "img");
    canvas.setAttribute("aria-label", item.name);
    const caption = figure.appendChild(element("p", "words"));
    caption.dir = "auto";
    const buttons = entry.words.map((word) => caption.appendChild(element("button", "word", word)));
    if (!buttons.length) caption.append(element("span", "quiet", "(empty caption)"));
    figure.append(element("small", "", entry.note));

    let hovered = null;
    let held = null; // by focus or by a tap
    function update() {
      const word = hovered ?? held;
      buttons.forEach((button, position) => button.classList.toggle("active", position === word));
      if (photo.naturalWidth) draw(canvas, photo, entry, word);
    }
    buttons.forEach((button, word) => {
      const on = (event, change) => button.addEventListener(event, () => { change(); update(); });
      button.type = "button";
      button.classList.toggle("found", terms.includes(fold(entry.words[word])));
      on("pointerenter", () => { hovered = word; });
      on("pointerleave", () => { hovered = null; });
      on("focus", () => { held = word; hovered = null; });
      on("click", () => { held = word; });
      on("blur", () => { held = null; });
    });
    canvas.addEventListener("click", () => { held = null; update(); });
    photo.addEventListener("load", () => {
      const scale = SIDE / Math.max(photo.naturalWidth, photo.naturalHeight);
      canvas.width = Math.max(1, Math.round(photo.naturalWidth * scale));
      canvas.height = Math.max(1, Math.round(photo.naturalHeight * scale));
      canvas.style.backgroundImage = `url("${item.photo}")`;
      if ((hovered ?? held) !== null) update();
      canvas.classList.add("ready");
    });
    return figure;
  }

  function card(item) {
    const photo = new Image();
    const article = element("article", "item");
    const panels = element("div", "panels");
    panels.append(...item.entries.map((_, index) => panel(item, index, photo)));
    if (item.references.length) {
      const references = panels.appendChild(element("div", "references"));
      references.append(element("h4", "", "References"));
      references.appendChild(element("ul")).append(...item.references.map((text) => element("li", "", text)));
    }
    article.append(element("h3", "", item.name), panels);
    photo.src = item.photo;
    return article;
  }

  // Searching: every term must be a whole word of a caption or a reference, or a longer part of the file's name.

  const fold = (text) => text.normalize("NFKC").toLowerCase();
  const UNSPACED = /[\p{Script=Han}\p{Script=Hiragana}\p{Script=Katakana}\p{Script=Thai}]/u;

  function matches(item, term) {
    if (!item.index) {
      const texts = item.entries.flatMap((entry) => [entry.text, ...entry.words]);
      const text = fold([...texts, ...item.references, item.name].join(" "));
      item.index = { text, words: new Set([...text.split(/\s+/), ...text.split(/[^\p{L}\p{M}\p{N}]+/u)]) };
    }
    if (item.index.words.has(term) || (term.length > 3 && fold(item.name).includes(term))) return true;
    return UNSPACED.test(term) && item.index.text.includes(term);
  }

  // Sorting: each order gives an item a rank, lowest first; those without one come last.

  const scores = (item) => item.entries.map((entry) => entry.cider ?? NaN);
  const mean = (item) => scores(item).reduce((a, b) => a + b) / item.entries.length;
  const orders = new Map([["given", ["As given", () => 0]]]);
  const scored = items.some((item) => item.entries.some((entry) => entry.cider !== null));
  if (scored) {
    orders.set("best", ["Highest CIDEr", (item) => -mean(item)]);
    orders.set("worst", ["Lowest CIDEr", mean]);
  }
  if (models.length > 1) {
    orders.set("disagreement", ["Most disagreement in words", (item) => -item.disagreement]);
  }
  if (models.length > 1 && scored) {
    orders.set("gap", ["Most disagreement in CIDEr", (item) => Math.min(...scores(item)) - Math.max(...scores(item))]);
    models.forEach((name, index) => {
      orders.set(`ahead-${index}`, [`${name} furthest ahead`, (item) => mean(item) - scores(item)[index]]);
    });
  }
  for (const [key, [label]] of orders) byId("sort").append(new Option(label, key));
  byId("sort").parentElement.hidden = orders.size === 1;

  function select() {
    terms = fold(byId("search").value).split(/\s+/).filter(Boolean);
    const [, rank] = orders.get(byId("sort").value);
    shown = items
      .filter((item) => terms.every((term) => matches(item, term)))
      .map((item) => [Number.isNaN(rank(item)) ? Number.MAX_VALUE : rank(item), item])
      .sort((a, b) => a[0] - b[0])
      .map(([, item]) => item);
    const pages = Math.ceil(shown.length / PER_PAGE);
    byId("page").replaceChildren(...Array.from({ length: pages }, (_, page) => new Option(`${page + 1} of ${pages}`)));
    byId("pager").hidden = pages < 2;
    const all = `${items.length.toLocaleString("en")} image${items.length === 1 ? "" : "s"}`;
    byId("count").textContent = terms.length ? `${shown.length.toLocaleString("en")} of ${all}` : all;
    show(0);
  }

  function show(page) {
    byId("items").replaceChildren(...shown.slice(page * PER_PAGE, (page + 1) * PER_PAGE).map(card));
    if (terms.length && !shown.length) byId("items").append(element("p", "item quiet", "No image has all those words."));
    byId("page").selectedIndex = page;
    byId("previous").disabled = page === 0;
    byId("next").disabled = (page + 1) * PER_PAGE >= shown.length;
    if (byId("items").getBoundingClientRect().top < 0) byId("gallery").scrollIntoView();
  }

  byId("search").addEventListener("input", select);
  byId("sort").addEventListener("change", select);
  byId("page").addEventListener("change", () => show(byId("page").selectedIndex));
  byId("previous").addEventListener("click", () => show(byId("page").selectedIndex - 1));
  byId("next").addEventListener("click", () => show(byId("page").selectedIndex + 1));
  select();
})();
