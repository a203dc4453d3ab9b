// The page of one saved episode, and the layout that it shares with a live session.

import { h } from "./dom.js";
import { endingOf } from "./ending.js";
import { Explorer } from "./explorer.js";
import { rowsOf } from "./row.js";
import { decimal, fixed, signed } from "./text.js";
import { badge, facts, figure, isNotable, panel } from "./widgets.js";

const NAMED_ROWS = 5;
export const GUESSED =
  "Which row is main, the one with the final answer, is a guess. Name it with agents or final_turn.";
const UNFINISHED = "Unfinished, so mask_unfinished_episode masked its rows.";
const STRAY = "Left out of exports, since the model sampled an image's placeholder";

export async function episodeView({ source, route, trail }) {
  const index = route.index("episode", source.episodes.length);
  if (index === null) throw new Error(`This batch has no episode ${route.params.episode}.`);
  const [episode, vocabulary] = await Promise.all([source.episode(index), source.vocabulary()]);
  const { group } = source.groups.find((group) => group.episodes[0].group_id === episode.group_id);
  const { session_id: session, model, finished, attempts, dropped, reward_components: components } = episode;
  const rows = rowsOf(episode.trajectories, vocabulary, episode.reward_score === null);
  return detailView(route, rows, {
    title: `Episode ${index}`,
    totals: episode,
    heading: [
      badge(episode.status),
      isNotable(episode.stop_reason, episode.status) && figure("stop", episode.stop_reason),
      figure("reward", decimal(episode.reward_score)),
      figure("advantage", signed(episode.advantage)),
      figure("sample", episode.sample_index),
      h("a", { href: trail.groupLink(group) }, "Compare with its group"),
      endingOf(episode),
      rewardNote(episode, rows),
      dropped.unfinished > 0 && h("p.note", UNFINISHED),
      episode.main_guessed && h("p.note", GUESSED),
    ],
    aside: [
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
          "before turn rewards": Number.isFinite(episode.base_reward) ? decimal(episode.base_reward) : null,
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
  return unpaid.length > 0 && h("p.note", `No reward, so not for training: ${namesOf(unpaid)}.`);
}

function strayNote(rows) {
  const strays = rows.filter((row) => row.isLeftOut);
  return strays.length > 0 && h("p.note", `${STRAY}: ${namesOf(strays)}.`);
}

function namesOf(rows) {
  const names = rows.slice(0, NAMED_ROWS).map((row) => row.name);
  return names.join(", ") + (rows.length > NAMED_ROWS ? ` and ${rows.length - NAMED_ROWS} more` : "");
}

function attemptFacts({ stop_reason: stop, session_id: session, error }) {
  return facts({ stop, session, error });
}

function secondsOf({ seconds, model_seconds: model, other_seconds: other }) {
  if (![model, other].every(Number.isFinite)) return fixed(seconds, 3);
  return `${fixed(seconds, 3)}: model ${fixed(model, 3)}, other ${fixed(other, 3)}`;
}

export function detailView(route, rows, { title, heading, aside, totals }) {
  const overview = h("div.overview.compact", h("h1", title), heading, strayNote(rows));
  // The page before this one may have been scrolled, and an error is at the top.
  const view = { title, content: [overview], mounted: () => overview.scrollIntoView() };
  if (!rows.length) {
    view.content.push(h("div.rowless", h("p.empty", "No rows: no reply of the model was recorded."), aside));
    return view;
  }
  const explorer = new Explorer(route, rows, aside, totals);
  view.content.push(explorer.timeline.element, explorer.element);
  return {
    ...view,
    explorer,
    mounted() {
      view.mounted();
      explorer.mounted();
    },
    get keys() {
      return explorer.keys;
    },
  };
}
