// The report's sections. With several runs, the curves show them all, and the rest shows the one that is chosen.

const RUNS = JSON.parse(document.getElementById("data").textContent);
const colourOf = (run) => `run${RUNS.indexOf(run) % 6}`;
const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const probability = (p) => (p > 0.9999 ? "over 99.99%" : p < 0.001 ? "under 0.1%" : `${+(100 * p).toFixed(2)}%`);
const flat = (value, prefix = "") =>
  Object.entries(value).flatMap(([name, item]) => (item && typeof item === "object" && !Array.isArray(item) ? flat(item, `${prefix}${name}.`) : [[prefix + name, item === null ? "not set" : asText(item)]]));

const notHeldOut = (evaluation) => (evaluation.in_training ? ", not held out" : "");

function heading(run) {
  const { summary: s, verdict: v } = run, last = s.evals.at(-1);
  const tile = (name, value, below) => h("div.card", null, note(name), h("b", null, value), below && note(below));
  return [
    h("h1", null, run.name),
    note([s.is_evaluation && "an evaluation", s.model, v.parent && `from step ${v.parent.step} of the run ${v.parent.run}`, run.config.algorithm, `${v.imported ? "imported" : "started"} ${run.started.slice(0, 16).replace("T", " ")} UTC`, s.reason].filter(Boolean).map(asText).join(" · ")),
    h("div.row", null,
      v.sealed ? h("span.pill.good", null, "Intact and sealed") : h("span.pill.warn", null, "Intact, not sealed"),
      run.findings.map(([label, tone]) => h(`span.pill.${tone}`, null, label)),
      run.caveats.map((caveat) => h("span.pill.warn", null, caveat)),
      h("a", { href: linkTo(run, { at: "provenance" }) }, `${v.claims.filter((claim) => claim.status === "proved").length} of ${v.claims.length} claims proved`)),
    h("div.grid.tiles", null,
      tile("Reward", figure(s.last_reward), s.first_reward == null ? "none recorded" : s.is_evaluation ? "on average" : `${figure(s.first_reward)} at the first step`),
      tile("Accuracy", percent(last?.accuracy), !last ? (s.is_evaluation ? "not every prompt is answered" : "not evaluated")
        : `${isNumber(last.accuracy_low) ? `${percent(last.accuracy_low)} to ${percent(last.accuracy_high)}, ` : ""}${count(last.failed)} failed${notHeldOut(last)}`),
      tile("Rollouts", count(s.rollouts), `${count(run.failed)} failed`),
      s.is_evaluation ? tile("Status", s.status) : tile("Updates", count(s.updates), s.status),
      tile("Time", s.hours == null ? "–" : duration(s.hours * 3600), s.gpu_hours == null ? "GPU-hours unknown" : `${figure(s.gpu_hours)} GPU-hours`),
      tile("Cost", dollars(s.cost), s.cost == null ? "unknown" : `at ${dollars(s.gpu_hour)} a GPU-hour`)),
    run.results && resultsCard(run),
    s.alarms.map((alarm) => alarmCard(run, alarm)),
    s.warnings.map((warning) => warningCard(run, warning)),
    run.events.filter((event) => event.kind === "suspect").map((event) => h("div.card.caution", null, h("h3", null, "Suspect"), event.message ?? "withheld")),
    h("div.card", { id: "account" }, h("h3", null, "What was checked"), pairs(run.account)),
  ];
}

// What `nibble eval` prints of an evaluation.
function resultsCard(run) {
  const { figures, best, worst } = run.results;
  return h("div.card", { id: "results" }, h("h3", null, "Results"), pairs([...figures, ["best", examples(run, { examples: best })], ["worst", examples(run, { examples: worst })]]));
}

// Links that open the example rollouts of an alarm, a warning or a scan, or null if it has none.
function examples(run, { examples: ids }) {
  const link = (id) => [h("a", { href: linkTo(run, { rollout: id }), "aria-label": `Open example ${id}` }, id), " "];
  return ids.length ? ids.map(link) : null;
}

// The filter for the rollouts that an alarm or a warning is about.
function concerned(alarm) {
  const [, place, name] = alarm.scope.match(/^(env|host):(.*)$/s) ?? [];
  const last = alarm.posterior == null ? alarm.step : alarm.active ? null : alarm.until_step;
  return { first: alarm.since_step, last, outcome: alarm.kind === "failures" ? "failure" : null, ...(place && { [place]: name }) };
}

// What is marked on the curves: alarms, warnings, rollbacks and changes, each with a link to its rollouts.
function marksOf(run) {
  const mark = (step, tone, label, filter) => ({ step, tone, label, href: linkTo(run, { ...filter, at: "rollouts" }) });
  return [
    ...run.summary.alarms.map((alarm) => mark(alarm.since_step, "bad", `${alarm.kind} alarm in ${alarm.scope}`, concerned(alarm))),
    ...run.summary.warnings.map((warning) => mark(warning.since_step, "warn", `${warning.kind} warning in ${warning.scope}`, concerned(warning))),
    ...(run.scans?.changes ?? []).map(({ step, kind, what }) => mark(step, kind === "rewind" ? "run2" : "soft", what, { first: step + (kind === "rewind") })),
  ].sort((a, b) => a.step - b.step);
}

function warningCard(run, warning) {
  return h("div.card.caution", null, h("h3.warn", null, `Warning at step ${warning.step} in ${warning.scope}: ${warning.kind}`),
    pairs([["since step", warning.since_step], ["sign", warning.cause], ["example rollouts", examples(run, warning)]]),
    note(listLink(run, concerned(warning), "List the rollouts of those steps")));
}

function alarmCard(run, alarm) {
  if (alarm.posterior == null) return h("div.card.caution", null, h("h3.warn", null, `Silence after step ${alarm.step}${alarm.active ? ", which still lasts" : ""}`), alarm.cause);
  const undone = alarm.updates - alarm.polluted_updates, allUndone = undone > 0 && !alarm.polluted_updates;
  const damage = `${counted(alarm.updates, "update")} and ${counted(alarm.rollouts, "rollout")}${alarm.failed == null ? "" : `, of which ${count(alarm.failed)} failed`}`;
  const back = alarm.checkpoint ?? "the start: no checkpoint is early enough", advised = !allUndone && alarm.from_step != null;
  return h(`div.card.${allUndone ? "caution" : "alarm"}`, null,
    h(`h3.${allUndone ? "warn" : "bad"}`, null, `Alarm at step ${alarm.step} in ${alarm.scope}: bad since step ${alarm.since_step}${alarm.active ? "" : `, until ${alarm.until_step}`}`),
    pairs([["cause", alarm.cause], ["probability", probability(alarm.posterior)], ["damage", damage], ["effect", alarm.effect],
      undone > 0 && !alarm.effect && ["rolled back", allUndone ? "all of those updates" : `${count(undone)} of those updates`],
      advised && ["roll back to", back], advised && alarm.command && ["command", h("code", null, alarm.command)], ["example rollouts", examples(run, alarm)]]),
    note(listLink(run, concerned(alarm), alarm.kind === "failures" ? "List its failures" : "List the rollouts of those steps")));
}

function comparison(chosen) {
  const settings = RUNS.map((run) => new Map(flat(run.config)));
  const differing = [...new Set(settings.flatMap((own) => [...own.keys()]))].filter((name) => new Set(settings.map((own) => own.get(name))).size > 1);
  const line = (name, value) => [name, ...RUNS.map(value)];
  const choice = (run) => h("button", { "aria-pressed": run === chosen, click: () => (go(linkTo(run, {})), document.querySelector("[aria-pressed=true]").focus()) }, key(run.name, colourOf(run)));
  const accuracy = ({ accuracy: value, accuracy_low: low, accuracy_high: high, ...rest } = {}) => percent(value) + (isNumber(low) ? ` (${percent(low)} to ${percent(high)})` : "") + notHeldOut(rest);
  const paired = RUNS.filter((run) => run.summary.evals.length && run.totals.eval_rollouts).length > 1 && [" To compare two evaluations prompt by prompt: ", h("code", null, "nibble eval RUN --against OTHER")];
  return [h("h1", null, `${RUNS.length} runs`), note("Choose one to see its details below.", paired), h("div.card", { id: "comparison" }, table(["", ...RUNS.map(choice)], [
    line("last reward", (run) => figure(run.summary.last_reward)), line("accuracy", (run) => accuracy(run.summary.evals.at(-1))),
    line("failed rollouts", (run) => count(run.failed)), line("alarms", (run) => run.summary.alarms.length), line("polluted updates", (run) => count(run.summary.polluted_updates)),
    line("warnings", (run) => run.summary.warnings.length), line("cost", (run) => dollars(run.summary.cost)),
    line("env fingerprint", (run) => run.verdict.env.slice(0, 8)),
    ...differing.map((name) => line(name, (_, n) => settings[n].get(name) ?? "–"))]))];
}

function curves(run) {
  const marks = marksOf(run);
  const chart = (title, points, options) => lineChart(title, RUNS.map((each) => ({ colour: colourOf(each), points: points(each) })), { bad: run.polluted, marks, ...options });
  const heldOut = !RUNS.some((each) => each.summary.evals.some((e) => e.in_training));
  const charts = [
    chart("Mean reward", (each) => each.curves.reward),
    chart(`${heldOut ? "Held-out accuracy" : "Accuracy, not all held out"}, with its 95% interval`, (each) => each.summary.evals.map((e) => [e.step, e.accuracy, e.accuracy_low, e.accuracy_high]), { format: percent, range: [0, 1] }),
    chart("Tokens in an answer", (each) => each.curves.length), chart("Entropy", (each) => each.curves.entropy),
    chart("Tokens a second", (each) => each.curves.speed), chart("Staleness", (each) => each.curves.staleness),
  ].filter(Boolean);
  const others = run.curves.others.map(([name]) => chart(name, (each) => new Map(each.curves.others).get(name) ?? []));
  return [
    RUNS.length > 1 && h("div.row", null, RUNS.map((each) => key(each.name, colourOf(each)))),
    charts.length ? h("div.grid", null, charts) : card(null, note("There is nothing to plot: the run has no rewards and no metrics.")),
    others.length > 0 && h("details", null, h("summary", null, "Other metrics of each step"), h("div.grid", null, others),
      run.curves.left_out > 0 && note(`${count(run.curves.left_out)} more are in the table steps, which nibble sql reads.`)),
    marks.length > 0 && h("ul.marks", { "aria-label": "Marks on the curves" }, marks.map(({ step, tone, label, href }) => h("li", null, key(`step ${count(step)}`, tone), h("a", { href }, label)))),
    run.curves.width > 1 && note(`Each point covers ${count(run.curves.width)} steps.`), run.polluted.length > 0 && note("Polluted updates are shaded."),
    run.summary.rolled_back_updates > 0 && note("Updates that were rolled back are not drawn."),
  ];
}

function health(run) {
  const { outcomes, envs, width, posterior } = run.curves;
  if (!outcomes.length) return card(null, note("This run has no rollouts."));
  const byEnv = envs.length > 1 && [
    card("By environment", table(["environment", "rollouts", "failed", "mean reward"], envs.map((e) => [e.env || "(none)", count(e.rollouts), `${count(e.failed)} (${percent(e.failed / e.rollouts)})`, figure(e.reward)]))),
    h("div.grid", null, envs.map((e) => outcomeChart(e.env || "(none)", outcomes.filter((row) => row[1] === e.env), width)))];
  return [
    h("div.grid.wide", null, outcomeChart("Outcomes", outcomes, width),
      lineChart("Probability of an outage or a changed grader", [{ colour: run.polluted.length ? "bad" : "run0", points: posterior }], { format: percent, range: [0, 1], bad: run.polluted })),
    byEnv,
  ];
}

function timeSpent(run) {
  const s = run.curves.seconds;
  const lanes = [["generating", s.generate, "run0"], ["grading", s.grade, "run2"], ["learning", s.learn, "run3"], ["sending and saving", s.publish + s.save, "run1"], ["learner idle", s.wait, "cancelled"]];
  if (!s.all || !lanes.some((lane) => lane[1])) return card("Where the time went", note(s.all ? `Its steps took ${duration(s.all)}, and its loop did not say on what.` : "No step was timed."));
  return card("Where the time went",
    pairs(lanes.map(([name, seconds, colour]) => [`${name}, ${duration(seconds)}`, h("span.bar", { style: `width: ${Math.min(100, (100 * seconds) / s.all)}%; background: var(--${colour})`, title: percent(seconds / s.all) })])),
    note(`Each is a share of ${duration(s.all)}. Generating, grading and learning overlap.`));
}

function saved({ summary: s, gpus }) {
  if (!s.spend_avoided) return null;
  return card("What the alarm saved", h("b.figure", null, dollars(s.spend_avoided)),
    note(`The run was ${s.stop.action} after ${duration(s.stop.hours * 3600)} of the fault, on ${counted(gpus, "GPU")}. The rest is assumed: `,
      `${dollars(s.gpu_hour)} a GPU-hour, ${s.hours_without_alarm} hours to notice unaided, and ${s.recovery_hours} to recover.`));
}

function calculator(run) {
  const s = run.summary, result = h("output", { "aria-live": "polite" });
  const fields = [["GPUs", run.gpus || 64], ["$ a GPU-hour", s.gpu_hour], ["hours to notice unaided", s.hours_without_alarm],
    ["hours to the alarm", +(s.stop?.hours ?? 0.5).toFixed(3)], ["hours to recover", s.recovery_hours]];
  const inputs = fields.map(([, value]) => h("input", { type: "number", min: 0, step: "any", value, input: () => compute() }));
  function compute() {
    const values = inputs.map((input) => input.valueAsNumber), [gpus, rate, unaided, alarm, recovery] = values;
    fill(result, values.every((value) => value >= 0) ? dollars(gpus * rate * Math.max(0, unaided - alarm - recovery)) : "Give numbers from 0 up");
  }
  compute();
  return card("Calculator: what stopping on an alarm could save", result,
    h("div.row", null, inputs.map((input, n) => h("label", null, fields[n][0], input))),
    note("This comes from the numbers above, and is not this run's saving.", !s.stop && " No alarm paused, stopped or rolled back this run, so it claims none."));
}

// The verdict's claims, in the words that `nibble verify` uses.
function claims({ verdict }) {
  const tone = (claim) => ({ proved: "good", failed: "bad" })[claim.status] ?? "warn";
  const line = (claim) => h("tr", null, h("th", { scope: "row" }, claim.name), h(`td.${tone(claim)}`, null, claim.status), h("td", null, claim.detail, h("br"), h("code", null, claim.command)));
  return card("What is proved", h("table", { id: "claims" }, verdict.claims.map(line)), note(verdict.limits, " This page proves nothing itself: run the commands."));
}

function provenance(run) {
  const v = run.verdict, code = (text) => h("code", null, text), sources = Object.entries(run.code?.sources ?? {}), packages = Object.entries(run.code?.packages ?? {});
  const periods = v.fingerprints.flatMap((period, n) => [n > 0 && ["changed", `on a resume, from step ${period.first_step ?? "?"}, to:`], ["config", code(period.config)], ["env", code(period.env)]]);
  return [
    claims(run),
    card("Verification", pairs([["run", code(v.run)], ["signer", code(v.signer)], ...periods, ["root", code(v.root)], ["check it", code(`nibble verify RUN --key '${v.signer}'`)]]),
      note("When this page was made, nothing had been changed, removed, added or reordered since that key signed the run. That does not prove who holds the key, or that they recorded the truth.",
        v.imported && " The run was imported from another tool's log, and is no live record.")),
    h("div.grid.wide", null,
      card("Settings", flat(run.config).length ? table(["setting", "value"], flat(run.config)) : note("None were recorded.")),
      card("The reward's source", !run.code ? note("It is withheld in this copy.") : [
        sources.map(([name, source], n) => h("details", { open: n < 3 ? "" : null }, h("summary", null, name), h("pre", null, source))),
        !sources.length && note(run.code.roots === "{}" ? "No code was recorded." : `None of it is the user's own: ${run.code.roots}`),
        packages.length > 0 && note(`With ${packages.map(([name, version]) => `${name} ${asText(version)}`).join(", ")}.`)])),
    run.events.length > 0 && card("Events", table(["step", "kind", "message"], run.events.map((event) => [event.step ?? "", event.kind, event.message ?? ""]))),
  ];
}
