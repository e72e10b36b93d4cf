// HTTP requests to the server, which substitutes the access token into every script.

const TOKEN = "__TOKEN__";
const OBJECT_URL_LIFETIME_MS = 60_000;

export class ConnectionError extends Error {}
export class StaleRequestError extends Error {}

export function buildUrl(path, query = {}) {
  return `${path}?${new URLSearchParams({ token: TOKEN, ...query })}`;
}

async function sendRequest(path, query, options) {
  let response;
  try {
    response = await fetch(buildUrl(path, query), options);
  } catch {
    throw new ConnectionError(
      "fsljax has stopped. Your work is saved. The address changes at every start: run it again, and open the new one.");
  }
  if (response.status === 403) {
    throw new ConnectionError(
      "fsljax was restarted, and its address has changed. Your work is saved. Open the new address that it printed.");
  }
  if (response.status === 409) throw new StaleRequestError(await response.text());
  if (!response.ok) throw new Error(await response.text());
  return response;
}

// Resolves to null if the state still has `knownVersion`.
export async function fetchState(knownVersion = "") {
  const response = await sendRequest("state", { after: knownVersion });
  return response.status === 204 ? null : response.json();
}

export async function fetchNearestExamples(imageId) {
  return (await sendRequest(`nearest/${imageId}`)).json();
}

// Resolves to the new state, whose `message` acknowledges the command.
export async function postCommand(name, parameters = {}) {
  return (await sendRequest(name, {}, { method: "POST", body: JSON.stringify(parameters) })).json();
}

export async function downloadFile(name) {
  const href = URL.createObjectURL(await (await sendRequest(name)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}
