// The list of conversations, and the warning when they cannot be kept.

import { byId, element, iconButton, onActions, update } from "../dom.js";

export function startHistory(library, { onOpen, onRemove }) {
  onActions(byId("history"), {
    open: (button) => {
      byId("chats").hidePopover();
      byId("chat-view").checked = true; // a narrow screen may be showing the cluster
      onOpen(button.parentNode.dataset.id);
    },
    remove: (button) => {
      const { id, title } = button.parentNode.dataset;
      if (confirm(`Delete “${title}”?`)) onRemove(id);
    },
  });
  byId("download").addEventListener("click", () => {
    const href = URL.createObjectURL(library.exportUnsaved());
    element("a", { href, download: "shardctl-chats.json" }).click();
    URL.revokeObjectURL(href);
  });
  addEventListener("beforeunload", (event) => library.hasUnsaved && event.preventDefault());
}

export function showHistory(library, currentId) {
  update(byId("history"), library.summaries.map((summary) => drawEntry(summary, summary.id === currentId)));
  byId("unstored").hidden = !library.problem;
  update(byId("unstored-reason"), library.problem);
}

function drawEntry({ id, title }, isCurrent) {
  return element(
    "li",
    { "data-id": id, "data-title": title },
    element("button", { type: "button", "data-action": "open", "aria-current": isCurrent && "true" }, title),
    iconButton("delete", "Delete chat", "remove"),
  );
}
