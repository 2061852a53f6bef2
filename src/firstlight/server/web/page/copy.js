// Copy buttons.

/** Browsers offer navigator.clipboard only on HTTPS and localhost, and a phone on the same network has neither. */
function copyOnPlainHttp(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return isCopied;
}

export async function copy(text, button) {
  const written = navigator.clipboard?.writeText(text).then(() => true, () => false);
  const isCopied = (await written) || copyOnPlainHttp(text);
  button.firstChild.data = isCopied ? "Copied" : "Not allowed";
  setTimeout(() => (button.firstChild.data = "Copy"), 1500);
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset?.action === "copy-code") copy(target.closest("figure").querySelector("code").textContent, target);
});
