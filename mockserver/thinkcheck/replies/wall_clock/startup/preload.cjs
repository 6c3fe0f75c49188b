// Makes a Node.js command's wall clock follow the offset file in THINKCHECK_CLOCK_FILE. Loaded through NODE_OPTIONS.
"use strict";

const { readFileSync, writeFileSync } = require("node:fs");

const path = process.env.THINKCHECK_CLOCK_FILE;
const getRealTime = Date.now;

function getTime() {
  try {
    return getRealTime() + 1000 * Number(readFileSync(path, "ascii"));
  } catch {
    return getRealTime(); // The process has outlived the mock.
  }
}

function patchDate() {
  Date.now = getTime;
  globalThis.Date = Date.prototype.constructor = new Proxy(Date, {
    construct: (target, values, newTarget) => Reflect.construct(target, values.length ? values : [getTime()], newTarget),
    apply: (target) => new target(getTime()).toString(),
  });
}

// Without an argument, these format the current time.
function patchIntl() {
  const prototype = Intl.DateTimeFormat.prototype;
  const { formatToParts } = prototype;
  const getFormat = Object.getOwnPropertyDescriptor(prototype, "format").get;
  prototype.formatToParts = function (date = getTime()) {
    return formatToParts.call(this, date);
  };
  Object.defineProperty(prototype, "format", {
    get() {
      return (date = getTime()) => getFormat.call(this)(date);
    },
  });
}

function patchTemporal() {
  const now = Temporal.Now;
  now.instant = () => Temporal.Instant.fromEpochMilliseconds(getTime());
  now.zonedDateTimeISO = (zone = now.timeZoneId()) => now.instant().toZonedDateTimeISO(zone);
  now.plainDateTimeISO = (zone) => now.zonedDateTimeISO(zone).toPlainDateTime();
  now.plainDateISO = (zone) => now.zonedDateTimeISO(zone).toPlainDate();
  now.plainTimeISO = (zone) => now.zonedDateTimeISO(zone).toPlainTime();
}

if (path && !process.env.LD_PRELOAD?.includes("libfaketime")) {
  patchDate();
  patchIntl();
  if (globalThis.Temporal) patchTemporal();
  // A package manager only starts the code under test, which may not be a Node.js program.
  if (!/\b(npm|npx|pnpm|yarn)(-cli)?(\.c?js)?$/.test(process.argv[1] ?? "")) {
    try {
      writeFileSync(`${path}.loaded`, "");
    } catch {
      // The report then says that the clock did not move.
    }
  }
}
