// The timeline with its filter, its list of events and the selected event.

const ROWS_A_PAGE = 200;
const MOST_ZOOM = 256;

class Explorer {
  constructor(test) {
    this.test = test;
    this.chart = new Chart(test, (event) => this.choose(event));
    this.events = this.shown = eventsOf(test);
    this.hiddenKinds = new Set();
    this.search = h("input", {
      type: "search", placeholder: "Filter events", "aria-label": "Filter events", input: () => this.filter(),
    });
    this.status = h("span.muted", { role: "status" });
    this.list = h("div.events", { role: "listbox", tabindex: 0, "aria-label": "Events" });
    this.detail = h("div.detail", { "aria-live": "polite" });
    this.legend = this.kindToggles();
    for (const part of [this.list, this.chart.viewport]) {
      part.addEventListener("keydown", (press) => this.onKey(press));
    }
    this.element = h("div.card",
      this.toolbar(), this.chart.element, this.legend, h("div.split", this.list, this.detail));
  }

  toolbar() {
    const rescale = ({ target }) => {
      this.chart.toScale = target.selectedIndex === 1;
      this.redraw();
    };
    return h("div.toolbar", this.search, this.status,
      h("select.push", { "aria-label": "Spacing of events", change: rescale },
        h("option", "Evenly spaced"), h("option", "To scale")),
      h("span.buttons",
        h("button", { "aria-label": "Zoom out", click: () => this.zoomBy(0.5) }, "−"),
        h("button", { "aria-label": "Zoom in", click: () => this.zoomBy(2) }, "+"),
        h("button", { click: () => this.zoomBy(0) }, "Fit")));
  }

  kindToggles() {
    const kinds = grouped(this.events, (event) => event.kind);
    const toggle = (kind) => {
      if (!this.hiddenKinds.delete(kind)) this.hiddenKinds.add(kind);
      this.filter();
    };
    return h("div.legend",
      Object.keys(KINDS).filter((kind) => kinds.has(kind)).map((kind) =>
        h("button", { "aria-pressed": "true", "data-kind": kind, click: () => toggle(kind) },
          kindIcon(kind), KINDS[kind].label)),
      h("span.muted", "→ happened before"));
  }

  filter() {
    const terms = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const textOf = (event) =>
      (event.text ??= words(event.service, event.type, describe(event), pairsText(event.fields)).toLowerCase());
    this.shown = this.events.filter(
      (event) => !this.hiddenKinds.has(event.kind) && terms.every((term) => textOf(event).includes(term)));
    for (const button of this.legend.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", !this.hiddenKinds.has(button.dataset.kind));
    }
    if (!this.shown.includes(this.selected)) this.selected = this.shown[0];
    this.redraw();
  }

  zoomBy(factor) {
    this.chart.zoom = Math.min(MOST_ZOOM, Math.max(1, this.chart.zoom * factor));
    this.redraw();
  }

  redraw() {
    this.chart.draw(this.shown);
    const part = this.shown.length < this.events.length && `${number(this.shown.length)} of `;
    fill(this.status, part, count(this.events.length, "event"));
    this.page = null;
    this.showSelected();
  }

  // The address follows the selection, so that it is always a link to what is on the screen.
  choose(event) {
    this.select(event);
    history.replaceState(null, "", linkTo(this.test, event.seq));
  }

  select(event) {
    this.selected = event;
    if (this.shown.includes(event)) return this.showSelected();
    this.search.value = "";
    this.hiddenKinds.clear();
    return this.filter();
  }

  showSelected() {
    const event = this.selected;
    const page = Math.floor(Math.max(0, this.shown.indexOf(event)) / ROWS_A_PAGE);
    if (page !== this.page) this.drawList(page);
    this.chart.point(event);
    fill(this.detail, event && this.details(event));
    this.list.querySelector("[aria-selected=true]")?.setAttribute("aria-selected", "false");
    const row = event && this.list.querySelector(`#event-${event.seq}`);
    if (!row) return this.list.removeAttribute("aria-activedescendant");
    row.setAttribute("aria-selected", "true");
    const top = row.offsetTop - this.list.scrollTop;
    if (top < 0 || top + row.offsetHeight > this.list.clientHeight) {
      this.list.scrollTop = row.offsetTop - this.list.clientHeight / 2;
    }
    return this.list.setAttribute("aria-activedescendant", row.id);
  }

  drawList(page) {
    this.page = page;
    const [start, end] = [page * ROWS_A_PAGE, (page + 1) * ROWS_A_PAGE];
    const row = (event) =>
      h("div.event", { id: `event-${event.seq}`, role: "option", "aria-selected": "false", click: () => this.choose(event) },
        h("span.muted.number", duration(event.ms)), kindIcon(event.kind), h("b", event.service), h("span", describe(event)));
    const turn = (label, event) => event && h("button.more", { tabindex: -1, click: () => this.choose(event) }, label);
    fill(this.list,
      turn("Earlier events", this.shown[start - 1]),
      this.shown.slice(start, end).map(row),
      turn("Later events", this.shown[end]),
      !this.shown.length && h("p.muted.padded", "No event matches."));
  }

  details(event) {
    const { focus } = this.test;
    const causes = this.chart.causes.get(event).map((cause) =>
      ["after", h("a", { href: linkTo(this.test, cause.seq) }, `${cause.service}: ${describe(cause)}`)]);
    return [
      h("h4", focus?.seq === event.seq && `${focus.why} · `, `Event ${event.seq}`),
      h("p.what", `${event.service}: ${describe(event)}`),
      facts([["type", event.type], ...Object.entries(event.fields).filter(([, value]) => value), ...causes]),
    ];
  }

  onKey(press) {
    if (press.ctrlKey || press.metaKey || press.altKey) return;
    const zoom = { "+": 2, "=": 2, "-": 0.5, 0: 0 }[press.key];
    const move = {
      ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1, PageDown: 20, PageUp: -20, End: Infinity, Home: -Infinity,
    }[press.key];
    if (zoom !== undefined) this.zoomBy(zoom);
    else if (move && this.shown.length) {
      const at = this.shown.indexOf(this.selected) + move;
      this.choose(this.shown[Math.max(0, Math.min(this.shown.length - 1, at))]);
    } else return;
    press.preventDefault();
  }
}
