// One request to the gateway. It ends when the gateway falls silent, however long a steady answer takes.

import { parseJson } from "./text.js";

export const SILENCE_SECONDS = 10;

export class RequestError extends Error {
  /** With no `status`, no whole answer came. Only the gateway's own errors have a `code`. */
  constructor(message, status = null, code = null) {
    super(message);
    Object.assign(this, { status, code });
  }

  /** Whether the same request may well succeed later. */
  get isTransient() {
    return this.status === null || this.status >= 500 || [408, 429].includes(this.status);
  }
}

/** `signal` calls it off. `seconds` is the longest silence, before the answer or within it. */
export async function getJson(path, headers, { signal, seconds = SILENCE_SECONDS }) {
  const silence = new AbortController();
  let timer, response;
  const restartTimer = () => {
    clearTimeout(timer);
    timer = setTimeout(() => silence.abort(), seconds * 1000);
  };
  let text = "";
  try {
    restartTimer();
    const either = AbortSignal.any([signal, silence.signal]);
    response = await fetch(path, { headers, signal: either, cache: "no-store", redirect: "error" });
    restartTimer();
    const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
    for (let part; reader && !(part = await reader.read()).done; restartTimer()) text += part.value;
  } catch {
    signal.throwIfAborted();
    const what = response ? "The gateway's answer broke off" : "The gateway does not answer";
    const why = silence.signal.aborted ? `nothing came for ${seconds} seconds` : "the connection failed";
    throw new RequestError(`${what}: ${why}.`);
  } finally {
    clearTimeout(timer);
  }
  return answerOf(response, text);
}

function answerOf({ ok, status }, text) {
  let body;
  try {
    body = parseJson(text);
  } catch {
    if (ok) throw new RequestError("The gateway's answer is incomplete, or is not JSON.");
  }
  if (ok) return body;
  const { message = `The server answered with status ${status}.`, code } = body?.error ?? {};
  throw new RequestError(message, status, code);
}
