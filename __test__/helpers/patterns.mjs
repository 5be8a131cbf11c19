// Opens the two ends of a pattern, which are torn down with the test.
import { ConnectionManager, Publisher, RpcClient, RpcServer, Subscriber } from 'weftnet'
import { fabricProvider, freePort } from './fabric.mjs'

const managers = new WeakMap()

/** The test's own manager. */
export function managerOf(t) {
  if (!managers.has(t)) {
    managers.set(t, new ConnectionManager())
    t.teardown(() =>
      managers
        .get(t)
        .close({ timeoutMs: 0 })
        .catch(() => {}),
    )
  }
  return managers.get(t)
}

export const serve = (t, service, options, address = freePort) =>
  RpcServer.listen(address, service, { manager: managerOf(t), ...options })
export const dial = (t, to, options) => RpcClient.connect(to, { manager: managerOf(t), ...options })

export async function served(t, service, listening, dialling) {
  const server = await serve(t, service, listening)
  return [await dial(t, server.address, dialling), server]
}

export const publish = (t, options, address = freePort) =>
  Publisher.listen(address, { manager: managerOf(t), ...options })
export const follow = (t, { address }, options) => Subscriber.connect(address, { manager: managerOf(t), ...options })

export async function feed(t, listening, dialling) {
  const publisher = await publish(t, listening)
  return [publisher, await follow(t, publisher, dialling)]
}

/** Where a closed server or publisher listened, for another to take its place. */
export const samePort = ({ address }) => freePort.replace(/:0$/, `:${address.port}`)

/** The address by which its diallers know a server or publisher. */
export const metAt = ({ address }) => ({ ...address, provider: fabricProvider })

/** A promise with its `open`. */
export function gate() {
  let open
  const promise = new Promise((resolve) => {
    open = resolve
  })
  return Object.assign(promise, { open })
}

export async function collect(items) {
  const all = []
  for await (const item of items) all.push(item)
  return all
}

export const aborted = (signal) =>
  new Promise((resolve) => {
    if (signal.aborted) resolve(signal.reason)
    else signal.addEventListener('abort', () => resolve(signal.reason))
  })

/** Drops the connections of a test's manager that lead to this port, as a failed network would. */
export function cut(t, { address }) {
  for (const connection of managerOf(t).connections)
    if (connection.localAddress.port === address.port) connection.destroy()
}
