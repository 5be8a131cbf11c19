// No call gets another's data, and no call holds up another.
import { AsyncLocalStorage } from 'node:async_hooks'
import { randomUUID } from 'node:crypto'
import { EventEmitter, getEventListeners, on, once } from 'node:events'
import { createReadStream } from 'node:fs'
import test from 'ava'
import { lend } from 'weftnet'
import { child } from '../helpers/child.mjs'
import { block, codeOf, MiB, pair, sleep, until } from '../helpers/fabric.mjs'
import { collect, dial, feed, gate, managerOf, served } from '../helpers/patterns.mjs'

const echo = (value) => value
const forEver = () => new Promise(() => {})
const times = (count, make) => Array.from({ length: count }, (_, index) => make(index))

test('generators and async methods that wait for nothing may share scratch memory, across connections', async (t) => {
  const scratch = new Int32Array(16)
  async function* many(id) {
    for (let index = 0; index < 100; index++) yield scratch.fill(id)
  }
  const nested = async (id) => (async () => scratch.fill(id))()
  const [first, server] = await served(t, { many, nested, collect })
  const clients = [first, await dial(t, server.address)]
  const ways = [
    (client, id) => collect(client.stream('many', id)),
    (client, id) => Promise.all(times(100, () => client.call('nested', id))),
    (client, id) => client.call('collect', many(id)),
  ]
  const results = await Promise.all(times(12, (id) => ways[id % 3](clients[id % 2], id)))
  t.deepEqual(
    results.map((items) => [...new Set(items.map(([id]) => id))]),
    times(12, (id) => [id]),
  )
})

test('a loan is for the view that lend returns, and is released even if its method throws', async (t) => {
  const [scratch, released] = [Buffer.alloc(2 * MiB), []]
  const note = (name) => () => released.push(name)
  const [client] = await served(t, {
    throws: () => ({ weights: lend(scratch, note('sync')), settings: JSON.parse('{') }),
    rejects: () => sleep(1).then(() => [lend(scratch, note('async')), JSON.parse('{')]),
    forgets: () => void lend(scratch),
    copies() {
      queueMicrotask(() => scratch.fill(2))
      return scratch.fill(1)
    },
    echo,
  })
  for (const method of ['throws', 'rejects', 'forgets']) await codeOf(client.call(method))
  t.deepEqual(released, ['sync', 'async'])
  t.true((await client.call('copies')).equals(Buffer.alloc(2 * MiB, 1)))

  // Sending the lender's own view ends the loan, and the lent view still has what was lent.
  const lent = lend(scratch.fill(3), () => scratch.fill(4))
  const replies = [await client.call('echo', scratch), await client.call('echo', lent)]
  t.true(replies.every((reply) => reply.equals(Buffer.alloc(2 * MiB, 3))) && scratch[0] === 4)
})

test('a loan is released however long before the throw it was made, and not by another call’s throw', async (t) => {
  const [released, mayFill] = [[], gate()]
  const lent = (name) => lend(Buffer.alloc(8192), () => released.push(name))
  const failLater = () => sleep(5).then(() => JSON.parse('{'))
  const [client] = await served(t, {
    first: async () => [lent('first'), await failLater()],
    later: async () => [await sleep(1), lent('later'), await failLater()],
    async *stream() {
      yield [lent('stream'), await failLater()]
    },
    unused: () => void lent('unused'),
    async innocent() {
      const view = lent('innocent')
      await mayFill
      return view
    },
  })
  const innocent = client.call('innocent')
  for (const method of ['unused', 'first', 'later']) await codeOf(client.call(method))
  await codeOf(collect(client.stream('stream')))
  t.deepEqual(released, ['unused', 'first', 'later', 'stream'])
  mayFill.open()
  await innocent
  await until(() => released.includes('innocent'))
})

test('a value past the limit on items is refused with its loans released, in a small heap', async (t) => {
  const program = async ({ RpcClient, RpcServer, lend, freePort, codeOf, tell }) => {
    const client = await RpcClient.connect((await RpcServer.listen(freePort, { store() {} })).address)
    const rows = Array.from({ length: 5e6 }, (_, index) => index)
    const blob = lend(Buffer.alloc(4096), () => outcome.then(tell))
    const outcome = codeOf(client.call('store', { rows, blob }))
  }
  t.is(await child(t, program, null, { flags: ['--max-old-space-size=384'] }).next(), 'ERR_OUT_OF_RANGE')
})

test('what a peer sends or is sent is never in Node’s shared pool, or beside another peer’s data', async (t) => {
  // Node's loader may leave this file's own text in the pool, so the mark is made at run time.
  const mark = randomUUID()
  const text = (name) => new TextEncoder().encode(name + mark)
  const [mayRead, pools] = [gate(), new Set()]
  const notePool = () => pools.add(Buffer.allocUnsafe(1).buffer)
  async function slip(items) {
    await mayRead
    for await (const item of items) return Buffer.from(item.buffer)
  }
  const [first, server] = await served(t, { slip, echo })
  const clients = [first, await dial(t, server.address)]
  async function* one(name) {
    yield text(name)
  }
  notePool()
  const slips = clients.map((client, index) => client.call('slip', one(`client ${index}`)))
  for (const client of clients) await client.call('echo', [text('a request'), mark])
  mayRead.open()
  const [, seen] = await Promise.all(slips)
  t.deepEqual([seen.includes(text('client 1')), seen.includes(text('client 0'))], [true, false])

  const [publisher, subscriber] = await feed(t)
  const subscription = await subscriber.subscribe('a')
  for (const _ of [1, 2]) await publisher.publish('a', mark)
  await sleep(20)
  await subscription.receive()
  const [owner] = await pair(t)
  const { token } = owner.expose(managerOf(t).allocate(8).data, 'read')
  notePool()
  t.false([...pools].some((pool) => Buffer.from(pool).includes(text(''))) || pools.has(token.buffer))
})

test('each call has an async context of its own, at both ends', async (t) => {
  const store = new AsyncLocalStorage()
  const [client] = await served(
    t,
    {
      async whoAmI(user, { signal }) {
        if (user) store.enterWith(user)
        signal.addEventListener('abort', () => store.enterWith('a listener'))
        await (user === 'cancelled' ? once(signal, 'abort') : null)
        return store.getStore() ?? 'nobody'
      },
      collect,
    },
    { maxConcurrentCalls: 4 },
  )
  await codeOf(client.call('whoAmI', 'cancelled', { timeoutMs: 20 }))
  const users = times(20, (index) => (index % 2 === 0 ? `user ${index}` : undefined))
  t.deepEqual(
    await Promise.all(users.map((user) => client.call('whoAmI', user))),
    users.map((user) => user ?? 'nobody'),
  )
  async function* tell() {
    yield store.getStore()
  }
  t.deepEqual(
    await Promise.all(times(20, (index) => store.run(index, () => client.call('collect', tell())))),
    times(20, (index) => [index]),
  )
})

test('streams that are open, left or cancelled shut out no call', async (t) => {
  const changes = new EventEmitter().setMaxListeners(0)
  async function* watch() {
    yield 'the value now'
    yield* on(changes, 'change')
  }
  const [client] = await served(t, { watch, echo })
  const streams = times(2200, () => client.stream('watch'))
  await Promise.all(streams.map((stream) => stream.next()))
  await Promise.all(streams.slice(1100).map((stream) => stream.return()))
  t.is(await client.call('echo', 1), 1)
  t.is((await client.stream('watch').next()).value, 'the value now')
})

test('a method is overloaded while 16,384 of its calls run on that were given up, and for that client alone', async (t) => {
  const mayReturn = gate()
  let runs = 0
  const hang = (waits) => {
    runs += Number(waits)
    return waits ? mayReturn : 'ran'
  }
  const [client, server] = await served(t, { hang, echo })
  for (let round = 1; round <= 16; round++) {
    t.is(await client.call('hang', false), 'ran')
    const stop = new AbortController()
    const calls = times(1024, () => codeOf(client.call('hang', true, { signal: stop.signal })))
    t.is(getEventListeners(stop.signal, 'abort').length, 1)
    await until(() => runs === 1024 * round)
    stop.abort()
    await Promise.all(calls)
  }
  await t.throwsAsync(client.call('hang', true), { code: 'ERR_OVERLOADED', message: /has not run/ })
  t.is(runs, 16_384)
  t.deepEqual([await client.call('echo', 1), await (await dial(t, server.address)).call('hang', false)], [1, 'ran'])
  mayReturn.open()
  t.is(await client.call('hang', false), 'ran')
})

test('a signal that many calls share is let go of when the last has settled', async (t) => {
  const [[client], { signal }] = [await served(t, { echo }), new AbortController()]
  await Promise.all(times(100, (index) => client.call('echo', index, { signal })))
  t.deepEqual(getEventListeners(signal, 'abort'), [])
})

test('a web stream is cancelled with its call, even while a read is pending', async (t) => {
  let cancels = 0
  const quiet = () =>
    new ReadableStream({ start: (source) => source.enqueue(1), pull: forEver, cancel: () => cancels++ })
  const [client] = await served(t, { quiet, first: async (items) => (await items.next()).value })
  for await (const _ of client.stream('quiet')) break
  t.is(await client.call('first', quiet()), 1)
  await until(() => cancels === 2)
})

test('an upload whose source fails while it waits for a server rejects with that error', async (t) => {
  const [client, server] = await served(t, { collect })
  await server.close()
  t.is(await codeOf(client.call('collect', createReadStream('/no/such/file'))), 'ENOENT')
})

test('a slow generator, a slow reader of a stream and a burst of slow calls each let the event loop run', async (t) => {
  let [steps, mostInOneIteration] = [0, 0]
  const step = () => {
    steps++
    block(1)
  }
  const watch = setInterval(() => {
    mostInOneIteration = Math.max(mostInOneIteration, steps)
    steps = 0
  }, 0)
  t.teardown(() => clearInterval(watch))
  async function* rows(slowFrom) {
    for (let row = 0; row < 5400; row++) yield row >= slowFrom ? step() : undefined
  }
  const [client] = await served(t, { rows, step })
  await collect(client.stream('rows', 5000))
  let row = 0
  for await (const _ of client.stream('rows', Infinity)) if (row++ >= 5000) step()
  await Promise.all(times(400, () => client.call('step')))
  t.true(Math.max(mostInOneIteration, steps) < 100, `${mostInOneIteration} steps`)
})
