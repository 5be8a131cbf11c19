// Measurements that need a setting of their own: node bench/scenarios.mjs rails|sparse|fan-in|idle|large
import { child } from '../__test__/helpers/child.mjs'
import { twoHosts } from '../__test__/helpers/namespaces.mjs'
import { scoped } from '../__test__/helpers/scope.mjs'

const POOL = { count: 128, size: 64 << 10 }
const SHARED = {
  manager: { sharedSendBuffers: POOL, sharedReceiveBuffers: POOL },
  options: { sendBuffers: 'shared', receiveBuffers: 'shared', receiveWindowBytes: 32 << 10 },
}

/** Counts what comes from each caller for a while, after a moment to warm up. */
async function count({ ConnectionManager, sleep, tell }, { addresses, manager, options, callers, seconds }) {
  const listener = await new ConnectionManager(manager).listen(addresses, options)
  await tell(listener.addresses)
  const counts = new Float64Array(callers)
  for (let caller = 0; caller < callers; caller++)
    (await listener.accept()).on('message', () => counts[caller]++).on('close', () => {})
  await sleep(700)
  counts.fill(0)
  const [start, before] = [performance.now(), process.cpuUsage()]
  await sleep(seconds * 1000)
  const [taken, { user, system }] = [(performance.now() - start) / 1000, process.cpuUsage(before)]
  const total = counts.reduce((sum, some) => sum + some)
  await tell({
    perSecond: total / taken,
    leastShare: (Math.min(...counts) * callers) / total,
    core: (user + system) / 1e6 / taken,
    residentMB: process.resourceUsage().maxRSS / 977,
  })
}

async function pour(
  { ConnectionManager, sleep, tell },
  { addresses, manager, options, callers, busy = callers, size, gapMs },
) {
  const [owner, message, start] = [new ConnectionManager(manager), Buffer.alloc(size), performance.now()]
  const connections = await Promise.all(Array.from({ length: callers }, () => owner.connect(addresses, options)))
  await tell(performance.now() - start)
  const send = async (connection) => {
    for (;;) {
      if (gapMs) await sleep(gapMs)
      if (!connection.trySend(message)) await connection.send(message)
    }
  }
  await Promise.allSettled(connections.slice(0, busy).map(send))
}

function stream({ rates, ...given }) {
  return scoped(async (scope) => {
    const { addresses = ['tcp://127.0.0.1:0'], inside = [] } = rates ? twoHosts(scope, rates) : {}
    const settings = { callers: 1, seconds: 2, size: 64, ...given }
    const counter = child(scope, count, { ...settings, addresses }, inside[0])
    const connectMs = await child(scope, pour, { ...settings, addresses: await counter.next() }, inside[1]).next()
    return { connectMs, ...(await counter.next()) }
  })
}

function oneMessage(size) {
  const receive = async ({ listen, tell }) => {
    const listener = await listen('tcp://127.0.0.1:0', { maxMessageSize: 2 ** 31 })
    await tell(listener.address)
    const connection = await listener.accept()
    await connection.receive()
    const start = performance.now()
    await connection.receive()
    await tell({ ms: performance.now() - start, residentMB: process.resourceUsage().maxRSS / 977 })
  }
  const send = async ({ connect }, { address, size }) => {
    const [message, connection] = [Buffer.alloc(size, 1), await connect(address)]
    connection.send('start')
    await connection.send(message)
  }
  return scoped(async (scope) => {
    const receiver = child(scope, receive)
    child(scope, send, { address: await receiver.next(), size })
    return receiver.next()
  })
}

const ratio = (a, b) => `${(a.perSecond / b.perSecond).toFixed(2)}x`
const SCENARIOS = {
  async rails() {
    const over = (...rates) => stream({ rates, size: 1 << 16, seconds: 3 })
    const [one, two, uneven] = [await over(400), await over(400, 400), await over(400, 1600)]
    console.log(
      `one rail of 400 Mbit/s: ${((one.perSecond * 65536 * 8) / 1e6).toFixed(0)} Mbit/s; two: ${ratio(two, one)}; 400 and 1600: ${ratio(uneven, one)}`,
    )
  },
  async sparse() {
    const { perSecond, core } = await stream({ gapMs: 9, seconds: 4 })
    console.log(`receiving ${perSecond.toFixed(0)} messages/s takes ${(core * 100).toFixed(1)}% of a core`)
  },
  async 'fan-in'() {
    const one = await stream(SHARED)
    for (const callers of [100, 1000]) {
      const many = await stream({ ...SHARED, callers })
      console.log(
        `${callers} senders: ${ratio(many, one)} the rate of one (${(one.perSecond / 1e6).toFixed(1)} M/s), the slowest at ${many.leastShare.toFixed(2)} of the mean, ${many.residentMB.toFixed(0)} MB resident, ${many.connectMs.toFixed(0)} ms to connect`,
      )
    }
  },
  async idle() {
    const alone = await stream({})
    console.log(
      `beside 1000 idle connections, a busy one has ${ratio(await stream({ callers: 1001, busy: 1 }), alone)} its rate`,
    )
  },
  async large() {
    for (const mebibytes of [100, 1024]) {
      const { ms, residentMB } = await oneMessage(mebibytes * 2 ** 20)
      console.log(
        `one message of ${mebibytes} MiB: ${ms.toFixed(0)} ms, ${residentMB.toFixed(0)} MB resident at the receiver`,
      )
    }
  },
}

const names = process.argv.slice(2)
if (names.some((name) => !(name in SCENARIOS)))
  throw new Error(`the scenarios are ${Object.keys(SCENARIOS).join(', ')}`)
for (const name of names.length > 0 ? names : Object.keys(SCENARIOS)) await SCENARIOS[name]()
