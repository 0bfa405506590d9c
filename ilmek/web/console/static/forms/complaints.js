// The server's objections, each beside its field and in plain words.

import { sentence, spoken } from "../lib/words.js";

/** Pydantic's and JSON Schema's wordings, with what a person should do about each. */
const REWORDINGS = [
  [
    /should match pattern|does not match/,
    "This is not in the expected form. Check it for spaces and unusual characters.",
  ],
  [/^Field required|is a required property/, "Fill this in."],
  [/no more than (\d+) decimal place/, "Use at most $1 digits after the decimal point."],
  [/no more than (\d+) digits? before/, "This is too large. Use at most $1 digits before the decimal point."],
  [/no more than (\d+) digits? in total/, "This has too many digits. Use at most $1."],
  [/multiple of (\S+)/, "Enter a multiple of $1."],
  [/valid (?:number|decimal)|not of type 'number'/, "Enter a number."],
  [/valid integer|not of type 'integer'/, "Enter a whole number."],
  [/valid string|not of type 'string'/, "Enter text."],
  [/valid boolean|not of type 'boolean'/, "Answer with yes or no."],
  [/valid (?:list|array)|not of type 'array'/, "Enter a list."],
  [/valid dictionary|be an object|not of type 'object'/, "Enter named fields."],
  [/Extra inputs|Additional properties/, "This has a field that is not asked for."],
  [/not valid under any|valid under each/, "This is not one of the accepted kinds of answer."],
  [/^(?:Value error|Assertion failed), (.*)/s, "$1"],
  [/^(?:Input|String|List|Value|Decimal input) should (.*)/s, "This should $1"],
];

function reworded(message) {
  for (const [pattern, wording] of REWORDINGS) {
    const match = pattern.exec(message);
    if (match) return sentence(wording.replace("$1", () => match[1]));
  }
  return sentence(message);
}

/** The objections in a pause's `rejected`, which reads "the answer is not valid: at lines[0].count: …; at …". */
export function objectionsIn(rejected) {
  return rejected
    .replace(/^the answer is not valid: /, "")
    .split(/; (?=at \S+: )/)
    .map((part) => {
      const [, place = "", message] = part.match(/^(?:at (\S+): )?(?:\w+Error: )?(.*)$/s);
      const path = [...place.matchAll(/\[(\d+)\]|[^.[\]]+/g)].map(([name, index]) => (index ? Number(index) : name));
      return { path, message };
    });
}

/** Marks the fields, and gives the objections that belong to none. */
export function placeComplaints(root, errors) {
  const unplaced = [];
  for (const { path, message } of errors) {
    let [field, depth] = [root, 0];
    while (depth < path.length && field?.child?.(path[depth])) field = field.child(path[depth++]);
    // Past a field that holds no others, the path only names a member of its type, or a place in typed JSON.
    const where = path
      .slice(depth)
      .map((step) => (typeof step === "number" ? step + 1 : spoken(step)))
      .join(" › ");
    if (field?.complain && (depth > 0 || !where))
      field.complain((field.child && where ? `${where}: ` : "") + reworded(message));
    else unplaced.push((where && `${where}: `) + reworded(message));
  }
  return unplaced;
}
