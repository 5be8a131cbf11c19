// Measures calls and topics, for `run.mjs`. `peers/patterns.mjs` says what each test does.
import { execFile } from 'node:child_process'
import { fileURLToPath } from 'node:url'
import { promisify } from 'node:util'

/** For each test, the other peers that can run it. They use tcp. */
export const PATTERN_TESTS = {
  call: ['weftnet-middleware', 'grpc', 'zeromq', 'nats'],
  calls: ['weftnet-middleware', 'grpc', 'zeromq', 'nats'],
  'beside-bulk': ['grpc'],
  'fan-out': ['zeromq', 'nats'],
}

export function runsPattern({ provider, peer }, test) {
  return peer === 'weftnet' || (provider === 'tcp' && PATTERN_TESTS[test].includes(peer))
}

export async function measurePattern({ provider, peer }, test, size, seconds) {
  const words = [fileURLToPath(new URL('peers/patterns.mjs', import.meta.url)), peer, test, size, seconds, provider]
  const { stdout } = await promisify(execFile)(process.execPath, words, { timeout: Math.ceil(6 * seconds + 10) * 1000 })
  return JSON.parse(stdout)
}
