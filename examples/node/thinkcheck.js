// Copy this file into your project. It starts one mock for a test run, and gives each test its own workspace.
import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { test } from "node:test";

let server;

/** Starts `thinkcheck serve`, unless THINKCHECK_URL names a server that is already running. */
export async function globalSetup() {
  if (process.env.THINKCHECK_URL) return;
  server = spawn("thinkcheck", ["serve", "--port", "0"], { stdio: ["ignore", "pipe", "inherit"] });
  await once(server, "spawn");
  const lines = createInterface({ input: server.stdout });
  const [firstLine] = await Promise.race([once(lines, "line"), once(lines, "close")]);
  assert.ok(firstLine, "thinkcheck serve exited before it was listening");
  process.env.THINKCHECK_URL = firstLine.match(/http:\S+/)[0];
}

export function globalTeardown() {
  server?.kill();
}

async function callControlRoute(baseURL, method, route, body) {
  const token = process.env.THINKCHECK_CONTROL_TOKEN;
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch(`${baseURL}/_thinkcheck/${route}`, { method, headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(`thinkcheck answered ${response.status}: ${await response.text()}`);
  return response.json();
}

function formatReport({ verdict, reason, findings }) {
  const details = findings.map(
    ({ kind, cause, message, fix }) => `${kind} ${cause}\n${message}\nFix: ${fix}\nDetails: thinkcheck explain ${cause}`,
  );
  return [`thinkcheck: ${verdict}`, reason, ...details].filter(Boolean).join("\n");
}

/**
 * Defines a test that fails unless its workspace's verdict is `intact`.
 *
 * `run` receives `baseURL` and `apiKey` for the client, `script` to queue replies, and the test's context.
 */
export function testWithMock(name, run) {
  return test(name, async (context) => {
    assert.ok(process.env.THINKCHECK_URL, "Run node with --test-global-setup=./thinkcheck.js, or set THINKCHECK_URL");
    const baseURL = `${process.env.THINKCHECK_URL.replace(/\/$/, "")}/w/${randomUUID()}`;
    const script = (...replies) => callControlRoute(baseURL, "POST", "replies", replies);
    context.after(() => callControlRoute(baseURL, "POST", "reset"));
    const [result] = await Promise.allSettled([Promise.try(run, { baseURL, apiKey: "dummy", script }, context)]);
    const report = await callControlRoute(baseURL, "GET", "report");
    // A finding explains the client's 400. Any other error explains an inconclusive verdict.
    if (result.status === "rejected" && report.verdict !== "broken") throw result.reason;
    if (report.verdict !== "intact")
      throw new Error(formatReport(report), result.reason && { cause: result.reason });
  });
}
