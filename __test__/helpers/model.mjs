// One end of the model test. It sends in every way and reads in every way, with deadlines and signals, and checks what
// it got against the other end's account of what it sent.
import assert from 'node:assert/strict'
import { setImmediate as nextTurn } from 'node:timers/promises'
import { ConnectionManager } from 'weftnet'
import { hosts, pattern, provider, seeded } from './fabric.mjs'

const CALLS = 300
const LARGEST = 400_000
/** The tag of the last message, which says for each call whether it was sent. */
const ACCOUNT = 2 ** 50
const SIZES = [
  [0, 9],
  [0, 300],
  [0, 300],
  [0, 5000],
  [0, 70_000],
  [131_000, 200],
  [200_000, 200_000],
]

const pick = (random, choices) => choices[random(choices.length)]

/** Both ends can work out what a message must hold. A lent buffer carries only as much of it as fits. */
function messageOf(seed, call) {
  const random = seeded(seed * CALLS + call)
  const [least, spread] = pick(random, SIZES)
  return pattern(least + random(spread), random(4096))
}

function deadline(random) {
  const controller = new AbortController()
  pick(random, [queueMicrotask, setImmediate, (abort) => abort()])(() => controller.abort())
  return pick(random, [{}, {}, {}, { timeoutMs: 0 }, { timeoutMs: 1 }, { signal: controller.signal }])
}

function unlessCancelled(error) {
  if (error.code !== 'ETIMEDOUT' && error.name !== 'AbortError') throw error
}

/** Starts one send. Its promise gives the bytes that were sent, or `undefined` if none were. */
async function startSend(connection, manager, data, tag, random) {
  const cut = random(data.length + 1)
  const outcome = (promise, length = data.length) => ({ sent: promise.then(() => length, unlessCancelled) })
  switch (random(6)) {
    case 0:
      return { sent: connection.trySend(data, tag) ? data.length : undefined }
    case 1:
      return outcome(connection.send([data.subarray(0, cut), data.subarray(cut)], { tag, ...deadline(random) }))
    case 2: {
      const region = manager.allocate(data.length - cut)
      data.copy(region.data, 0, cut)
      return outcome(connection.sendZeroCopy([data.subarray(0, cut), region.data], { tag }).finally(region.free))
    }
    case 3: {
      const buffer = await connection.acquireBuffer(deadline(random)).catch(unlessCancelled)
      const length = buffer && data.copy(buffer.data)
      return buffer ? outcome(buffer.send(length, tag), length) : {}
    }
    case 4:
      return outcome(connection.send(data, { tag, ...deadline(random) }))
    default:
      return outcome(connection.send(data, tag))
  }
}

async function sendAll(connection, manager, seed, random) {
  const account = []
  for (let call = 0; call < CALLS; call++) {
    const { sent } = await startSend(connection, manager, messageOf(seed, call), call, random)
    account.push(sent)
    if (random(3) === 0) await sent
    if (random(20) === 0) await connection.flush(deadline(random)).catch(unlessCancelled)
  }
  await connection.send(JSON.stringify(await Promise.all(account)), ACCOUNT)
}

/** Each takes some messages, or none, and returns them in order. */
function waysToRead(connection, manager, random) {
  const targets = [Buffer.alloc(500), Buffer.alloc(LARGEST), ...[0, 1].map(() => manager.allocate(LARGEST).data)]
  const into = async (target, options) => {
    const { byteLength, tag } = await connection.receiveInto(target, options)
    return { data: Buffer.from(target.subarray(0, byteLength)), tag }
  }
  const unlessNoneCame = (error) => assert.match(error.code, /^(ETIMEDOUT|ERR_CLOSED)$/)
  const unlessTooLarge = (error) => assert.equal(error.code, 'EMSGSIZE')
  return [
    async () => [await connection.receive(deadline(random))],
    () => connection.receiveMany(deadline(random)),
    async () => [await into(pick(random, targets.slice(1)), deadline(random))],
    async () => [await into(targets[0], {}).catch(unlessTooLarge)],
    // The second call ends by itself, as no message may be left for it.
    () => Promise.all([into(targets[2], {}), into(targets[3], { timeoutMs: 2 }).catch(unlessNoneCame)]),
    // No message has this tag, so all that come meanwhile are passed over.
    async () => [await connection.receive({ tag: CALLS, timeoutMs: 2 }).catch(unlessNoneCame)],
    async () => {
      for await (const message of connection) return [message]
    },
    async () => {
      const messages = []
      const listener = (data, tag) => messages.push({ data, tag }) % 3 || connection.pause()
      connection.on('message', listener).resume()
      await nextTurn()
      connection.off('message', listener)
      return messages
    },
  ]
}

async function receiveAll(connection, manager, random) {
  const [ways, all] = [waysToRead(connection, manager, random), []]
  while (all.at(-1)?.tag !== ACCOUNT) {
    const messages = await pick(random, ways)().catch(unlessCancelled)
    all.push(...(messages ?? []).filter(Boolean))
  }
  return all
}

function check(seed, received) {
  const account = JSON.parse(received.pop().data)
  const expected = account.flatMap((length, tag) => (length === null ? [] : [[tag, length]]))
  assert.deepEqual(
    received.map(({ tag, data }) => [tag, data.length]),
    expected,
  )
  for (const { tag, data } of received)
    assert.ok(data.equals(messageOf(seed, tag).subarray(0, data.length)), `message ${tag} differs`)
  return { calls: account.length, arrived: received.length }
}

/** Listens if it is given no addresses. */
export async function runEnd(seed, addresses, tell) {
  const side = seed * 8 + (addresses ? 4 : 0)
  const random = seeded(side)
  const pool = () => ({ count: pick(random, [1, 2, 3, 7, 33]), size: pick(random, [1021, 4097, 30_011, 150_001]) })
  const manager = new ConnectionManager({
    sharedSendBuffers: pool(),
    sharedReceiveBuffers: { ...pool(), count: pick(random, [9, 31]) },
    spinMicroseconds: pick(random, [0, undefined]),
  })
  const options = {
    sendBuffers: pick(random, [undefined, 'shared', pool(), pool()]),
    receiveBuffers: pick(random, [undefined, 'shared', pool(), pool()]),
    receiveWindowBytes: pick(random, [1001, 70_001, undefined]),
    keepRegionsOpen: pick(random, [false, true]),
    peerTimeoutMs: 60_000,
  }
  const accept = async () => {
    const rails = hosts.slice(0, 1 + (seed % 2)).map((host) => ({ host, port: 0, provider }))
    const listener = await manager.listen(rails, options)
    await tell(listener.addresses)
    return listener.accept()
  }
  const connection = await (addresses ? manager.connect(addresses, options) : accept())
  const [, received] = await Promise.all([
    sendAll(connection, manager, seed, seeded(side + 1)),
    receiveAll(connection, manager, seeded(side + 2)),
  ])
  await connection.end()
  assert.equal((await connection.closed).error, undefined)
  await manager.close()
  await tell(check(seed, received))
}
