// Asks the server what it serves, and joins the page's parts.

import { showPlan, showUse } from "./about.js";
import { get } from "./api.js";
import { Composer, isComposing } from "./composer.js";
import { Conversation } from "./conversation.js";
import { Settings } from "./settings.js";

const element = (id) => document.getElementById(id);
const wide = matchMedia("(min-width: 60rem)"); // as in layout.css: the panel fits beside the chat

function showPanel(isShown) {
  element("panel").hidden = !isShown;
  element("toggle").setAttribute("aria-expanded", isShown);
}

async function startChat(about) {
  const settings = new Settings(about);
  await settings.listModels();
  const conversation = new Conversation(about, settings, (isBusy) => (composer.busy = isBusy));
  const composer = new Composer(about, (question) => ask(() => question), () => conversation.stop());

  function ask(takeQuestion) {
    const isReady = settings.check(() => showPanel(true));
    if (isReady) conversation.ask(takeQuestion());
    return isReady;
  }

  element("turns").addEventListener("click", ({ target }) => {
    if (target.dataset.action === "retry" && ask(() => conversation.takeBack())) composer.focus();
    if (target.dataset.action === "edit") composer.restore(conversation.takeBack());
  });
  element("new").addEventListener("click", () => {
    conversation.clear();
    if (!wide.matches) showPanel(false);
    composer.focus();
    settings.listModels().catch(() => {}); // the next message will show what is wrong
  });
  element("toggle").addEventListener("click", () => showPanel(element("panel").hidden));
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || isComposing(event)) return;
    if (wide.matches || element("panel").hidden) conversation.stop();
    else showPanel(false);
  });
  wide.addEventListener("change", () => showPanel(wide.matches));
  showPanel(wide.matches);
  element("welcome").hidden = element("actions").hidden = false;
}

element("reload").addEventListener("click", () => location.reload());
try {
  const about = await get("about");
  showPlan(about);
  if (about.use) showUse(about);
  else await startChat(about);
} catch (error) {
  element("failure-text").textContent = error.message;
  element("failure").hidden = false;
}
