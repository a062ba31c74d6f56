// The address: `#/VIEW/ID?PARAMETERS`. Whatever can be seen can be linked to.

export function currentRoute() {
  const [path, ...query] = location.hash.replace(/^#\/?/, "").split("?");
  const [view, id] = path.split("/");
  const params = Object.fromEntries(new URLSearchParams(query.join("?")));
  return { view: view || "map", id: id || null, params };
}

/** It stays within the nested instance that is being looked at, unless `params` names another. */
export function link(path, params = {}) {
  const all = Object.entries({ instance: currentRoute().params.instance, ...params });
  const query = new URLSearchParams(all.filter(([, value]) => value)).toString();
  return `#/${path}${query && "?"}${query}`;
}

/** The present view with some parameters changed. */
export function variant(changes) {
  const { view, id, params } = currentRoute();
  return link(id ? `${view}/${id}` : view, { ...params, ...changes });
}
