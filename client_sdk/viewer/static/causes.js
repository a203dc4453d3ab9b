// The words for each kind of fork. `terminal/forks.py` has the same titles.

import { counted } from "./text.js";

const NEW_CONVERSATION = "A new conversation";
const BY_CAUSE = {
  repeat: ["The same request came again", "A retry, a vote or a loop. It was sampled anew."],
  agent: ["Another agent spoke", "The request's model named another agent, and no row mixes two."],
  tools: ["The tools changed", "Tools are part of the prompt, so the old tokens could not be kept."],
  template_kwargs: [
    "The template's options changed",
    "They are part of the prompt, so the old tokens could not be kept.",
  ],
  system_prompt: [
    "Another system prompt",
    "A prompt with a part that changes, such as the time, or a history that is handed to another role.",
  ],
  reply: [
    "The agent edited a reply",
    "What it sent back is not what was sampled. The model saw the edit as context.",
  ],
  message: ["A message changed", "The agent sent an earlier message with other content."],
  template: [
    "The template rewrote the history",
    "The agent only added messages, but the template's text for them does not extend the recorded tokens.",
  ],
};
const BY_CHANGE = {
  new: () => [
    NEW_CONVERSATION,
    "It goes on from no earlier one: a sub-agent, a side request such as for a title, or a fresh start.",
  ],
  new_similar: () => [NEW_CONVERSATION, "It has no history, but it begins much like an earlier request."],
  dropped: (old) => [
    `The agent dropped ${counted(old, "message")}`,
    "It left part of its history out, as a sliding window does.",
  ],
  inserted: (_, now) => [
    `The agent inserted ${counted(now, "message")}`,
    "It put something, such as a reminder, into the history that it had already sent.",
  ],
  replaced: (old, now) => [
    `The agent replaced ${counted(old, "message")} with ${now}`,
    "As when it summarizes its history, or goes back to an earlier point.",
  ],
  moved: (old) => [
    `The agent moved ${counted(old, "message")}`,
    "The history has another order, as when a reminder is always sent last.",
  ],
  diverged: () => [
    "Another request from the same point",
    "Both have the same history and then ask something else. One may be a side question.",
  ],
  extended: () => [
    "The agent added other text to a reply",
    "Both rows keep the sampled reply. What the agent appended to it differs, and is context.",
  ],
  reformatted: () => [
    "The agent sent a reply back in another form",
    "Its whitespace, reasoning or calls are written differently, so the turns after it were not recognized.",
  ],
  stray_placeholder: () => [
    "A reply could not be continued",
    "The model sampled an image's placeholder in it, so it was tokenized again as text.",
  ],
};
// A gateway that records no `change` does not tell these apart.
const EARLIER_WORDS = {
  system_prompt: ["Another system prompt", "A sub-agent, a side request, or a prompt that changes."],
  message: ["The history differs", "The agent rewrote, dropped or summarized messages, or began anew."],
  reply: ["The history differs at a reply", "The agent edited that reply, or dropped it."],
};

/** A title, and a sentence that explains it. */
export function causeOf(turn) {
  const { cause, old_messages: old, new_messages: now } = turn.fork;
  const change = changeOf(turn);
  if (Object.hasOwn(BY_CHANGE, change)) return BY_CHANGE[change](old, now);
  if (!change && Object.hasOwn(EARLIER_WORDS, cause)) return EARLIER_WORDS[cause];
  return Object.hasOwn(BY_CAUSE, cause) ? BY_CAUSE[cause] : [cause, ""];
}

function changeOf({ fork: { cause, change, message_index: index }, parent_id: parent, row }) {
  if (change || cause !== "reply" || index === null) return change;
  // An edited reply is never the parent's, since a turn continues only a reply that it has kept.
  return row.turns.some((turn) => turn.id === parent && turn.message_index === index) ? "extended" : null;
}
