// The data in a saved page.

import { groupsOf } from "./groups.js";
import { denoised, parseJson } from "./text.js";

export class SavedBatch {
  async load() {
    if (this.episodes) return;
    const { episodes, ...index } = await unpack("index");
    Object.assign(this, index);
    const prompts = index.prompts.map((own) => own && index.shared_prompt + own);
    this.episodes = episodes.map((listing, episode) => ({
      ...listing,
      episode,
      advantage: denoised(listing.advantage),
      prompt: prompts[listing.prompt],
    }));
    this.groups = groupsOf(this.episodes, index.group_means);
  }

  async episode(index) {
    const perBlock = this.episodes_per_block;
    const episode = await unpack("episodes", Math.floor(index / perBlock), index % perBlock);
    const images = episode.trajectories.flatMap((row) => row.images ?? []);
    for (const [digest, same] of Map.groupBy(images, (image) => image.digest)) {
      const data = lineOf("image", this.images.indexOf(digest), 0);
      for (const image of same) image.data = data;
    }
    return episode;
  }

  vocabulary() {
    return (this.pieces ??= unpack("vocabulary"));
  }
}

function lineOf(name, block, line) {
  const lines = document.querySelectorAll(`script[data-block="${name}"]`)[block]?.textContent.split("\n");
  if (lines?.at(-1) !== "")
    throw new Error("This file is cut short. Copy it again, or write it anew with `show --html`.");
  return lines[line];
}

async function unpack(name, block = 0, line = 0) {
  const packed = atob(lineOf(name, block, line));
  const bytes = new Uint8Array(packed.length).map((_, index) => packed.charCodeAt(index));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return parseJson(await new Response(stream).text());
}
