// Shows what is served: the model's name, the start plan, and how to call a model that does not chat.

import { hasKey } from "./key.js";
import { build, node } from "./tree.js";

const element = (id) => document.getElementById(id);
const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

const USES = {
  complete: {
    purpose: () => "It continues a text",
    path: "v1/completions",
    body: { prompt: "The sun rises in the", max_tokens: 20 },
  },
  embed: {
    purpose: ({ width }) => `It turns a text into a vector of ${width.toLocaleString("en")} numbers`,
    path: "v1/embeddings",
    body: { input: ["The sun rises in the east."] },
  },
  rerank: {
    purpose: () => "It orders documents by how well they answer a query",
    path: "v1/rerank",
    body: { query: "Where does the sun rise?", documents: ["In the east.", "Cats purr."] },
  },
  classify: {
    purpose: ({ width }) => `It gives a text a probability for each of ${width} labels`,
    path: "classify",
    body: { input: ["What a fine morning!"] },
  },
};

export function showPlan({ model, version, plan, notices }) {
  document.title = `${model} · firstlight`;
  element("model-name").textContent = element("model-name").title = model;
  element("version").textContent = `firstlight ${version}`;
  const rows = [...plan, ...notices.map((notice) => ["note", notice])];
  element("plan").append(...rows.flatMap(([name, value]) => [node("dt", [name]), node("dd", [value])]).map(build));
  element("routes").hidden = hasKey(); // a link cannot carry the key
}

export function showUse({ model, use }) {
  const { purpose, path, body } = USES[use.kind];
  const command = [
    `curl ${shellWord(new URL(path, location.href).href)}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey() ? ['-H "Authorization: Bearer $VLLM_API_KEY"'] : []),
    `-d ${shellWord(JSON.stringify({ model, ...body }))}`,
  ];
  element("use-title").textContent = `This is ${use.title}`;
  element("use-purpose").textContent = `${purpose(use)}, and does not chat. Call it like this:`;
  element("use-command").textContent = command.join(" \\\n  ");
  element("use").append(element("plan-section"));
  element("use").hidden = false;
}
