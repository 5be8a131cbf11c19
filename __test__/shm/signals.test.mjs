// A peer that is killed or stopped at any moment: in its handshake, in the middle of a page, or asleep.
import { once } from 'node:events'
import { readdirSync } from 'node:fs'
import { setImmediate as turn } from 'node:timers/promises'
import test from 'ava'
import { child } from '../helpers/child.mjs'
import { codeOf, manager, pattern, seeded, until } from '../helpers/fabric.mjs'
import { connectQuietly, echoing, isEchoed, ringMappings } from '../helpers/shared-memory.mjs'

/** Each takes a process of its own. */
const KILLS = Number(process.env.WEFTNET_KILLS ?? 60)
const STOPS = 1000
const VICTIMS_AT_ONCE = 4
const PATIENT = { peerTimeoutMs: 0 }

async function flood({ connect, listen, allocate, pattern, seeded, tell }, { address, seed }) {
  const [random, region] = [seeded(seed), allocate(600_000).data]
  // Loading libfabric takes far longer than a handshake, and would get most of the early signals.
  await (await listen('127.0.0.1:0')).close()
  await tell('dialling')
  const connection = (await connect(address, { peerTimeoutMs: 0 })).on('message', () => {})
  for (let tag = 0; ; tag++) {
    const data = pattern(random(random(20) ? 2000 : region.length), tag)
    await (tag % 5
      ? connection.send(data, tag)
      : connection.sendZeroCopy(region.subarray(0, data.copy(region)), { tag }))
  }
}

/** Checks what `flood` sends, and keeps the other ring busy. Resolves once the connection has ended. */
async function survive(connection, seed) {
  const random = seeded(seed)
  let [count, isPrefix] = [0, true]
  connection.on('message', (data, tag) => {
    isPrefix &&= tag === count && data.equals(pattern(random(random(20) ? 2000 : 600_000), count))
    count++
  })
  const sendOne = () => codeOf(connection.send(pattern(30_000)))
  while ((await sendOne()) === 'resolved') await turn()
  const { error } = await connection.closed
  await turn()
  return { code: error?.code, isPrefix, isAllRead: count === connection.stats().messagesReceived, count }
}

async function pause(microseconds) {
  for (const end = performance.now() + microseconds / 1000; performance.now() < end; ) await turn()
}

const leftovers = () => ({
  descriptors: readdirSync('/proc/self/fd').length,
  mappings: ringMappings().length,
  files: readdirSync('/dev/shm'),
})

async function setUp(t) {
  const owner = manager(t)
  const bystander = await connectQuietly(owner, (await echoing(t)).address)
  t.is(bystander.transport, 'shm')
  return { owner, bystander }
}

test(`SIGKILL at ${KILLS} moments leaves an exact prefix, and nothing else`, async (t) => {
  t.timeout(180_000 + 1000 * KILLS)
  const { owner, bystander } = await setUp(t)
  const counts = []
  const kill = async (seed) => {
    const [random, listener] = [seeded(seed), await owner.listen('127.0.0.1:0', PATIENT)]
    const accepted = listener.accept()
    const outcome = accepted.then(
      (connection) => survive(connection, seed),
      () => undefined,
    )
    const victim = child(t, flood, { address: listener.address, seed })
    await victim.next()
    if (seed % 3 > 0) await once(await accepted, 'message')
    await pause(random(seed % 2 ? 3000 : 30_000))
    victim.kill('SIGKILL')
    await victim.exited
    await listener.close({ keepConnections: true })
    const survived = await outcome
    if (survived) t.like(survived, { code: 'ECONNRESET', isPrefix: true, isAllRead: true }, `seed ${seed}`)
    counts.push(survived?.count)
  }
  const before = leftovers()
  for (let first = 0; first < KILLS; first += VICTIMS_AT_ONCE) {
    await Promise.all(Array.from({ length: VICTIMS_AT_ONCE }, (_, index) => kill(first + index)))
    t.true(await isEchoed(bystander))
  }
  const flowing = counts.filter((count) => count > 0).length
  t.log(`${counts.filter((count) => count === undefined).length} before the hand-out, ${flowing} in mid-flow`)
  t.true(flowing > 0)
  await until(() => leftovers().descriptors <= before.descriptors)
  t.deepEqual(leftovers(), before)
})

test(`SIGSTOP at ${STOPS} moments holds up no other connection`, async (t) => {
  const [{ owner, bystander }, random] = [await setUp(t), seeded(7)]
  const listener = await owner.listen('127.0.0.1:0', PATIENT)
  const victim = child(t, flood, { address: listener.address, seed: 0 })
  const outcome = survive(await listener.accept(), 0)
  for (let count = 0; count < STOPS; count++) {
    victim.kill('SIGCONT')
    await pause(random(2000))
    await victim.stop()
    t.true(await isEchoed(bystander, pattern(random(100_000))))
  }
  victim.kill('SIGKILL')
  t.like(await outcome, { code: 'ECONNRESET', isPrefix: true, isAllRead: true })
  t.true((await outcome).count > STOPS)
})
