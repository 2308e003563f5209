// Line drawings on a grid of 24.

import { html } from "../html.js";

const RING = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0";
const PATHS = {
  runs: "M4 6h10M8 12h12M6 18h9",
  charts: "M5 20v-8M12 20V4M19 20V9",
  quarantine: "M12 3l8 3v6c0 4-3 7.5-8 9c-5-1.5-8-5-8-9V6zM12 8v4M12 15.5v.1",
  check: `${RING}M8.5 12.5l2.5 2.5l4.5-5.5`,
  doubt: `${RING}M9.5 9.5a2.5 2.5 0 1 1 3.5 2.3c-.7.4-1 .9-1 1.7M12 16.8v.1`,
  code: "M8 7l-5 5l5 5M16 7l5 5l-5 5",
  search: "M4 11a7 7 0 1 0 14 0a7 7 0 1 0-14 0M16 16l4 4",
  alert: "M12 4l9 16H3zM12 10v4M12 17v.1",
  call: "M4 5h16v11H10l-4 4v-4H4z",
  tool: "M13 3L5 14h6l-1 7l9-11h-6z",
  globe: `${RING}M3 12h18M12 3c-5 5-5 13 0 18c5-5 5-13 0-18`,
  quote: "M6 3h12v18l-6-4l-6 4z",
  enter: "M14 4h6v16h-6M4 12h11M11 8l4 4l-4 4",
  leave: "M10 4H4v16h6M9 12h11M16 8l4 4l-4 4",
  receipt: "M6 3h12v18l-3-2l-3 2l-3-2l-3 2zM9 8h6M9 12h6",
  theme: "M20 14A8.5 8.5 0 1 1 10 4a7 7 0 0 0 10 10z",
  file: "M6 3h8l4 4v14H6zM14 3v4h4",
  thumbUp: "M7 11v9H3v-9zM7 11l4-8c2 0 3 1.5 2.5 3.5L13 10h6c1.3 0 2.2 1.1 2 2.4l-1.2 6c-.2.9-1 1.6-2 1.6H7",
  thumbDown: "M7 13V4H3v9zM7 13l4 8c2 0 3-1.5 2.5-3.5L13 14h6c1.3 0 2.2-1.1 2-2.4l-1.2-6C19.6 4.7 18.8 4 17.8 4H7",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  back: "M14 6l-6 6l6 6",
  up: "M12 19V5M6 11l6-6l6 6",
  close: "M6 6l12 12M18 6L6 18",
  filter: "M4 6h16M7 12h10M10 18h4",
  user: "M8 8a4 4 0 1 0 8 0a4 4 0 1 0-8 0M4 21c0-8 16-8 16 0",
  branch: "M7 21V4M4 7l3-3l3 3M7 19c0-6 10-3 10-11M14 11l3-3l3 3",
  undo: "M8 5L4 9l4 4M4 9h10a5.5 5.5 0 0 1 0 11H9",
  stop: "M8 3h8l5 5v8l-5 5H8l-5-5V8zM8.5 12h7",
  forward: "M10 6l6 6l-6 6",
};

export const Icon = ({ name }) => html`<svg class="icon" viewBox="0 0 24 24" aria-hidden="true"><path d=${PATHS[name]} /></svg>`;
