// What the browser keeps for this server. One that blocks site data throws, and the page then keeps nothing.

const fullName = (name) => `firstlight ${location.pathname} ${name}`;

/** `area` is "localStorage" or "sessionStorage". */
export function recall(area, name) {
  try {
    return JSON.parse(window[area].getItem(fullName(name)));
  } catch {
    return null;
  }
}

export function remember(area, name, value) {
  try {
    window[area].setItem(fullName(name), JSON.stringify(value));
  } catch {}
}
