// The data in a saved page.

import { groupsOf } from "./groups.js";
import { parseJson } from "./text.js";

export class SavedBatch {
  async load() {
    if (this.episodes) return;
    const { episodes, ...index } = await unpack("index");
    Object.assign(this, index);
    this.episodes = episodes.map((listing, episode) => ({ ...listing, episode }));
    this.groups = groupsOf(this.episodes);
  }

  episode(index) {
    return unpack("episodes", Math.floor(index / this.episodes_per_block), index % this.episodes_per_block);
  }

  vocabulary() {
    return (this.pieces ??= unpack("vocabulary"));
  }
}

async function unpack(name, block = 0, line = 0) {
  const lines = document.querySelectorAll(`script[data-block="${name}"]`)[block]?.textContent.split("\n");
  if (lines?.at(-1) !== "")
    throw new Error("This file is cut short. Copy it again, or write it anew with `show --html`.");
  const packed = atob(lines[line]);
  const bytes = new Uint8Array(packed.length).map((_, index) => packed.charCodeAt(index));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return parseJson(await new Response(stream).text());
}
