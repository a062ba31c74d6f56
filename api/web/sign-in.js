// The form that asks for a token.

import { ask } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";
import { forgetToken, keepToken } from "./token.js";
import { brand } from "./widgets.js";

const HELP = [
  ["The owner’s token is in the file ", h("code", "token"), " in the daemon’s state directory. "],
  [h("code", "skerry token create"), " makes one for someone else."],
];

/** Keeps the token if the daemon accepts it. Returns what is wrong otherwise. */
export async function tryToken(typed, options) {
  const secret = typed.trim();
  if (!/^[\x20-\x7e]+$/.test(secret)) return "A token has only ASCII letters, digits and signs.";
  try {
    await ask("v1/whoami", { secret });
  } catch (refusal) {
    return sentence(refusal.message);
  }
  forgetToken();
  keepToken(secret, options);
  return null;
}

/** `done` is told what was wrong with the token, or null. */
export function signInForm(complaint, done) {
  const onsubmit = async (event) => {
    event.preventDefault();
    const { token, remember } = event.target.elements;
    done(await tryToken(token.value, { remember: remember.checked }));
  };
  const input = { id: "token", type: "password", required: true, autocomplete: "off" };
  return h(
    "main.sign-in",
    h(
      "form.panel",
      { onsubmit },
      h("h1.brand", brand),
      h("label.field", h("span", "Token"), h("input", input)),
      complaint && h("p.fault", { role: "alert" }, complaint),
      h(
        "label.tick",
        h("input", { id: "remember", type: "checkbox" }),
        "Remember it in this browser",
      ),
      h("button.primary", "Sign in"),
      h("p.quiet", HELP),
    ),
  );
}
