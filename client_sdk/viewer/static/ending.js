// What went wrong in an episode or session, in words, for the top of its page.

import { h, longText } from "./dom.js";
import { counted, whole } from "./text.js";

const STOPS = {
  context_overflow: "Its last request did not fit in the context.",
  max_turns: "It asked for more turns than max_turns allows.",
  timeout: "It ran out of time.",
  infrastructure: "The infrastructure failed, which is no fault of the policy.",
};

/** The error comes first, and scrolls by itself, so that its start is in sight in any window. */
export function endingOf({ error, stop_reason: stop, incidents, earlier_attempts: earlier = [], metadata }) {
  const reasons = [...new Set(earlier.map((attempt) => attempt.stop_reason ?? "unknown"))].join(", ");
  const failures = incidentsInWords(incidents);
  const remarks = [
    Object.hasOwn(STOPS, stop) && STOPS[stop],
    failures && `Incidents: ${failures}.`,
    earlier.length > 0 &&
      `It was run again after ${counted(earlier.length, "earlier attempt")} (${reasons}).`,
  ].filter(Boolean);
  const problem = error || crashOf(metadata);
  if (!problem && !remarks.length) return null;
  return h(
    "section.ending",
    problem && h("pre.error", { tabindex: 0, "aria-label": "Error" }, longText(problem)),
    remarks.length > 0 && h("p", remarks.join(" ")),
  );
}

/** A command that crashed is graded all the same, so its episode has no error. */
function crashOf({ agent_exit_status: status, agent_output: output = "" } = {}) {
  return status === undefined ? null : `The agent exited with status ${status}.\n${output}`.trim();
}

export function incidentList(incidents = {}) {
  return Object.entries(incidents)
    .map(([cause, count]) => `${cause} ${whole(count)}`)
    .join(", ");
}

export function incidentsInWords(incidents) {
  const counts = incidentList(incidents);
  return counts ? `${counts} (requests that failed and never got a reply, by cause)` : null;
}
