// The rollout browser: filters and search over the embedded rollouts, and a group's answers side by side.

const PAGE = 50;
const isFailure = (row) => ["infrastructure", "unknown"].includes(row.fault);
const lastWords = (value) => asText(Array.isArray(value) ? (value.at(-1)?.content ?? value.at(-1)) : value);
const byReward = (sign) => (a, b) => (a.reward == null) - (b.reward == null) || sign * (b.reward - a.reward) || a.id - b.id;
const ORDERS = {
  "in order": (a, b) => a.id - b.id,
  "highest reward": byReward(1),
  "lowest reward": byReward(-1),
  longest: (a, b) => (b.completion_tokens ?? asText(b.completion).length) - (a.completion_tokens ?? asText(a.completion).length),
};

function marked(text, wanted) {
  if (!wanted) return text;
  const pieces = text.split(new RegExp(`(${wanted.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "i"));
  return pieces.map((piece, n) => (n % 2 ? h("mark", null, piece) : piece));
}

function transcript(value, role, wanted) {
  const turns = Array.isArray(value) && value.length ? value : [{ role, content: value }];
  return turns.map((turn) => {
    const { role: who, content, tool_calls: calls, error } = turn?.role ? turn : { role, content: turn };
    const text = [content, ...[calls ?? []].flat().map((call) => `calls ${asText(call?.function ?? call)}`), error].map(asText).filter(Boolean).join("\n");
    const kind = ["assistant", "tool"].includes(who) ? who : "";
    return h(`div.turn.${kind}`, null, turns.length > 1 && note(asText(who)), h("pre", null, marked(text || "(empty)", wanted)));
  });
}

function openGroup(run, row, wanted) {
  const dialog = document.getElementById("group");
  const same = (other) => other === row || (row.group_id != null && ["step", "env", "group_id"].every((name) => other[name] === row[name]));
  const group = run.rollouts.rows.filter(same).sort(byReward(1));
  const absent = note(run.verdict.withheld ? "The text is withheld in this copy." : "No text was recorded.");
  const answer = (each) => h("div.card", { "aria-current": each === row },
    h("h3", null, outcomeKey(each.outcome), each.reward == null ? "no reward" : `reward ${figure(each.reward)}`),
    each.prompt != null && asText(each.prompt) !== asText(row.prompt) && h("details", null, h("summary", null, "Its own prompt"), transcript(each.prompt, "user", wanted)),
    each.completion != null ? transcript(each.completion, "assistant", wanted) : absent.cloneNode(true),
    each.error != null && h("pre.bad", null, marked(asText(each.error), wanted)),
    pairs([
      ["id", each.id], each.fault !== "none" && ["fault", each.fault], ["host", each.host], ["tokens", each.completion_tokens],
      ["advantage", each.advantage == null ? null : figure(each.advantage)], ["reported reward", each.reported_reward],
      ["staleness", each.staleness], ["not trained", each.reason],
      ...Object.entries(each.notes ?? {}).map(([name, value]) => [name, asText(value)])]));
  fill(dialog,
    h("div.row", null,
      h("h2", { id: "group-title" }, `Step ${row.step}`, row.env != null && `, ${row.env}`, row.group_id != null && `, group ${row.group_id}`),
      h("button", { click: () => dialog.close(), autofocus: "" }, "Close")),
    row.prompt != null && card("Prompt", transcript(row.prompt, "user", wanted), row.reference != null && pairs([["reference", asText(row.reference)]])),
    h("div.grid", null, group.map(answer)));
  dialog.showModal();
}

function rolloutBrowser(run) {
  const rows = run.rollouts.rows;
  if (!rows.length) return card(null, note("This run has no rollouts."));
  const texts = new Map(rows.map((row) => [row, [row.prompt, row.completion, row.reference, row.error, row.notes?.suspect]
    .flatMap((value) => (Array.isArray(value) ? value.flatMap((turn) => [turn?.content, turn?.tool_calls]) : [value])).map(asText).join("\n").toLowerCase()]));
  const distinct = (name) => [...new Set(rows.map((row) => row[name]))].filter((value) => value != null).sort();
  const choose = (label, options) => h("select", { "aria-label": label, input: () => update() }, options.map((option) => h("option", null, option)));
  const outcomes = [["any outcome", () => true], ["any failure", isFailure], ...distinct("outcome").map((name) => [name, (row) => row.outcome === name])];
  if (rows.some((row) => row.notes?.suspect)) outcomes.push(["suspects", (row) => row.notes?.suspect]);
  const envs = distinct("env");
  const search = h("input", { type: "search", placeholder: "Search prompts, answers and errors  ( / )", "aria-label": "Search", input: () => update() });
  const outcome = choose("Outcome", outcomes.map(([name]) => name)), env = choose("Environment", ["any environment", ...envs]), order = choose("Order", Object.keys(ORDERS));
  const [from, to] = ["from step", "to step"].map((label) => h("input", { type: "number", min: 0, placeholder: label, "aria-label": label, input: () => update() }));
  const status = h("p.note", { role: "status" }), results = h("div");

  function update(shown = PAGE) {
    const wanted = search.value.toLowerCase();
    const found = rows.filter((row) => outcomes[outcome.selectedIndex][1](row) && (!env.selectedIndex || row.env === envs[env.selectedIndex - 1])
      && row.step >= +from.value && (to.value === "" || row.step <= +to.value) && texts.get(row).includes(wanted)).sort(ORDERS[order.value]);
    const list = table(["id", "step", ...(envs.length > 1 ? ["environment"] : []), "outcome", "reward", "answer or error", "prompt"], found.slice(0, shown).map((row) => [
      h("button", { "aria-label": `Open rollout ${row.id}` }, row.id), row.step, ...(envs.length > 1 ? [row.env ?? ""] : []), outcomeKey(row.outcome), figure(row.reward),
      marked(lastWords(isFailure(row) ? row.error : row.completion).slice(0, 200), wanted), marked(lastWords(row.prompt).slice(0, 200), wanted)]));
    list.querySelectorAll("tbody tr").forEach((line, n) => line.addEventListener("click", () => openGroup(run, found[n], wanted)));
    const more = () => (update(shown + 4 * PAGE), results.querySelectorAll("tbody button")[shown].focus());
    fill(status, `${count(found.length)} of ${count(rows.length)} match.`);
    fill(results, found.length > 0 && list, found.length > shown && h("div.row", null, h("button", { click: more }, "Show more")));
  }

  update();
  return card(null, note(run.rollouts.how), h("div.row", null, search, outcome, envs.length > 1 && env, order, from, to), status, results);
}
