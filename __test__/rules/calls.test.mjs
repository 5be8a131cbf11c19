// The rules of calls, from seeds: three servers that are slow, cut off, frozen and drained, under calls of every kind.
import assert from 'node:assert/strict'
import test from 'ava'
import { Balancer } from '../../dist/rpc/balancer.js'
import { methodTableOf } from '../../dist/rpc/method-table.js'
import { DEFAULT_LIMITS } from '../../dist/rpc/places.js'
import { ServerSession } from '../../dist/rpc/server-session.js'
import { lend } from '../../dist/values/lend.js'
import { pattern } from '../helpers/fabric.mjs'
import { collect } from '../helpers/patterns.mjs'
import { SEEDS, World } from '../helpers/simulation.mjs'

const MAX_BYTES = 4 << 20
const SIZES = [0, 8, 8, 3001, 40_000, 300_000, 300_001]
const never = () => {}

function serviceOf(world, runs, loans) {
  const run = async ({ id, data }) => {
    runs[id]++
    await world.sleep(world.pick([0, 0, 1, 30]))
    return loans.lend(data)
  }
  return {
    echo: run,
    hang: ({ id }) => new Promise(() => runs[id]++),
    async *watch({ id }) {
      yield runs[id]++
      await new Promise(never)
    },
    async *repeat(request) {
      const data = Buffer.from(request.data)
      yield await run(request)
      for (let count = 1; count < request.count; count++) yield data
    },
    async total(items) {
      let total = 0
      for await (const { id, index, data } of items) {
        if (index === 0) runs[id]++
        total += data.length
      }
      return total
    },
  }
}

/** Scribbles on each view as soon as it is released. */
class Loans {
  open = 0

  lend(view) {
    this.open++
    return lend(view, () => {
      this.open--
      view.fill(0)
    })
  }
}

/** `mayHang` is for a call that will be given up, as two of the methods never return. */
async function makeCall(world, balancer, loans, id, terms, cancels, mayHang) {
  const [size, count] = [world.pick(SIZES), world.pick([1, 3, 50])]
  const expected = pattern(count === 50 ? size % 5000 : size, id)
  const data = () => (world.random(2) ? loans.lend(Buffer.from(expected)) : Buffer.from(expected))
  async function* items() {
    for (let index = 0; index < count; index++) yield { id, index, data: data() }
  }
  const method = world.pick(['echo', 'echo', 'repeat', 'total', ...(mayHang ? ['hang', 'watch'] : [])])
  const isStream = method === 'repeat' || method === 'watch'
  const call = balancer.prepare(method, method === 'total' ? items() : { id, count, data: data() }, isStream, terms)
  const outcome = isStream ? call.replyItems() : call.reply()
  balancer.start(call)
  if (cancels) world.clock.after(world.random(100) / 10, () => call.abort({ code: 'cancelled' }))
  if (method === 'echo') assert((await outcome).equals(expected))
  if (method === 'total') assert.equal(await outcome, count * expected.length)
  if (method === 'hang') assert.fail(await outcome)
  if (method === 'watch') for await (const _ of outcome);
  if (method !== 'repeat') return
  let received = 0
  for await (const item of outcome) {
    assert(item.equals(expected))
    received++
    if (world.random(10) === 0) await world.sleep(2)
  }
  assert.equal(received, count)
}

async function simulate(seed, faults) {
  const world = new World(seed)
  const [runs, loans] = [Array(80).fill(0), new Loans()]
  const maxConcurrentCalls = world.pick([1, 4, 100, DEFAULT_LIMITS, DEFAULT_LIMITS])
  const terms = { ...methodTableOf(serviceOf(world, runs, loans)), maxConcurrentCalls, maxBytes: MAX_BYTES }
  const balancer = new Balancer(world.clock, { lastError: never, handleBusy: never })
  balancer.address = { host: 'simulated', port: 0 }
  const sessions = []
  const connect = (index) => {
    const redial = () => world.clock.after(world.random(20), () => connect(index))
    sessions[index] = world.connect(
      (link) => balancer.addSession(link, MAX_BYTES, { handleReady: never, handleRetired: redial }),
      (link) => new ServerSession(link, { peerMetadata: Buffer.alloc(0) }, terms, world.clock),
    )
  }
  for (const index of [0, 1, 2]) connect(index)
  const FAULTS = {
    drain: (server) => server.drain(),
    cut: ({ multiplexer: { link } }) => link.destroy(new Error('cut')),
    slow: ({ multiplexer: { link } }) => Object.assign(world.pick([link, link.peer]), { msPerPage: 20 }),
    outage: ({ multiplexer: { link } }) => link.interrupt(world.pick([5, 30_000])),
    pause: () => world.pause(world.pick([3, 12_000])),
    freeze({ multiplexer: { link } }) {
      link.isFrozen = true
      world.clock.after(20, () => {
        link.isFrozen = false
      })
    },
  }
  for (let count = 0; count < 12; count++)
    world.clock.after(world.random(100), () => FAULTS[world.pick(faults)](world.pick(sessions)[1]))

  const outcomes = []
  for (const id of runs.keys()) {
    const [isIdempotent, cancels] = [world.random(2) === 0, world.random(5) === 0]
    const timeoutMs = world.pick([undefined, undefined, undefined, 5])
    const mayFailWith = [cancels && 'cancelled', faults.includes('cut') && 'ECONNRESET']
    // A request stream cannot be read again for another connection.
    if (faults.includes('cut')) mayFailWith.push('ERR_UNAVAILABLE')
    if (timeoutMs) mayFailWith.push('ETIMEDOUT', 'ERR_UNAVAILABLE')
    const mayHang = maxConcurrentCalls === DEFAULT_LIMITS && (cancels || timeoutMs !== undefined)
    world
      .sleep(world.random(4) * 25)
      .then(() => makeCall(world, balancer, loans, id, { isIdempotent, timeoutMs }, cancels, mayHang))
      .catch((error) => error)
      .then((error) => outcomes.push({ id, error, mayFailWith, isIdempotent }))
  }
  await world.run()

  assert.deepEqual(world.violations, [])
  assert.equal(outcomes.length, runs.length, 'a call never settled')
  for (const { id, error, mayFailWith, isIdempotent } of outcomes) {
    if (error && !mayFailWith.includes(error.code)) throw error
    assert(runs[id] <= (isIdempotent ? 4 : 1), `call ${id} ran ${runs[id]} times`)
    if (/never sent/.test(error?.message)) assert.equal(runs[id], 0)
  }
  assert.equal(loans.open, 0, 'a lent view was not released exactly once')
  assert.equal(world.stager.held, 0, 'a staged message was not freed')
  assert.deepEqual(
    sessions.map(([client]) => client.places.size),
    [0, 0, 0],
  )
  return { reruns: runs.filter((count) => count > 1).length, failures: outcomes.filter(({ error }) => error).length }
}

for (const faults of [
  ['drain', 'freeze', 'slow', 'outage', 'pause'],
  ['drain', 'freeze', 'slow', 'cut'],
]) {
  test(`every call settles rightly, and frees its channel and what it lent, under ${faults.join(', ')}`, async (t) => {
    let [reruns, failures] = [0, 0]
    for (let seed = 1; seed <= SEEDS; seed++) {
      const result = await simulate(seed, faults).catch((cause) =>
        Promise.reject(new Error(`seed ${seed}: ${cause.stack}`)),
      )
      reruns += result.reruns
      failures += result.failures
    }
    t.is(reruns > 0, faults.includes('cut'))
    t.true(failures > 0)
  })
}

test('with no server, a call without a deadline waits 10,000 ms from when the last was lost', async (t) => {
  const world = new World(1)
  const refused = new Error('refused')
  const balancer = new Balancer(world.clock, { lastError: () => refused, handleBusy: never })
  const terms = { ...methodTableOf({ hang: () => new Promise(never) }), maxConcurrentCalls: 1, maxBytes: MAX_BYTES }
  const [, server] = world.connect(
    (link) => balancer.addSession(link, MAX_BYTES, { handleReady: never, handleRetired: never }),
    (link) => new ServerSession(link, { peerMetadata: Buffer.alloc(0) }, terms, world.clock),
  )
  const endings = []
  const callAt = (ms, options) =>
    world.clock.after(ms, () => {
      const call = balancer.prepare('hang', 1, false, options)
      call.reply().catch(({ code, cause }) => endings.push([world.clock.now(), code, cause === refused]))
      balancer.start(call)
    })
  callAt(1, { isIdempotent: true })
  callAt(2, {})
  callAt(3, { timeoutMs: 50_000 })
  callAt(25_000, {})
  world.clock.after(20_000, () => server.multiplexer.link.destroy(new Error('cut')))
  await world.run()
  t.deepEqual(endings, [
    [30_000, 'ERR_UNAVAILABLE', true],
    [30_000, 'ECONNRESET', false],
    [35_000, 'ERR_UNAVAILABLE', true],
    [50_003, 'ERR_UNAVAILABLE', true],
  ])
})

/** One client, with servers that have no limit set. */
function connectTo(world, ...services) {
  const balancer = new Balancer(world.clock, { lastError: never, handleBusy: never })
  balancer.address = { host: 'simulated', port: 0 }
  const sessions = services.map((service) => {
    const terms = { ...methodTableOf(service), maxConcurrentCalls: DEFAULT_LIMITS, maxBytes: MAX_BYTES }
    return world.connect(
      (link) => balancer.addSession(link, MAX_BYTES, { handleReady: never, handleRetired: never }),
      (link) => new ServerSession(link, { peerMetadata: Buffer.alloc(0) }, terms, world.clock),
    )
  })
  const call = (method, request, terms = {}) => {
    const started = balancer.prepare(method, request, false, terms)
    const outcome = started.reply().catch(({ code }) => code)
    balancer.start(started)
    return outcome
  }
  return { call, sessions, balancer }
}

test('a method that never returns shuts out no other, and its own calls wait in order', async (t) => {
  const world = new World(1)
  const started = []
  const { call, sessions } = connectTo(world, {
    hang: (index) => world.sleep(1000, started.push(index)),
    ping: () => [started.length, world.clock.now() < 1000],
  })
  await world.run()
  // Calls that had to queue for the link could overtake each other.
  sessions[0][0].multiplexer.link.capacity = Infinity
  for (let index = 0; index < 1100; index++) call('hang', index)
  const pings = [call('ping'), world.sleep(500).then(() => call('ping'))]
  await world.run()
  // The reply budget starts 32 calls at first, and twice as many every 50 ms.
  t.deepEqual(await pings[0], [32, true])
  t.deepEqual(await pings[1], [1024, true])
  t.deepEqual(started, [...Array(1100).keys()])
})

test('streams whose connection is backed up stop at the reply budget, hold up no other method, and then go on', async (t) => {
  const [world, item] = [new World(1), Buffer.alloc(1 << 20)]
  let pings = 0
  async function* items() {
    yield lend(item.subarray(), never)
  }
  const { balancer, call, sessions } = connectTo(world, { items, ping: () => pings++ })
  await world.run()
  const { link, outbox } = sessions[0][1].multiplexer
  link.isFrozen = true
  const lengths = Array.from({ length: 400 }, async () => {
    const call = balancer.prepare('items', undefined, true, {})
    const stream = call.replyItems()
    balancer.start(call)
    return (await collect(stream)).length
  })
  await world.run(1000)
  call('ping')
  await world.run(1000)
  t.true(outbox.queuedBytes >= 256 << 20 && outbox.queuedBytes < (256 + 64) << 20, `${outbox.queuedBytes}`)
  t.is(pings, 1)
  link.isFrozen = false
  await world.run()
  t.deepEqual([...new Set(await Promise.all(lengths))], [1])
})

test('a server stops reading at 64 MiB of calls that have not started, and goes on when they start', async (t) => {
  const [world, request] = [new World(1), Buffer.alloc(1 << 20)]
  const { call, sessions } = connectTo(world, { slow: ({ length }) => world.sleep(40).then(() => length) })
  await world.run()
  const server = sessions[0][1]
  const outcomes = Array.from({ length: 120 }, () => call('slow', lend(request.subarray(), never)))
  await world.run(30)
  t.true(server.multiplexer.link.isPaused)
  // While the size of its replies is unknown, a method has 32 calls running.
  t.is(server.countUnanswered(), 32 + 64)
  await world.run()
  t.deepEqual(await Promise.all(outcomes), Array(120).fill(request.length))
})

test('a call of the wrong shape runs its method only if nothing else can show the shape', async (t) => {
  const [world, runs] = [new World(1), []]
  async function* generator(name) {
    yield runs.push(name)
  }
  const wrapper = () => generator(runs.push('wrapper'))
  const { balancer } = connectTo(world, { generator, wrapper })
  const messages = ['generator', 'wrapper'].map((method) => {
    const call = balancer.prepare(method, method, false, {})
    const outcome = call.reply().catch(({ code, message }) => `${code} ${message}`)
    balancer.start(call)
    return outcome
  })
  await world.run()
  t.regex(await messages[0], /^ERR_NO_METHOD .*"generator" returns a stream/)
  t.regex(await messages[1], /^ERR_NO_METHOD .*"wrapper" has run, but returns a stream/)
  t.deepEqual(runs, ['wrapper'])
})

test('calls that never left go to another server when their connection is lost', async (t) => {
  const world = new World(1)
  const { call, sessions } = connectTo(world, { name: () => 'lost' }, { name: () => 'kept' })
  await world.run()
  const { link } = sessions[0][0].multiplexer
  link.capacity = 0
  link.isFrozen = true
  const outcomes = Array.from({ length: 20 }, () => call('name', Buffer.alloc(300_000)))
  link.destroy(new Error('cut'))
  outcomes.push(call('name'), call('name'))
  await world.run()
  t.deepEqual(await Promise.all(outcomes), Array(22).fill('kept'))
})

test('a call whose deadline passes while it waits for its turn at the server never runs', async (t) => {
  const world = new World(1)
  let runs = 0
  const { call, sessions } = connectTo(world, { compute: () => world.pause(50 * Math.sign(++runs)) })
  await world.run()
  const [client, server] = sessions[0].map(({ multiplexer }) => multiplexer)
  // They arrive as one burst, and the client's CANCELs never do.
  const burst = []
  client.link.tryPack = (tag, data) => burst.push([Buffer.concat([data].flat()), tag])
  for (let index = 0; index < 100; index++) call('compute', null, { timeoutMs: 500 })
  Object.defineProperty(server.link, 'hasUnread', { value: true })
  for (const message of burst) server.handleMessage(...message)
  await world.run()
  t.is(runs, 10)
})
