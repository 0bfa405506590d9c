// Numbers as people type them: "12,50", "1.250,50", "1 250", "١٢٫٥". What could be read in two ways is refused.

const LOCAL_POINT = (1.5).toLocaleString().includes(",") ? "," : ".";
const isDigit = (code) => /\p{Nd}/u.test(String.fromCodePoint(code));

/** Unicode keeps each script's digits in a row, from zero. */
function asciiDigit(digit) {
  const code = digit.codePointAt(0);
  let zero = code;
  while (isDigit(zero - 1)) zero--;
  return (code - zero) % 10;
}

/** Gives `{text}`, the number as JSON writes it, or `{complaint}`. */
export function readNumber(typed) {
  const digitsInAscii = typed.trim().replace(/\p{Nd}/gu, asciiDigit);
  const tidy = digitsInAscii.replace(/[\s．，－]/g, (mark) => mark.normalize("NFKC")).replace(/^[−–]/, "-");
  const [, sign, body, power = ""] = tidy.match(/^([+-]?)([\d.,٫٬'’ ]*\d[.,]?)(e[+-]?\d{1,3})?$/i) ?? [];
  const unreadable = { complaint: `Enter a number, such as 12 or 12${LOCAL_POINT}50, with no unit or currency sign.` };
  if (!body) return unreadable;

  const [, thousands, mark, rest] = body.match(/^([1-9]\d{0,2})([.,])(\d{3})$/) ?? [];
  if (mark && mark !== LOCAL_POINT) {
    const [large, small] = [thousands + rest, thousands + LOCAL_POINT + rest.replace(/0$/, "")];
    return { complaint: `${body} could mean ${large} or ${small}. Write it as one of those.` };
  }

  // The last mark is the decimal point, unless it is there twice: then it sets thousands apart.
  const last = body.match(/[.,٫](?=\d*$)/);
  const point = last && body.indexOf(last[0]) === last.index ? last.index : body.length;
  const [whole, fraction] = [body.slice(0, point), body.slice(point + 1)];
  if (!/^\d*$|^[1-9]\d{0,2}(?=(\D))(\1\d{2,3})*\1\d{3}$/.test(whole)) return unreadable;
  const digits = whole.replace(/\D/g, "").replace(/^0+/, "") || "0";
  return { text: (sign === "-" ? "-" : "") + digits + (fraction && `.${fraction}`) + power };
}

/** Why a number is outside its schema's bounds, if it is. */
export function outOfBounds(number, { minimum, maximum, exclusiveMinimum, exclusiveMaximum }) {
  if (number < minimum) return `Enter ${minimum} or more.`;
  if (number > maximum) return `Enter ${maximum} or less.`;
  if (number <= exclusiveMinimum) return `Enter more than ${exclusiveMinimum}.`;
  if (number >= exclusiveMaximum) return `Enter less than ${exclusiveMaximum}.`;
  return null;
}
