// Draws the lanes of a timeline.

const AXIS_HEIGHT = 28;
const LANE_HEIGHT = 56;
const MARGIN = 28;
// With less room for each event than this, arrows are drawn for the selected one only.
const ROOM_FOR_ARROWS = 8;
const CHARACTER_WIDTH = 6.8;

const laneTop = (lane) => AXIS_HEIGHT + lane * LANE_HEIGHT;
const laneMiddle = (event) => laneTop(event.lane) + 35;

class Chart {
  constructor(test, onSelect) {
    this.lanes = test.lanes;
    this.events = eventsOf(test);
    this.bySeq = new Map(this.events.map((event) => [event.seq, event]));
    this.byTime = [...this.events].sort((a, b) => a.ms - b.ms);
    this.ranks = new Map(this.events.map((event, at) => [event, at]));
    this.windows = faultWindows(this.events);
    this.causes = causesOf(this.events);
    this.onSelect = onSelect;
    this.zoom = 1;
    this.toScale = false;
    this.cursor = svg("g");
    this.viewport = h("div.viewport", {
      tabindex: 0, role: "group", "aria-label": "Timeline. Arrow keys select an event; plus and minus zoom.",
    });
    const names = this.lanes.map((name) => h("div.lane-name", { title: name }, name || "(run)"));
    this.element = h("div.chart", h("div.lane-names", names), this.viewport);
  }

  x(event) {
    const share = this.toScale
      ? event.ms / (this.byTime.at(-1).ms || 1)
      : this.ranks.get(event) / (this.events.length - 1 || 1);
    return MARGIN + share * (this.width - 2 * MARGIN);
  }

  draw(shown) {
    this.width = Math.max(this.viewport.clientWidth, 200) * this.zoom;
    this.height = laneTop(this.lanes.length);
    const visibleEvents = new Set(shown);
    const roomy = this.width / shown.length >= ROOM_FOR_ARROWS;
    const head = svg("marker", { id: "head", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 7,
      markerHeight: 7, markerUnits: "userSpaceOnUse", orient: "auto" }, svg("path.head", { d: "M0 0 8 4 0 8Z" }));
    fill(this.viewport, svg("svg", { width: this.width, height: this.height, "aria-hidden": "true" },
      head,
      this.axis(),
      this.lanes.map((_, lane) => svg("path.rule", { d: `M0 ${laneTop(lane) + 0.5}H${this.width}` })),
      this.bands(),
      this.stepBars(shown),
      roomy && shown.map((event) =>
        this.causes.get(event).filter((cause) => visibleEvents.has(cause)).map((cause) => this.arrow(cause, event))),
      this.marks(shown),
      this.cursor));
  }

  axis() {
    const ticks = [];
    let free = 0;
    for (const event of this.toScale ? this.byTime : this.events) {
      const x = this.x(event);
      if (x < free || x > this.width - 64) continue;
      free = x + 110;
      ticks.push(svg("path.rule", { d: `M${x} 10V${AXIS_HEIGHT}` }), svg("text", { x: x + 5, y: 19 }, duration(event.ms)));
    }
    return ticks;
  }

  bands() {
    const drawnTo = new Map();
    return this.windows.map(({ from, to }) => {
      const [x, y] = [this.x(from), laneTop(from.lane) + 4];
      const width = Math.max(2, (to ? this.x(to) : this.width) - x);
      const taken = drawnTo.get(from.lane) ?? 0;
      if (width === 2 && x + 1 < taken) return null;
      drawnTo.set(from.lane, Math.max(taken, x + width));
      const text = rulesText(from);
      const room = x < taken ? 0 : Math.floor((width - 12) / CHARACTER_WIDTH);
      return svg("g.band", { click: () => this.onSelect(from) },
        svg("title", text),
        svg("rect", { x, y, width, height: LANE_HEIGHT - 8, rx: 4 }),
        room > 5 && svg("text", { x: x + 6, y: y + 14 }, text.length > room ? `${text.slice(0, room - 1)}…` : text));
    });
  }

  stepBars(shown) {
    const bars = shown.filter((event) => this.bySeq.has(event.request)).map((event) =>
      `M${this.x(this.bySeq.get(event.request))} ${laneMiddle(event)}H${this.x(event)}`);
    return svg("path.bar", { d: bars.join("") });
  }

  arrow(cause, effect, selector = "path.arrow") {
    const [x1, y1, x2, y2] = [this.x(cause), laneMiddle(cause), this.x(effect), laneMiddle(effect)];
    const short = 11 / Math.hypot(x2 - x1, y2 - y1);
    const [dx, dy] = [(x2 - x1) * short, (y2 - y1) * short];
    return svg(selector, { d: `M${x1 + dx} ${y1 + dy}L${x2 - dx} ${y2 - dy}`, "marker-end": "url(#head)" });
  }

  // One mark for each kind, lane and few pixels, with the gravest kinds on top.
  marks(shown) {
    const spots = grouped(shown, (event) => `${event.kind} ${event.lane} ${Math.round(this.x(event) / 4)}`);
    const order = Object.keys(KINDS);
    return [...spots.values()]
      .sort(([a], [b]) => order.indexOf(b.kind) - order.indexOf(a.kind))
      .map(([event]) =>
        svg("g.spot", { transform: `translate(${this.x(event)} ${laneMiddle(event)})`, click: () => this.onSelect(event) },
          svg("title", describe(event)),
          svg("rect", { x: -8, y: -12, width: 16, height: 24 }),
          svg(`path.mark.${event.kind}`, { d: KINDS[event.kind].shape })));
  }

  point(event) {
    if (!event) return fill(this.cursor);
    const x = this.x(event);
    const { scrollLeft, clientWidth } = this.viewport;
    if (x < scrollLeft + 16 || x > scrollLeft + clientWidth - 16) this.viewport.scrollLeft = x - clientWidth / 2;
    return fill(this.cursor,
      svg("circle.ring", { cx: x, cy: laneMiddle(event), r: 12 }),
      svg(`path.mark.${event.kind}`, { d: KINDS[event.kind].shape, transform: `translate(${x} ${laneMiddle(event)})` }),
      this.causes.get(event).map((cause) => this.arrow(cause, event, "path.arrow.strong")));
  }
}
