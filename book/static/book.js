"use strict";

// A trace player's frame is sandboxed, so it cannot be measured. It reports its height instead.
addEventListener("message", ({ source, data }) => {
  for (const frame of document.querySelectorAll("iframe")) {
    if (frame.contentWindow === source && data.playerHeight > 0) frame.height = data.playerHeight;
  }
});
// One that loaded before this script was not heard. A change of size makes it report again.
for (const frame of document.querySelectorAll("iframe")) frame.height = 300;

// The search quotes each result by fetching its page, which browsers forbid for files on disk.
DOCUMENTATION_OPTIONS.SHOW_SEARCH_SUMMARY = location.protocol !== "file:";
