// Where the token is kept: for this tab, or in this browser if its user asks for that.

// Daemons behind one proxy share an origin, and so their storage.
const KEY = `skerry token ${new URL("..", import.meta.url).pathname}`;

export function token() {
  return sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);
}

export function keepToken(secret, { remember = false } = {}) {
  (remember ? localStorage : sessionStorage).setItem(KEY, secret);
}

export function forgetToken() {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
}

/** Takes the token from `#token=...`, and wipes it from the address and the tab's history. */
export function takeTokenFromAddress() {
  const secret = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (secret !== null) history.replaceState(null, "", location.pathname + location.search);
  return secret;
}
