// The page: who is signed in, which view is open, and keeping it current.
//
// A view is made by a function of `page`, and has `title()`, `load()` and `draw()`. It may have
// `idleMs()`, if what it shows changes without events, and `close()`.

import { get, Refusal } from "./api.js";
import { readCluster } from "./cluster.js";
import { h, render } from "./dom.js";
import { sentence } from "./format.js";
import { frame } from "./frame.js";
import { Live } from "./live.js";
import { currentRoute, link } from "./route.js";
import { signInForm, tryToken } from "./sign-in.js";
import { installTheme } from "./theme.js";
import { forgetToken, takeTokenFromAddress, token } from "./token.js";
import { installTooltip } from "./tooltip.js";
import { jobView } from "./view-job.js";
import { jobsView } from "./view-jobs.js";
import { mapView } from "./view-map.js";
import { submitView } from "./view-submit.js";
import { timelineView } from "./view-timeline.js";
import { empty, loading } from "./widgets.js";

const VIEWS = { map: mapView, jobs: jobsView, timeline: timelineView, submit: submitView };
const IDLE_MS = 10_000;

const page = {
  me: null,
  route: currentRoute(),
  cluster: null,
  instance: null, // as /v1/instance has it, if a nested one is being looked at
  readAt: null,
  isLost: false,
  notice: null,
  now: () => Date.now() / 1000 + (page.cluster?.clockOffset ?? 0),
  mayChange: (job) => page.me.role !== "read-only" && page.maySeeInside(job),
  maySeeInside: (job) => page.me.role === "admin" || page.me.user === job.user,
  refresh: () => live?.now(),
  redraw,
  signOut,
  /** Does something for the user, and tells them if it is refused. */
  async act(action) {
    page.notice = await action().then(
      () => null,
      (refusal) => sentence(refusal.message),
    );
    page.refresh();
    redraw();
  },
};
let live = null;
let open = null; // the view, with whether it has been loaded or why it could not be
let complaint = null;

function redraw() {
  const root = document.getElementById("app");
  if (!live) {
    document.title = "Sign in · Skerry";
    return render(root, signInForm(complaint, begin));
  }
  const isReady = open.isLoaded && !open.problem;
  document.title = `${page.isLost ? "Disconnected" : isReady ? open.view.title() : "…"} · Skerry`;
  render(root, frame(page, open.key, isReady ? open.view.draw() : placeholder()));
}

function placeholder() {
  const back = h("a", { href: link("map", { instance: null }) }, "Go to the map");
  return open.problem ? h("div.panel", empty(sentence(open.problem), h("br"), back)) : loading();
}

async function read() {
  const reading = open;
  const { instance } = page.route.params;
  try {
    const [me, cluster] = await Promise.all([
      page.me ?? get("v1/whoami"),
      readCluster(instance, page.cluster),
    ]);
    const nested =
      instance && page.instance?.id !== instance && (await get("v1/instance", { instance }));
    if (reading !== open) return true;
    Object.assign(page, { me, cluster, instance: instance ? nested || page.instance : null });
    await reading.view.load();
    Object.assign(reading, { isLoaded: true, problem: null });
    Object.assign(page, { isLost: false, readAt: page.now() });
  } catch (error) {
    if (!(error instanceof Refusal)) reportError(error);
    if (error.status === 401 && reading === open) signOut(sentence(error.message));
    page.isLost = Boolean(error.isOutage);
    if (!page.isLost) reading.problem = error.message;
  }
  try {
    redraw();
  } catch (error) {
    reportError(error); // The next reading may go better.
  }
  return !page.isLost;
}

function openView() {
  const { view, id, params } = (page.route = currentRoute());
  const key = JSON.stringify([view, id, params.instance]);
  page.notice = null;
  if (open?.key === key) return;
  open?.view.close?.();
  const make = view === "jobs" && id ? jobView : Object.hasOwn(VIEWS, view) ? VIEWS[view] : mapView;
  open = { key, view: make(page), isLoaded: false, problem: null };
  scrollTo(0, 0);
}

function begin(whatIsWrong = null) {
  end();
  complaint = whatIsWrong;
  if (!complaint && token()) {
    openView();
    live = new Live(read, () => open?.view.idleMs?.() ?? IDLE_MS);
  }
  redraw();
  document.getElementById("token")?.focus();
}

function end() {
  live?.stop();
  open?.view.close?.();
  live = open = null;
  Object.assign(page, { me: null, cluster: null, instance: null, readAt: null, isLost: false });
}

function signOut(why = null) {
  forgetToken();
  begin(why);
}

async function followAddress(event) {
  const secret = takeTokenFromAddress();
  if (secret !== null) return begin(await tryToken(secret));
  if (!event || !live) return begin();
  openView();
  redraw();
  page.refresh();
  if (document.activeElement === document.body)
    document.querySelector("main").focus({ preventScroll: true });
}

/** Keys that work everywhere: a digit for each view, and "/" for its search field. */
function followShortcut(event) {
  const isTaken = event.target.closest?.("input, textarea, select, dialog");
  if (isTaken || event.ctrlKey || event.metaKey || event.altKey) return;
  const target = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (!target) return;
  event.preventDefault();
  target.focus();
  target.click();
}

installTheme(redraw);
installTooltip();
addEventListener("keydown", followShortcut);
addEventListener("hashchange", followAddress);
addEventListener("resize", redraw);
setInterval(() => document.hidden || page.isLost || redraw(), 1000); // for times that count
followAddress();
