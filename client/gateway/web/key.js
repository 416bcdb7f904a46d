// The client key, which is kept for this tab only.

import { byId } from "./dom.js";

const STORED_AS = "shardctl-key";

export const storedKey = () => sessionStorage.getItem(STORED_AS);

/** Show the form in place of the page, and resolve once a key has been entered. */
export async function askForKey({ wasRefused }) {
  const form = byId("lock");
  const field = byId("key");
  byId("refusal").hidden = !wasRefused;
  form.hidden = false;
  field.select();
  field.focus();
  await new Promise((resolve) => {
    const accept = (event) => {
      event.preventDefault();
      sessionStorage.setItem(STORED_AS, field.value.trim());
      resolve();
    };
    form.addEventListener("submit", accept, { once: true });
  });
  form.hidden = true;
}
