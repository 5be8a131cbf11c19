// Measurements that need a setting of their own: node bench/scenarios.mjs rails|sparse|fan-in|many|topics|peers|large|frames
import { child } from '../__test__/helpers/child.mjs'
import { manyPeers } from '../__test__/helpers/many-peers.mjs'
import { manyTopics } from '../__test__/helpers/many-topics.mjs'
import { twoHosts } from '../__test__/helpers/namespaces.mjs'
import { scoped } from '../__test__/helpers/scope.mjs'
import { manyConnections } from './many-connections.mjs'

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
  const start = performance.now()
  await sleep(seconds * 1000)
  const taken = (performance.now() - start) / 1000
  const total = counts.reduce((sum, some) => sum + some)
  await tell({
    perSecond: total / taken,
    leastShare: (Math.min(...counts) * callers) / total,
    residentMB: process.resourceUsage().maxRSS / 977,
  })
}

async function pour({ ConnectionManager, tell }, { addresses, manager, options, callers, size }) {
  const [owner, message, start] = [new ConnectionManager(manager), Buffer.alloc(size), performance.now()]
  const connections = await Promise.all(Array.from({ length: callers }, () => owner.connect(addresses, options)))
  await tell(performance.now() - start)
  const send = async (connection) => {
    for (;;) if (!connection.trySend(message)) await connection.send(message)
  }
  await Promise.allSettled(connections.map(send))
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

/**
 * The share of a core that each end takes for a trickle: at first, while V8 still interprets the path, and 20 s on. With
 * `nothing`, the sender only runs its timer.
 */
function trickle(over) {
  const run = async ({ listen, connect, sleep, tell }, { over, port }) => {
    const [net, message, seconds] = [await import('node:net'), Buffer.alloc(64), 4]
    let count = 0
    const drip = async (send) => {
      // By the clock, as a timer of 10 ms gives fewer than 100 a second.
      for (let due = performance.now() + 10; ; due += 10, count++) {
        await sleep(Math.max(1, Math.round(due - performance.now())))
        send(message)
      }
    }
    if (over === 'net' && port) {
      const socket = net.connect(port, '127.0.0.1').setNoDelay()
      drip((message) => socket.write(message))
    } else if (over === 'net') {
      const server = net.createServer((socket) => socket.on('data', () => count++))
      await new Promise((resolve) =>
        server.listen(0, '127.0.0.1', () => tell(server.address().port)).on('connection', resolve),
      )
    } else if (port) {
      const connection = await connect(`tcp://127.0.0.1:${port}`)
      drip((message) => over === 'nothing' || connection.trySend(message))
    } else {
      const listener = await listen('tcp://127.0.0.1:0')
      await tell(listener.address.port)
      ;(await listener.accept()).on('message', () => count++)
    }
    const measure = async (afterMs) => {
      await sleep(afterMs)
      const [counted, before] = [count, process.cpuUsage()]
      await sleep(seconds * 1000)
      const { user, system } = process.cpuUsage(before)
      return { percent: (user + system) / 1e4 / seconds, perSecond: (count - counted) / seconds }
    }
    await tell({ first: await measure(700), later: await measure(15_300) })
  }
  return scoped(async (scope) => {
    const receiver = child(scope, run, { over })
    const sender = child(scope, run, { over, port: await receiver.next() })
    return { received: await receiver.next(), sent: await sender.next() }
  })
}

/** The publisher's processor time for each frame of 6 MiB, at 30 frames a second, to subscribers on its host. */
function frames(subscribers) {
  const publish = async ({ Publisher, sleep, until, tell }, subscribers) => {
    const [publisher, frame] = [await Publisher.listen('127.0.0.1:0'), Buffer.alloc(6 << 20, 1)]
    await tell(publisher.address)
    await until(() => publisher.subscriberCount('frames') === subscribers)
    const cpuMsForEach = async (count) => {
      const before = process.cpuUsage()
      for (let sent = 0; sent < count; sent++) await Promise.all([publisher.publish('frames', frame), sleep(33)])
      const { user, system } = process.cpuUsage(before)
      return (user + system) / 1000 / count
    }
    // V8 takes some thousand frames to finish compiling.
    for (let sent = 0; sent < 3000; sent++) await publisher.publish('frames', frame)
    await cpuMsForEach(60)
    await tell(await cpuMsForEach(90))
  }
  const subscribe = async ({ Subscriber }, address) =>
    (await (await Subscriber.connect(address)).subscribe('frames')).on('message', () => {})
  return scoped(async (scope) => {
    const publisher = child(scope, publish, subscribers)
    const address = await publisher.next()
    for (let count = 0; count < subscribers; count++) child(scope, subscribe, address)
    return publisher.next()
  })
}

/** A virtual machine's host takes back free memory, and is slow to return it. That would be most of what is timed. */
function touchMemory(bytes) {
  return scoped((scope) => child(scope, ({ tell }, bytes) => tell(Buffer.alloc(bytes, 1).length), bytes).exited)
}

/** Runs `round` several times, and gives the median of each figure that it returns. */
async function medians(round, times = 5) {
  const rounds = []
  while (rounds.length < times) rounds.push(await round())
  const median = (name) => rounds.map((figures) => figures[name]).sort((a, b) => a - b)[times >> 1]
  return Object.fromEntries(Object.keys(rounds[0]).map((name) => [name, Number(median(name).toPrecision(3))]))
}

const ratio = (a, b) => a.perSecond / b.perSecond
const SCENARIOS = {
  async rails() {
    const over = (...rates) => stream({ rates, size: 1 << 16 })
    const { mbits, two, uneven } = await medians(async () => {
      const one = await over(400)
      const mbits = (one.perSecond * 65536 * 8) / 1e6
      return { mbits, two: ratio(await over(400, 400), one), uneven: ratio(await over(400, 1600), one) }
    })
    console.log(`one rail of 400 Mbit/s: ${mbits} Mbit/s; two: ${two}x; 400 and 1600: ${uneven}x`)
  },
  async sparse() {
    const figures = await medians(async () => {
      const round = {}
      for (const over of ['weftnet', 'net', 'nothing']) {
        for (const [end, { first, later }] of Object.entries(await trickle(over))) {
          round[`${over} ${end} first`] = first.percent
          round[`${over} ${end} later`] = later.percent
          round.perSecond ??= later.perSecond
        }
      }
      return round
    })
    const both = (name) => `${figures[`${name} first`]}% at first and ${figures[`${name} later`]}% later`
    console.log(`shares of a core, at ${figures.perSecond} messages/s`)
    console.log(`receiving: ${both('weftnet received')}; node:net: ${both('net received')}`)
    console.log(`sending: ${both('weftnet sent')}; node:net: ${both('net sent')}; the timer: ${both('nothing sent')}`)
  },
  async 'fan-in'() {
    for (const callers of [100, 1000]) {
      const { share, leastShare, residentMB, connectMs } = await medians(async () => {
        const [one, many] = [await stream(SHARED), await stream({ ...SHARED, callers })]
        return { ...many, share: ratio(many, one) }
      })
      console.log(
        `${callers} senders: ${share}x the rate of one, the slowest at ${leastShare} of the mean, ${residentMB} MB resident, ${connectMs} ms to connect`,
      )
    }
  },
  async many() {
    const figures = await medians(() => manyConnections(4000), 1)
    console.log(`the first 1000 open in ${figures.firstQuarterMs} ms, and the fourth in ${figures.lastQuarterMs} ms`)
    console.log(`beside 4000 idle connections, a round trip takes ${figures.slowdown}x as long`)
    console.log(`after heavy traffic each takes ${figures.diallerKiB} KiB, and ${figures.listenerKiB} at the listener`)
  },
  async topics() {
    for (const sizes of [
      { topics: 2000, subscribers: 100 },
      { topics: 10_000, subscribers: 500 },
    ]) {
      const { cpuMs, heapMiB } = await medians(() => scoped((scope) => manyTopics(scope, sizes)))
      console.log(`${sizes.topics} topics, ${sizes.subscribers} subscribers: ${cpuMs} ms, ${heapMiB} MiB of heap`)
    }
  },
  async peers() {
    for (const role of ['client', 'subscriber']) {
      for (const peers of [50, 500]) {
        const { connectMs, workMs, cpuMs, grownMiB } = await medians(async () => {
          const { counts: _, ...figures } = await scoped((scope) => manyPeers(scope, { role, peers, rounds: 400 }))
          return figures
        })
        console.log(
          `a ${role} with ${peers} peers: ${connectMs} ms to connect; 400 messages or calls for each in ${workMs} ms, with ${cpuMs} ms of CPU; ${grownMiB} MiB`,
        )
      }
    }
  },
  async frames() {
    const { one, eight, times } = await medians(async () => {
      const [one, eight] = [await frames(1), await frames(8)]
      return { one, eight, times: eight / one }
    })
    console.log(`a frame costs its publisher ${one} ms with one subscriber, and ${eight} ms with eight: ${times}x`)
  },
  async large() {
    for (const mebibytes of [100, 1024]) {
      const size = mebibytes * 2 ** 20
      const { ms, residentMB } = await medians(() => touchMemory(3 * size).then(() => oneMessage(size)))
      console.log(`one message of ${mebibytes} MiB: ${ms} ms, ${residentMB} MB resident at the receiver`)
    }
  },
}

const names = process.argv.slice(2)
if (names.some((name) => !(name in SCENARIOS)))
  throw new Error(`the scenarios are ${Object.keys(SCENARIOS).join(', ')}`)
for (const name of names.length > 0 ? names : Object.keys(SCENARIOS)) await SCENARIOS[name]()
