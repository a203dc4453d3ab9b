// The control routes of the gateway that served the page. Paths are relative, so a path prefix is kept.

import { parseJson } from "./text.js";

const SESSIONS_PER_PAGE = 2000;

export class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export class LiveGateway {
  title = location.host + location.pathname.replace(/\/ui$/, "");
  // The key lasts as long as the tab. Gateways under one host each have their own.
  storageName = `admin-key ${location.pathname}`;

  get key() {
    return sessionStorage.getItem(this.storageName);
  }

  set key(key) {
    if (key === null) sessionStorage.removeItem(this.storageName);
    else sessionStorage.setItem(this.storageName, key);
  }

  async get(path) {
    const headers = this.key === null ? {} : { authorization: `Bearer ${this.key}` };
    const response = await fetch(path, { headers, cache: "no-store", redirect: "error" }).catch(() => {
      throw new Error("The gateway does not answer. Check that it runs, then press Refresh.");
    });
    const text = await response.text();
    if (response.ok) return parseJson(text);
    const fromGateway =
      response.headers.get("content-type") === "application/json" && parseJson(text).error?.message;
    throw new HttpError(
      response.status,
      fromGateway || `The server answered with status ${response.status}.`,
    );
  }

  async sessions(onProgress) {
    const sessions = [];
    for (let cursor = ""; cursor !== null; onProgress(sessions.length)) {
      const page = await this.get(`sessions?${new URLSearchParams({ cursor, limit: SESSIONS_PER_PAGE })}`);
      sessions.push(...page.sessions);
      cursor = page.next_cursor;
    }
    return sessions;
  }

  summary(id) {
    return this.get(sessionPath(id));
  }

  async rows(id) {
    const { blobs, ...rows } = await this.get(`${sessionPath(id)}/rows`);
    for (const image of rows.trajectories.flatMap((row) => row.images ?? []))
      image.data = blobs[image.digest];
    return rows;
  }

  /** Kept for as long as the sessions are of one model. */
  async vocabulary(model) {
    if (this.known?.model !== model) this.known = { model, vocabulary: await this.get("vocabulary") };
    return this.known.vocabulary;
  }
}

function sessionPath(id) {
  if (!/^[A-Za-z0-9][\w.-]*$/.test(id)) throw new Error(`"${id}" is not a session id.`);
  return `sessions/${id}`;
}
