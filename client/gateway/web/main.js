// Polls the cluster's status, and hands it to the parts of the page.

import { fetchRequests, fetchRole, fetchStatus } from "./api.js";
import { followCluster, startChat } from "./chat/chat.js";
import { showCluster, showOutage } from "./cluster/cluster.js";
import { showOperator, startOperator } from "./cluster/operator.js";
import { Watch } from "./cluster/watch.js";

const POLL_MS = 500;
const HIDDEN_POLL_MS = 3000;

const watch = new Watch();

async function poll() {
  try {
    await fetchAll().then(onStatus, onOutage);
  } finally {
    document.querySelector("main").hidden = false;
    setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  }
}

async function fetchAll() {
  const status = await fetchStatus();
  const role = await fetchRole();
  const hasRequests = status.requests.running + status.requests.queued > 0;
  const requests = role.is_operator && hasRequests ? await fetchRequests() : [];
  return { status, role, requests };
}

function onStatus({ status, role, requests }) {
  watch.see(status, performance.now() / 1000);
  showCluster(watch, role.is_operator);
  showOperator(role.is_operator, requests);
  followCluster({ models: status.models, defaultModel: role.default_model });
}

function onOutage(error) {
  watch.miss();
  showOutage(watch, error.message);
  followCluster();
}

startOperator();
await startChat(watch);
poll();
