// A click is lost if its element is replaced between press and release, and hits another if the element moves just
// before the press. So new traffic is not rendered while the user presses a button or aims at the list.

const AIM_MS = 700;
const POINTER_POLL_MS = 50;
const pointer = { isPressed: false, aimEndTime: 0 };

// Every event has the state of the buttons, so a release outside the window cannot block updates for long.
for (const type of ["pointerdown", "pointermove", "pointerup", "pointercancel", "contextmenu", "blur"]) {
  addEventListener(
    type,
    (event) => {
      if (type === "blur" && event.target !== window) return;
      const wasPressed = pointer.isPressed;
      pointer.isPressed = ["pointerdown", "pointermove"].includes(type) && event.buttons === 1;
      const isAiming = type === "pointermove" && event.target.closest?.("#list");
      // A tap's `click` can follow its `pointerup` in a later task.
      const delay = isAiming ? AIM_MS : wasPressed ? POINTER_POLL_MS : 0;
      pointer.aimEndTime = Math.max(pointer.aimEndTime, performance.now() + delay);
    },
    { capture: true },
  );
}

/** Resolve once no button is pressed and, if `includesAiming`, the pointer has stopped moving over the list. */
async function waitForPointer(includesAiming) {
  while (pointer.isPressed || (includesAiming && performance.now() < pointer.aimEndTime))
    await new Promise((resolve) => setTimeout(resolve, POINTER_POLL_MS));
}
