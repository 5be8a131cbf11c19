// Opens connections on loopback, or under Soft-RoCE on its verbs devices.
import { createHash } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { ConnectionManager } from 'weftnet'

export { sleep }
export const onVerbs = Boolean(process.env.RDMA_ADDRESS)
/** What libfabric drives, for tests of what shared memory has none of: raw links, relays and registration. */
export const fabricProvider = onVerbs ? 'verbs' : 'tcp'
/** `scripts/test-shm` and `scripts/test-rdm` set it. */
export const provider = process.env.WEFTNET_TEST_PROVIDER ?? fabricProvider
/** Whether a device, or the model of one, reads and writes remote memory. Otherwise the memory's owner serves it. */
export const hasDevice = /^(verbs|efa|cxi)/.test(provider)
export const hosts = onVerbs ? [process.env.RDMA_ADDRESS, process.env.RDMA_ADDRESS_2] : ['127.0.0.1', '127.0.0.2']
export const freePort = `${provider}://${hosts[0]}:0`
export const freeFabricPort = `${fabricProvider}://${hosts[0]}:0`
export const MiB = 1 << 20

/** A manager that is torn down with the test. */
export function manager(t, options) {
  const made = new ConnectionManager(options)
  t.teardown(() => {
    for (const connection of made.connections) {
      connection.closed.then(() => {})
      connection.destroy()
    }
    return made.close()
  })
  return made
}

export async function pair(t, dialling, listening = dialling, { rails = 1, over = provider, ...options } = {}) {
  const owner = manager(t, options)
  const listener = await owner.listen(
    hosts.slice(0, rails).map((host) => ({ host, port: 0, provider: over })),
    listening,
  )
  const both = [await owner.connect(listener.addresses, dialling), await listener.accept()]
  for (const connection of both) connection.closed.then(() => {})
  return [...both, listener, owner]
}

const TILE = Buffer.concat(Array.from({ length: 2053 }, (_, index) => createHash('sha256').update(`${index}`).digest()))

/** Bytes that differ with `seed`, and whose period is no multiple of any page. */
export function pattern(length, seed = 0) {
  const start = (seed * 97) % 4096
  return length === 0 ? Buffer.alloc(0) : Buffer.alloc(length, TILE.subarray(start, start + 61_001))
}

export function numbered(index, length = 64) {
  const message = Buffer.alloc(length, index % 251)
  message.writeUInt32LE(index)
  return message
}

export { seeded } from './seeded.mjs'

/** Keeps this thread from its event loop, as synchronous work would. */
export const block = (ms) => void Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms)

export async function until(isReached) {
  for (const limit = Date.now() + 60_000; !(await isReached()); await sleep(5)) {
    if (Date.now() > limit) throw new Error(`it never happened: ${isReached}`)
  }
}

export async function readAll(connection) {
  const all = []
  for await (const { data } of connection) all.push(data)
  return all
}

export const codeOf = (promise) =>
  promise.then(
    () => 'resolved',
    (error) => error.code ?? error.name,
  )
export const isPending = (promise) =>
  Promise.race([
    promise.then(
      () => false,
      () => false,
    ),
    sleep(50, true),
  ])
