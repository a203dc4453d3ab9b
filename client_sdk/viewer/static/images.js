// An image that the model saw: `{ digest, media_type, start, end, data }`, with `data` in base64.

import { h } from "./dom.js";
import { asText, counted } from "./text.js";

// SVG is a document, and is never shown.
const RASTER_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/** Its caption, above the picture if that can be shown. */
export function imageFigure({ digest, media_type: type, start, end, data = "" }, attributes = {}) {
  const bytes = Math.floor((data.length * 3) / 4) - (data.slice(-2).split("=").length - 1);
  const facts = [asText(type), counted(bytes, "byte"), `${counted(end - start, "token")} at ${start}:${end}`];
  const caption = h("figcaption", { title: `SHA-256 ${digest}` }, facts.join(" · "));
  const isRaster = RASTER_TYPES.includes(type);
  if (!isRaster) caption.append(" · this type is not shown");
  const picture =
    isRaster &&
    h("img", {
      src: `data:${type};base64,${data}`,
      alt: "An image that the model saw",
      onload: () => caption.append(` · ${picture.naturalWidth}×${picture.naturalHeight}`),
      onerror: () => {
        picture.remove();
        caption.append(" · cannot be read");
      },
    });
  return h("figure.image", attributes, caption, picture);
}

/** By the parts of `messages` that stand for them. Both are in order, and one file may come twice. */
export function imagesByPart({ messages, images = [] }) {
  const left = Map.groupBy(images, (image) => image.digest);
  const parts = messages.flatMap(({ content }) => (Array.isArray(content) ? content : []));
  return new Map(parts.map((part) => [part, left.get(part?.digest)?.shift()]));
}
