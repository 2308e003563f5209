// The queue of runs whose handler has given up.

import { number, words } from "../format.js";
import { html } from "../html.js";
import { Action } from "../parts/actions.js";
import { Ago, Empty, Facts, Heading, RunLink, visible } from "../parts/basics.js";
import { NoMatch, Queue } from "../parts/queue.js";
import { useSteadyPage } from "../steady.js";

const idOf = (item) => item.run_id;

export function Handlers({ query: { run, tenant, cursor } }) {
  const live = useSteadyPage("handlers", { run_id: run, tenant, cursor }, { idOf });
  const none = html`<${Empty} icon="check" tone="good" title="No handler has given up">
    A run appears here once its handler has used all its tries.
  <//>`;
  return html`
    <${Heading} title="Handlers that gave up">These runs could go on, but their handlers got no further. Mend the cause and retry, or cancel the run.<//>
    <${Queue} live=${live} card=${GivenUp} idOf=${idOf}>${run || tenant ? html`<${NoMatch} />` : none}<//>
  `;
}

function GivenUp({ item: { run_id, workflow, tenant, causes, tries, error, gave_up_at } }) {
  const facts = {
    Run: html`<${RunLink} id=${run_id} />`,
    Tenant: tenant && visible(tenant),
    "Called for": [...new Set(causes.map((each) => words(each.split(/[/:]/)[0])))].join(", "),
    Tries: number(tries),
    "Last try": error ? `Raised ${visible(error)}` : "Died, or returned with the work not done",
  };
  return html`<article class="card padded stack">
    <div class="row apart">
      <div class="row"><h2>${visible(workflow)}</h2><small><${Ago} time=${gave_up_at} /></small></div>
      <${Action} label="Retry" primary needsNoReason path="handlers/retry" title="Retry this run's handler?" run=${run_id} tenant=${tenant}
        effect="A resuming process calls the handler again, with all its tries. It may send writes that are approved."
        values=${{ run_id }} done=${() => "The handler will be called again."} />
    </div>
    <${Facts} values=${facts} />
  </article>`;
}
