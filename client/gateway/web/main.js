// Polls the cluster's status, and hands it to the parts of the page.

import { fetchStatus } from "./api.js";
import { offerModels, startChat } from "./chat.js";
import { showCluster, showOutage } from "./cluster.js";
import { Watch } from "./watch.js";

const POLL_MS = 500;
const HIDDEN_POLL_MS = 3000;

const watch = new Watch();

async function poll() {
  try {
    await fetchStatus().then(onStatus, onOutage);
  } finally {
    document.querySelector("main").hidden = false;
    setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  }
}

function onStatus(status) {
  watch.see(status, performance.now() / 1000);
  showCluster(watch);
  offerModels(status.models);
}

function onOutage(error) {
  watch.miss();
  showOutage(watch, error.message);
}

startChat();
poll();
