// The page of one saved episode, and the layout that it shares with a live session.

import { h, longText } from "./dom.js";
import { Explorer } from "./explorer.js";
import { rowsOf } from "./row.js";
import { decimal, fixed, signed } from "./text.js";
import { badge, facts, figure, isNotable, panel } from "./widgets.js";

export const GUESSED = "Which row is main is a guess. Name it with agents or final_turn.";
const STRAY = "Left out of exports, since the model sampled an image's placeholder";

export async function episodeView({ source, route, trail }) {
  const index = route.index("episode", source.episodes.length);
  if (index === null) throw new Error(`This batch has no episode ${route.params.episode}.`);
  const [episode, vocabulary] = await Promise.all([source.episode(index), source.vocabulary()]);
  const { group } = source.groups.find((group) => group.episodes[0].group_id === episode.group_id);
  const { session_id: session, model, finished, attempts, dropped, reward_components: components } = episode;
  const rows = rowsOf(episode.trajectories, vocabulary);
  return detailView(route, rows, {
    title: `Episode ${index}`,
    heading: [
      badge(episode.status),
      isNotable(episode.stop_reason, episode.status) && figure("stop", episode.stop_reason),
      figure("reward", decimal(episode.reward_score)),
      figure("advantage", signed(episode.advantage)),
      figure("sample", episode.sample_index),
      h("a", { href: trail.groupLink(group) }, "Compare with its group"),
      rewardNote(episode, rows),
      episode.main_guessed && h("p.note", GUESSED),
    ],
    aside: [
      panel("Error", episode.error && h("pre.error", longText(episode.error))),
      panel("Earlier attempts", episode.earlier_attempts?.map(attemptFacts)),
      panel("Metrics", facts(episode.reward_metrics)),
      panel(
        "Episode",
        facts({
          session,
          run: episode.run_id,
          repeat: episode.repeat_index,
          model,
          finished,
          attempts,
          incidents: episode.incidents,
          seconds: secondsOf(episode),
          components,
          dropped,
        }),
      ),
      panel("Metadata", facts(episode.metadata)),
      panel("Sample", facts(episode.sample)),
    ],
  });
}

function rewardNote(episode, rows) {
  if (episode.reward_score === null)
    return h("p.note", "Not scored, so it is not for training, whatever its mask.");
  const unpaid = rows.filter(
    ({ isFrozen, trajectory }) => !isFrozen && trajectory.agent && trajectory.reward_score === null,
  );
  const names = unpaid.map((row) => row.name).join(", ");
  return unpaid.length > 0 && h("p.note", `No reward, so not for training: ${names}.`);
}

function strayNote(rows) {
  const names = rows.filter((row) => row.trajectory.stray_placeholder).map((row) => row.name);
  return names.length > 0 && h("p.note", `${STRAY}: ${names.join(", ")}.`);
}

function attemptFacts({ stop_reason: stop, session_id: session, error }) {
  return facts({ stop, session, error });
}

function secondsOf({ seconds, model_seconds: model, other_seconds: other }) {
  if (![model, other].every(Number.isFinite)) return fixed(seconds, 1);
  return `${fixed(seconds, 1)}: model ${fixed(model, 1)}, other ${fixed(other, 1)}`;
}

export function detailView(route, rows, { title, heading, aside }) {
  const overview = h("div.overview.compact", h("h1", title), heading, strayNote(rows));
  const view = { title, content: [overview] };
  if (!rows.length) {
    view.content.push(h("div.scroll", h("p.empty", "No rows: no reply of the model was recorded."), aside));
    return view;
  }
  const explorer = new Explorer(route, rows, aside);
  view.content.push(explorer.element);
  return {
    ...view,
    explorer,
    mounted: () => explorer.mounted(),
    get keys() {
      return explorer.keys;
    },
  };
}
