// One rollout: its stage, its kill switch, what blocks the next stage, both sides' figures and answers, and its history.

import { addressWith, navigate } from "../address.js";
import { session } from "../api.js";
import { count, listed, timestamp, title, words } from "../format.js";
import { html } from "../html.js";
import { useGet } from "../live.js";
import { Action } from "../parts/actions.js";
import { Ago, Choices, Collapsible, Empty, visible } from "../parts/basics.js";
import { Icon } from "../parts/icons.js";
import { IfBehind } from "../parts/lag.js";
import { ErrorNotice, Loaded } from "../parts/loaded.js";
import { Pairs } from "../parts/pairs.js";
import { Bar, NextStage } from "../parts/rollout-checks.js";
import { Evidence, History } from "../parts/rollout-history.js";
import { Rehearsal, STAGES, Standing, actOf, endingOf, modelOf, stageName, stepName } from "../parts/rollout-words.js";
import { SidesTable } from "../parts/sides.js";

const MOST_CHOICES = 5;

function Kill({ rollout: { workflow, scripted, stable }, bundle: { name, version }, label }) {
  const isStable = version === stable.version;
  const effect = isStable
    ? "This stops the workflow: no run starts or writes until the bundle is revived or rolled back. Writes that were made stay."
    : `No further run gets it, and those in flight start no further write on it. ${visible(stable.name)} serves new runs. Writes that were made stay.`;
  return session.may_operate && html`<${Action} label=${label ?? `Kill ${visible(name)}`} danger forAllTenants path="rollout/kill" effect=${effect}
    title="Kill the ${isStable ? "stable bundle" : "candidate"} ${visible(name)}?"
    facts=${{ Workflow: listed(visible(workflow), scripted && "rehearsal"), Version: html`<code>${version}</code>` }}
    values=${{ workflow, scripted, version, is_stable: isStable }} done=${() => `Killed ${visible(name)}.`} />`;
}

const Alert = ({ shade, icon = "alert", title, action, children }) =>
  html`<div class="card padded alert ${shade}" role="note">
    <${Icon} name=${icon} />
    <div class="stack tight"><h2>${title}</h2>${children}</div>
    ${action}
  </div>`;

const Told = ({ event, children }) =>
  html`${event.reason && html`<p class="said">${visible(event.reason)}</p>`}
    <${Evidence} event=${event} />
    <small>${event.actor && !event.is_automatic && `By ${visible(event.actor)} · `}<${Ago} time=${event.at} /> · ${children}</small>`;

/** What someone who has just been paged must see first. */
function Alerts({ rollout, checks }) {
  const { stable, candidate, history, flag, bundles } = rollout;
  const last = (act, version) => history.findLast((event) => !event.void && event.act === act && (!version || event.version === version));
  const ending = endingOf(rollout);
  const killed = (bundle, then) =>
    bundle?.stopped && html`<${Alert} shade="bad" icon="stop" title="${visible(bundle.name)} is killed"><${Told} event=${last("kill", bundle.version)}>${then}<//><//>`;
  const unblocked = (version) => html`<${Alert} shade="bad" title="The database lacks the stop of ${visible(bundles[version].name)}"
    action=${html`<${Kill} rollout=${rollout} bundle=${bundles[version]} label="Repeat the kill" />`}>
    <p>Applications follow it, but a run that is entered by its id can still write.</p>
  <//>`;
  const unconfirmed = (checks?.unconfirmed ?? []).filter((version) => bundles[version]?.stopped).map((version) => visible(bundles[version].name));
  return html`
    ${checks?.unblocked.filter((version) => bundles[version]?.stopped).map(unblocked)}
    ${unconfirmed.length > 0 && html`<${Alert} shade="warn" title="This server cannot tell if the database has the stop of ${unconfirmed.join(", ")}">
      <p>It lacks <code>RUNFOLD_DATABASE_URL</code>, or gets no answer there. To be sure, repeat <code>runfold rollout kill</code> on a machine that reaches the database.</p>
    <//>`}
    ${killed(stable, html`No run of this workflow can start. See <code>runfold rollout rollback</code> or <code>revive</code>.`)}
    ${killed(candidate, html`New runs get ${visible(stable?.name ?? "")}. See <code>runfold rollout rollback</code> or <code>revive</code>.`)}
    ${ending?.act === "roll_back" && html`<${Alert} shade="bad" icon="undo" title=${actOf(ending)}><${Told} event=${ending}>New runs get ${visible(stable.name)}.<//><//>`}
    ${candidate && !flag && html`<${Alert} shade="warn" title="The flag is off"><${Told} event=${last("flag_off")}>Every new run gets ${visible(stable.name)}.<//><//>`}
  `;
}

function Stages({ stage, percent }) {
  const at = STAGES.indexOf(stage);
  const item = (each, index) => html`<li class=${index < at ? "passed" : null} aria-current=${index === at ? "step" : null}>
    ${stageName(each)}${index === at && percent > 0 && html` <small>${percent}%</small>`}
  </li>`;
  return html`<ol class="stages" aria-label="Stages">${STAGES.map(item)}</ol>`;
}

function Bundles({ rollout, checks }) {
  const { stable, candidate, changed_layers: changed } = rollout;
  const rolledBack = endingOf(rollout)?.act === "roll_back" && rollout.bundles[endingOf(rollout).version];
  const kill = (bundle) => html`<${Kill} rollout=${rollout} bundle=${bundle} />`;
  // Someone who comes in a hurry, after the candidate has gone, must not find a button that stops the workflow.
  const killOf = (bundle) => (bundle === stable ? html`<${Collapsible} name="stop" label="Stop the workflow">${kill(bundle)}<//>` : kill(bundle));
  const side = (role, bundle, more) => html`<div class="bundle" role="group" aria-label="${role} bundle">
    <div>
      <p class="caption">${role}</p>
      <p class="row"><b>${visible(bundle.name)}</b><code class="soft">${bundle.version}</code>${bundle.stopped && html`<span class="badge bad">${title(bundle.stopped)}</span>`}</p>
      <small>${listed(modelOf(bundle), bundle.api, more)}</small>
    </div>
    ${!bundle.stopped && session.may_operate && killOf(bundle)}
    ${checks?.tool_changes[bundle.version]?.length > 0 && html`<p class="notice warn">It serves with the application's changed tools. ${visible(checks.tool_changes[bundle.version].join(" "))}</p>`}
  </div>`;
  return html`<section class="card" aria-label="Bundles">
    ${candidate && html`<div class=${candidate.stopped ? "bad" : "brand"}><${Stages} ...${rollout} /></div>`}
    <div class="bundles">
      ${side("Stable", stable)}
      ${candidate
        ? side("Candidate", candidate, changed.length > 0 && `changes the ${changed.map(words).join(" and ")}`)
        : rolledBack?.stopped
          ? side("Former", rolledBack)
          : html`<div class="bundle"><div><p class="caption">Candidate</p><p class="soft">None. <code>runfold rollout start</code> names one.</p></div></div>`}
    </div>
  </section>`;
}

function StepChoice({ rollout: { steps, bundles }, step }) {
  const isMixed = steps.some((each) => each.candidate.version !== step.candidate.version);
  const nameOf = ({ candidate }) => listed(isMixed && visible(bundles[candidate.version].name), stepName(candidate));
  const addressOf = ({ candidate }) => addressWith({ step: candidate.step === steps.at(-1).candidate.step ? null : candidate.step });
  if (steps.length <= MOST_CHOICES && !isMixed) return html`<${Choices} label="Step" choices=${steps.map((each) => [nameOf(each), addressOf(each), each === step])} />`;
  const option = (each) => html`<option selected=${each === step}>${listed(nameOf(each), timestamp(each.since))}</option>`;
  return html`<select class="steps" aria-label="Step" onChange=${({ target }) => navigate(addressOf(steps[target.selectedIndex]))}>${steps.map(option)}</select>`;
}

function Sides({ rollout: { bundles }, step, figures }) {
  const show = ({ sides: { since, stable, candidate, step: counted } }) => html`
    <header class="stack tight">
      <div class="row apart"><h2>Both sides</h2><small>${timestamp(since)} to ${counted.until ? timestamp(counted.until) : "now"}</small></div>
      <small>
        ${step.candidate.stage === "shadow" ? "The shadows, and the runs that they shadowed." : "All runs of each side that began in this period."}
        ${since !== counted.since && " The step has too many runs to count, so these are its latest."}
        ${candidate.runs > 0 && !stable.runs && " The stable bundle has none to compare with."}
        ${stable.runs > 0 && candidate.runs > 0 && candidate.runs < step.candidate.bar.min_runs && ` With ${count(candidate.runs, "run")}, a difference may well be chance.`}
        <${IfBehind} />
      </small>
    </header>
    ${stable.runs + candidate.runs > 0
      ? html`<${SidesTable} stable=${stable} candidate=${candidate} names=${[step.stable_version, step.candidate.version].map((each) => bundles[each].name)} />`
      : html`<p class="soft">No run has begun in this step.</p>`}
  `;
  return html`<section class="card both" aria-label="Comparison"><${Counted} figures=${figures}>${show}<//></section>`;
}

/** The server's first count of a busy step outlasts a request, which is no error. */
const Counted = ({ figures, children }) => html`<${Loaded} live=${figures.error?.code === "not_ready" ? { ...figures, error: null, isSlow: true } : figures}>${children}<//>`;

const NoTraffic = () => html`<${Empty} icon="branch" title="No traffic yet">Both sides' figures and answers appear here from the shadow stage on.<//>`;

function Known({ rollout, query }) {
  const { workflow, scripted, steps } = rollout;
  const step = steps.find((each) => each.candidate.step === query.step) ?? steps.at(-1);
  const [asked, isPairs] = [{ workflow, scripted, step: step?.candidate.step }, query.view === "answers"];
  const version = rollout.history.length;
  const checks = useGet(session.tenant ? null : "rollout/checks", { workflow, scripted }, { seconds: 5, version });
  const figures = useGet(step ? "rollout/figures" : null, asked, { seconds: 5, version });
  const views = [
    ["Overview", addressWith({ view: null, faults: null, lowest: null }), !isPairs],
    ["Answers", addressWith({ view: "answers" }), isPairs],
  ];
  const overview = () => html`<div class="columns">
    <div class="stack">${step ? html`<${Sides} rollout=${rollout} step=${step} figures=${figures} />` : html`<${NoTraffic} />`}</div>
    <div class="stack checks">
      ${rollout.candidate && html`<${NextStage} rollout=${rollout} checks=${checks} />`}
      ${figures.data && html`<${Bar} figures=${figures.data} />`}
    </div>
  </div>
  <${History} events=${rollout.history} />`;
  return html`
    <${Alerts} rollout=${rollout} checks=${checks.data} />
    ${rollout.stable && html`<${Bundles} rollout=${rollout} checks=${checks.data} />`}
    <div class="row apart"><${Choices} label="View" choices=${views} />${step && html`<${StepChoice} rollout=${rollout} step=${step} />`}</div>
    ${!isPairs ? overview() : step ? html`<${Pairs} asked=${asked} stage=${step.candidate.stage} figures=${figures.data} query=${query} />` : html`<${NoTraffic} />`}
  `;
}

export function Rollout({ query }) {
  const { workflow, scripted, run } = query;
  const live = useGet(workflow ? "rollout" : null, { workflow, scripted, run });
  if (!workflow) return html`<${ErrorNotice} error=${{ status: 404, message: "The address names no workflow." }} />`;
  const show = (rollout) => (rollout.problem ? html`<${ErrorNotice} error=${{ message: rollout.problem }} />` : html`<${Known} rollout=${rollout} query=${query} />`);
  return html`
    <header class="heading">
      <div class="row"><h1>${visible(workflow)}</h1>${live.data && html`<${Standing} rollout=${live.data} />`}${live.data?.scripted && html`<${Rehearsal} />`}</div>
      ${live.data?.scripted && html`<p>The provider is scripted, so this says nothing of real providers, and moves no real traffic.</p>`}
    </header>
    <${Loaded} live=${live}>${show}<//>
  `;
}
