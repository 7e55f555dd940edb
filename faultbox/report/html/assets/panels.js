// Determinism, logs and the environment.

function leakSites(tests) {
  const leaks = tests.flatMap((test) =>
    test.events
      .filter((row) => row[4] === "unmediated_io")
      .map((row) => ({ test, ...decodeEvent(test, row) })));
  const siteOf = ({ service, kind, fields: f }) =>
    JSON.stringify([service, kind, f.category, f.detail, f.site, f.why]);
  return [...grouped(leaks, siteOf).values()];
}

function leakTable(sites, manyTests) {
  return table(["Service", "Category", "What", "Site", "#Times", "Seen in"], sites, (leaks) => {
    const [{ test, seq, service, fields }] = leaks;
    const tests = new Set(leaks.map((leak) => leak.test)).size;
    return [
      service,
      words(fields.category, fields.why && `(${fields.why})`),
      fields.detail,
      fields.site ? h("code", fields.site) : "–",
      number(sum(leaks, (leak) => Number(leak.fields.count) || 1)),
      h("a.nowrap", { href: linkTo(test, seq) }, manyTests ? count(tests, "test") : `event ${seq}`),
    ];
  });
}

function telemetryTable(tests) {
  const services = grouped(tests.flatMap((test) => Object.entries(test.telemetry)), ([name]) => name);
  const keys = ["wall_clock_reads", "monotonic_clock_reads", "entropy_draws"];
  const headings = ["Service", "#Wall-clock reads", "#Monotonic reads", "#Entropy draws"];
  return services.size > 0 && table(headings, [...services], ([name, rows]) => [
    name, ...keys.map((key) => number(sum(rows, ([, counts]) => counts[key] ?? 0))),
  ]);
}

function valueView(value) {
  if (Array.isArray(value)) {
    return value.map((each) => (isRecord(each) ? JSON.stringify(each) : each)).join(", ") || "none";
  }
  if (!isRecord(value)) return String(value);
  const pairs = Object.entries(value).map(([name, each]) => [name, valueView(each)]);
  return pairs.length ? facts(pairs) : "none";
}

function detectionFacts({ contract, environment: { detection } }) {
  const pairs = [];
  if (isRecord(contract)) {
    const terms = contract.declared ? (contract.strict ? "strict" : "not strict") : "by default";
    pairs.push(["Level", `${contract.level}, ${terms}`], ["Allowed", valueView(contract.allow ?? [])]);
  }
  const names = { detectors: "Detectors", fed_by: "Fed by", vdso: "vDSO", notices: "Notices", gaps: "Gaps" };
  for (const [key, name] of Object.entries(names)) {
    if (detection?.[key]) pairs.push([name, valueView(detection[key])]);
  }
  return pairs.length > 0 && h("div.card.padded", facts(pairs));
}

function determinismPanel(report, tests) {
  const sites = leakSites(tests);
  const [leaks, tolerated] = ["leak", "tolerated"].map((kind) => sites.filter(([first]) => first.kind === kind));
  const { detection } = report.environment;
  const noLeaks = detection?.detectors?.length
    ? `No leak was seen${tolerated.length ? " but those that are tolerated" : ""}.`
    : "The bundle names no leak detector that ran, so leaks may have gone unseen.";
  return section("determinism", "Determinism",
    detection?.gaps?.length > 0 && notice(h("b", "A leak could have been missed: "), valueView(detection.gaps)),
    h("p.muted", leaks.length ? "Inputs that Faultbox does not control, by where they came in." : noLeaks),
    leaks.length > 0 && leakTable(leaks, tests.length > 1),
    tolerated.length > 0 &&
      h("details", h("summary", count(tolerated.length, "tolerated leak")), leakTable(tolerated, tests.length > 1)),
    h("div.columns", detectionFacts(report), telemetryTable(tests)));
}

function logsPanel(logs, open) {
  const log = ({ name, size, left_out: leftOut, text }) =>
    h("details.card.log", { open: open && text !== "" },
      h("summary", h("b", name), " ", h("span.muted", count(size, "byte"),
        leftOut > 0 && `; the first ${number(leftOut)} are only in the bundle`)),
      h("pre", { tabindex: 0 }, text));
  return section("logs", "Logs", logs.length ? logs.map(log) : h("p.muted", "The bundle has no output from these services."));
}

function environmentPanel(report) {
  const entries = Object.entries(report.environment).filter(([key]) => key !== "detection");
  const pairs = (wanted) => entries
    .filter(([, value]) => isRecord(value) === wanted)
    .map(([key, value]) => [key.replaceAll("_", " "), valueView(value)]);
  const run = [["bundle", report.bundle], ["run", report.run_id], ["options", valueView(report.flags)]];
  return section("environment", "Environment",
    h("div.card.padded", facts([...run, ...pairs(false)])),
    pairs(true).length > 0 &&
      h("details", h("summary", "Programs, images and variables"), h("div.card.padded", facts(pairs(true)))));
}
