// The control routes of the gateway that served the page. Paths are relative, so a path prefix is kept.
// Each method takes `call`, the options of `getJson`.

import { RequestError, getJson } from "./request.js";

const SESSIONS_PER_PAGE = 1000;
// Behind a balancer, the next replica may have the vocabulary that this one lacks.
const VOCABULARY_TRIES = 4;

export class LiveGateway {
  title = location.host + location.pathname.replace(/\/ui$/, "");
  // The key lasts as long as the tab. Gateways under one host each have their own.
  storageName = `admin-key ${location.pathname}`;
  /** By an id that is a digest of the tokenizer, so none goes out of date. */
  vocabularies = new Map();

  get key() {
    return sessionStorage.getItem(this.storageName);
  }

  set key(key) {
    if (key === null) sessionStorage.removeItem(this.storageName);
    else sessionStorage.setItem(this.storageName, key);
  }

  get(path, call) {
    return getJson(path, this.key === null ? {} : { authorization: `Bearer ${this.key}` }, call);
  }

  async sessions(call, onProgress) {
    const sessions = [];
    for (let cursor = ""; cursor !== null; onProgress(sessions.length)) {
      const query = new URLSearchParams({ cursor, limit: SESSIONS_PER_PAGE });
      const page = await this.get(`sessions?${query}`, call);
      sessions.push(...page.sessions);
      cursor = page.next_cursor;
    }
    return sessions;
  }

  summary(id, call) {
    return this.get(sessionPath(id), call);
  }

  /** The incidents that stand, and the limit that was hit. They come only with rows, so it asks for few. */
  async trouble(id, call) {
    const { incidents, limit } = await this.get(`${sessionPath(id)}/rows?select=main`, call);
    return { incidents, limit };
  }

  /** The answer with its rows, its summaries from `before` and `after` that, and its vocabulary or null. */
  async session(id, call) {
    const before = await this.summary(id, call);
    const { blobs, ...answer } = await this.get(`${sessionPath(id)}/rows`, call);
    const after = await this.summary(id, call);
    // Callers can choose ids, so after a restart the same one may name a session of another model.
    if (after.created_at !== before.created_at)
      throw new RequestError("Another session took this id while it was loading.");
    for (const image of answer.trajectories.flatMap((row) => row.images ?? []))
      image.data = blobs[image.digest];
    const vocabularyId = before.vocabulary_id ?? after.vocabulary_id;
    const vocabulary = vocabularyId ? await this.vocabulary(vocabularyId, call) : null;
    return { ...answer, before, after, vocabulary };
  }

  async vocabulary(id, call) {
    for (let tries = 0; tries < VOCABULARY_TRIES && !this.vocabularies.has(id); tries++) {
      try {
        this.vocabularies.set(id, await this.get(`vocabulary/${encodeURIComponent(id)}`, call));
      } catch (error) {
        if (error.status !== 404) throw error;
      }
    }
    return this.vocabularies.get(id) ?? null;
  }
}

function sessionPath(id) {
  if (!/^[A-Za-z0-9][\w.-]*$/.test(id)) throw new Error(`"${id}" is not a session id.`);
  return `sessions/${id}`;
}
