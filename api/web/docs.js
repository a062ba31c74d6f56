// The page at /docs: Swagger UI, with the token of whoever has signed in to the main page.

import { token } from "./token.js";

const spec = await (await fetch("openapi.json")).json();
// Behind a proxy the routes may have a prefix, which only the browser knows.
spec.servers = [{ url: new URL(".", location.href).href.slice(0, -1) }];

const ui = SwaggerUIBundle({ spec, dom_id: "#app", tryItOutEnabled: true });
if (token()) ui.preauthorizeApiKey("token", token());
