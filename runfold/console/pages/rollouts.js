// The list of rollouts.

import { html } from "../html.js";
import { useGet } from "../live.js";
import { Ago, Empty, Heading, visible } from "../parts/basics.js";
import { Loaded } from "../parts/loaded.js";
import { Rehearsal, Standing, actOf, modelOf, rolloutAddress } from "../parts/rollout-words.js";
import { Table } from "../parts/table.js";

const Bundle = ({ bundle }) => (bundle ? html`${visible(bundle.name)}<div><small>${modelOf(bundle) || bundle.api}</small></div>` : html`<span class="soft">None</span>`);

const COLUMNS = [
  ["Workflow", "wraps", (row) => html`<div class="row"><a class="covers run-link" href=${rolloutAddress(row)}>${visible(row.workflow)}</a>${row.scripted && html`<${Rehearsal} />`}</div>`],
  ["Stage", "", (row) => html`<${Standing} rollout=${row} />`],
  ["Stable", "wraps", (row) => html`<${Bundle} bundle=${row.stable} />`],
  ["Candidate", "wraps", (row) => html`<${Bundle} bundle=${row.candidate} />`],
  ["Last change", "wraps", ({ history }) => history.slice(-1).map((last) => html`${actOf(last)}<div><small>${last.actor && `by ${visible(last.actor)} · `}<${Ago} time=${last.at} /></small></div>`)],
];

export function Rollouts() {
  const live = useGet("rollouts", {}, { seconds: 5 });
  const show = ({ items }) =>
    items.length > 0
      ? html`<div class="stacks"><${Table} label="Rollouts" columns=${COLUMNS} rows=${items} keyOf=${rolloutAddress} /></div>`
      : html`<${Empty} icon="branch" title="No rollouts yet">
          A workflow appears here once it has a stable bundle. <code>runfold rollout init</code> writes one from its recorded runs.
        <//>`;
  return html`
    <${Heading} title="Rollouts">Each moves a workflow from its stable bundle to a candidate, one stage at a time.<//>
    <${Loaded} live=${live}>${show}<//>
  `;
}
