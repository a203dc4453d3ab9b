// A row as the conversation that the agent had.

import { h, longText, paged } from "./dom.js";
import { imageFigure } from "./images.js";
import { asText } from "./text.js";

const MESSAGES_AT_ONCE = 100;

/** Starts at message `from`. `tag(index)` adds to a message's heading. `images` is from `imagesByPart`. */
export function messageList(messages, { images, from = 0, chars = 2000, tag = () => null }) {
  const block = (selector, value) => value && h(selector, { dir: "ltr" }, longText(asText(value, 2), chars));
  const render = (message, index) => {
    const { role, name, tool_call_id: answers, reasoning_content: reasoning, content } = message;
    const calls = callsOf(message).map(({ id, function: called }) =>
      h("div.call", h("b", asText(called?.name)), h("small", asText(id)), block("pre", called?.arguments)),
    );
    const prose = role === "tool" ? "pre" : "div.prose";
    const showPart = (part) =>
      images.get(part) ? imageFigure(images.get(part)) : block(prose, part?.text ?? part);
    const details = [name, answers].filter(Boolean).map((detail) => h("small", asText(detail)));
    return h(
      "section.message",
      { "data-role": asText(role), "data-message": index },
      h("header", h("small", index), h("b", asText(role)), details, tag(index)),
      block("div.prose.reasoning", reasoning),
      Array.isArray(content) ? content.map(showPart) : block(prose, content),
      calls,
    );
  };
  return paged(messages, MESSAGES_AT_ONCE, render, from);
}

export function callsOf(message) {
  return Array.isArray(message.tool_calls) ? message.tool_calls.filter(Boolean) : [];
}

/** The messages around one of them, with a button for those before. */
export function messagesAround(messages, index, options) {
  const from = Math.max(0, index - MESSAGES_AT_ONCE / 2);
  const showEarlier = () =>
    earlier.replaceWith(
      h("span.contents", messagesAround(messages.slice(0, from), from - MESSAGES_AT_ONCE / 2, options)),
    );
  const earlier = from > 0 && h("button.more", { onclick: showEarlier }, "Show earlier");
  return [earlier, messageList(messages, { ...options, from })];
}
