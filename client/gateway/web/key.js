// The key, which is kept for this tab only.

import { byId, showMessage } from "./dom.js";

const STORED_AS = "shardctl-key";

let key = withSession((session) => session.getItem(STORED_AS));
let asking = null; // requests that are refused together share one question

export const storedKey = () => key;

export function keepKey(entered) {
  key = entered;
  withSession((session) => session.setItem(STORED_AS, key));
}

/** Show the form in place of the page, with the reason why the last key failed. Resolve once one is entered. */
export function askForKey(refusal) {
  asking ??= ask(refusal).finally(() => (asking = null));
  return asking;
}

async function ask(refusal) {
  const form = byId("lock");
  const field = byId("key");
  showMessage(byId("refusal"), refusal);
  form.hidden = false;
  field.select();
  field.focus();
  await new Promise((resolve) => {
    const accept = (event) => {
      event.preventDefault();
      resolve();
    };
    form.addEventListener("submit", accept, { once: true });
  });
  keepKey(field.value.trim());
  form.hidden = true;
}

/** Where the browser blocks storage, a key lasts until the page is reloaded. */
function withSession(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
