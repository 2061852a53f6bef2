// Follows a growing reply, from when the reader scrolls to its end until they scroll up.

const NEAR_END = 40; // px

const scroller = document.getElementById("scroller");
let follows = true;
let lastTop = 0;

export function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  [follows, lastTop] = [true, scroller.scrollTop];
}

export function following(change) {
  const top = scroller.scrollTop;
  const below = scroller.scrollHeight - scroller.clientHeight - top;
  if (below < 2 || (top > lastTop && below < NEAR_END)) follows = true;
  else if (top < lastTop) follows = false;
  change();
  if (follows) scrollToEnd();
  else lastTop = scroller.scrollTop;
}
