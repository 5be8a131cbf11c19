// Calls and their values, with both ends in one process. `host/calls.test.mjs` has what needs several.
import { getEventListeners, once } from 'node:events'
import { createReadStream } from 'node:fs'
import { PassThrough } from 'node:stream'
import test from 'ava'
import { lend } from 'weftnet'
import { codeOf, freePort, hosts, isPending, MiB, pattern, provider, sleep, until } from '../helpers/fabric.mjs'
import { aborted, collect, cut, dial, gate, managerOf, samePort, serve, served } from '../helpers/patterns.mjs'

const echo = (value) => value

test('every kind of value comes back as it was, with typed arrays aligned', async (t) => {
  const [client] = await served(t, { echo })
  const odd = pattern(100_001).subarray(1)
  const arrays = [Int8Array, Uint8Array, Uint8ClampedArray, Int16Array, Uint16Array, Int32Array, Uint32Array]
    .concat(Float32Array, Float64Array)
    .map((Kind) => Kind.of(1, 2, 3))
    .concat([BigInt64Array.of(-1n), BigUint64Array.of(1n), new DataView(new ArrayBuffer(3)), Buffer.alloc(0), odd])
    .concat([new Float64Array(50_000).fill(0.1)])
  const scalars = [undefined, null, true, -0, 0.1, -(2 ** 53), 2 ** 32, Number.NaN, Infinity, 5n, -(2n ** 63n)].concat([
    2n ** 64n - 1n,
    '',
    'żółw 🐢',
    'hi 😀'.slice(0, 4),
    `\ufeff${'x'.repeat(300)}`,
    new Date(-1),
    new Date(8.64e15),
  ])
  for (const value of [
    ...scalars,
    ...arrays,
    [],
    {},
    { '\ud83d': 1, '\ude00': 2 },
    { scalars, deep: [{ arrays }], absent: undefined },
  ])
    t.deepEqual(await client.call('echo', value), value)
  for (const view of await client.call('echo', arrays)) t.is(view.byteOffset % 8, 0)
})

test('anything else is a TypeError that names its path, and in a reply it is the cause of ERR_REMOTE', async (t) => {
  const [client] = await served(t, { echo, bad: () => ({ list: [new WeakSet()] }) })
  const cycle = { a: [] }
  cycle.a.push(cycle)
  for (const [value, message] of [
    [{ a: [1, new WeakMap()] }, /^request\.a\[1\] is an instance of WeakMap/],
    [{ 'b c': () => {} }, /^request\["b c"\] is a function/],
    [[Symbol()], /^request\[0\] is a symbol/],
    [new SharedArrayBuffer(1), /^request is an instance of SharedArrayBuffer/],
    [{ id: 2n ** 128n }, /^request\.id is a bigint of more than 128 bits/],
    [{ at: new Date(Number.NaN) }, /^request\.at is an invalid Date/],
    [cycle, /^request\.a\[0\] is part of a cycle/],
    [JSON.parse('{ "__proto__": { "polluted": 1 } }'), /^request\.__proto__ is a key/],
  ])
    await t.throwsAsync(client.call('echo', value), { instanceOf: TypeError, message })
  const { cause } = await t.throwsAsync(client.call('bad'), { code: 'ERR_REMOTE' })
  t.is(cause.name, 'TypeError')
  t.regex(cause.message, /^reply\.list\[0\] is an instance of WeakSet/)
})

test('async methods that return at once may share scratch memory, and a copy of the context has its signal', async (t) => {
  const scratch = Buffer.alloc(1)
  const [client] = await served(t, {
    fill: async (byte) => scratch.fill(byte),
    copy: (_, context) => ({ ...context }).signal === context.signal && context.signal instanceof AbortSignal,
  })
  const bytes = Array.from({ length: 200 }, (_, index) => index)
  t.deepEqual([...Buffer.concat(await Promise.all(bytes.map((byte) => client.call('fill', byte))))], bytes)
  t.true(await client.call('copy'))
})

test('a Node stream is destroyed with its call, even unread or idle', async (t) => {
  const streams = []
  const keep = (stream) => streams[streams.push(stream) - 1]
  const service = { missing: () => keep(createReadStream('/no/such/file')), idle: () => keep(new PassThrough()), echo }
  const [client] = await served(t, service, { maxConcurrentCalls: 1 })
  await t.throwsAsync(client.call('missing'), { code: 'ERR_NO_METHOD' })
  const idle = client.stream('idle')
  await until(() => streams.length === 2)
  await idle.return()
  t.is(await client.call('echo', 1), 1)
  await t.throwsAsync(client.call('echo', keep(new PassThrough()), { timeoutMs: -1 }))
  await until(() => streams.every((stream) => stream.destroyed))
})

test('a value is taken as it stands when it is passed or returned', async (t) => {
  const scratch = Buffer.alloc(MiB)
  const fill = (byte) => {
    queueMicrotask(() => scratch.fill(0))
    return { data: scratch.fill(byte) }
  }
  const [client] = await served(t, { echo, fill }, { maxConcurrentCalls: 2 })
  const memory = Buffer.alloc(MiB)
  const sizes = [10, 5000, MiB, 10, 5000, MiB]
  const replies = sizes.map((size, index) => client.call('echo', { data: memory.fill(index + 1).subarray(0, size) }))
  memory.fill(0)
  for (const [index, { data }] of (await Promise.all(replies)).entries())
    t.true(data.equals(Buffer.alloc(sizes[index], index + 1)))
  t.true((await client.call('fill', 9)).data.equals(Buffer.alloc(MiB, 9)))
})

test('a lent view is released once however the call ends, and may change from then on', async (t) => {
  const counts = []
  const lent = (view) => {
    const index = counts.push(0) - 1
    return lend(view, () => {
      counts[index]++
      view.fill(0)
    })
  }
  const late = gate()
  const [client, server] = await served(
    t,
    { echo, give: (size) => [lent(pattern(size))], late: () => late.then(() => lent(pattern(MiB))) },
    { maxMessageSize: 4 * MiB },
  )
  const region = managerOf(t).allocate(3 * MiB)
  for (const view of [pattern(10), pattern(50_000), pattern(2 * MiB), region.data.fill(pattern(3 * MiB))]) {
    t.true((await client.call('echo', { view: lent(view) })).view.equals(pattern(view.length)))
    t.true((await client.call('give', view.length))[0].equals(pattern(view.length)))
  }
  const stop = new AbortController()
  const endings = [
    client.call('echo', [lent(pattern(MiB)), new WeakMap(), lent(pattern(MiB))]),
    client.call('echo', lent(pattern(MiB)), { misspelt: 1 }),
    client.call('echo', lent(pattern(5 * MiB))),
    client.call('nothing', lent(pattern(MiB))),
    client.call('late', undefined, { signal: stop.signal }),
    client.call('echo', lent(pattern(3 * MiB)), { signal: stop.signal }),
  ].map(codeOf)
  stop.abort()
  t.deepEqual(await Promise.all(endings), [
    ...Array(2).fill('ERR_INVALID_ARG_VALUE'),
    'EMSGSIZE',
    'ERR_NO_METHOD',
    20,
    20,
  ])
  await client.call('echo')
  late.open()
  // It has not wholly left, so it goes by the next connection.
  const resent = client.call('echo', lent(pattern(3 * MiB)), { timeoutMs: Infinity })
  cut(t, server)
  t.true((await resent).equals(pattern(3 * MiB)))
  await until(() => counts.length === 16 && !counts.includes(0))
  t.deepEqual(counts, Array(16).fill(1))
})

test('a method is told its headers, and its caller’s address and metadata', async (t) => {
  const tell = (_, { headers, remoteAddress, peerMetadata }) => [headers, remoteAddress.host, `${peerMetadata}`]
  const [client] = await served(t, { tell }, { secret: 's' }, { secret: 's', metadata: 'me' })
  const headers = { trace: 'é'.repeat(4000), x: 'y'.repeat(186) }
  t.deepEqual(await client.call('tell', 1, { headers }), [headers, hosts[0], 'me'])
  t.deepEqual((await client.call('tell'))[0], {})
  await t.throwsAsync(client.call('tell', 1, { headers: { ...headers, z: '' } }), { message: /8192 bytes.*not 8193/ })
  await t.throwsAsync(client.call('tell', 1, { headers: { n: 1 } }), { instanceOf: TypeError })
})

test('the signal aborts when the caller cancels, its deadline passes, or its connection is lost', async (t) => {
  const reasons = []
  const hang = (_, { signal }) => aborted(signal).then(({ code }) => reasons.push(code))
  const [client, server] = await served(t, { hang, echo })
  const stop = new AbortController()
  const cancelled = client.call('hang', 1, { signal: stop.signal })
  stop.abort(new Error('mine'))
  await t.throwsAsync(cancelled, { message: 'mine' })
  await t.throwsAsync(client.call('hang', 1, { signal: stop.signal }), { message: 'mine' })
  await until(() => reasons.length === 1)
  t.is(await codeOf(client.call('hang', 1, { timeoutMs: 20 })), 'ETIMEDOUT')
  t.is(await codeOf(client.call('hang', 1, { timeoutMs: 0 })), 'ETIMEDOUT')
  await until(() => reasons.length === 2)
  const lost = codeOf(client.call('hang'))
  await client.call('echo')
  cut(t, server)
  t.is(await lost, 'ECONNRESET')
  await until(() => reasons.length === 3)
  t.deepEqual(reasons, ['ERR_CLOSED', 'ETIMEDOUT', 'ECONNRESET'])
})

test('only a plain object’s own methods are served, each in its own shape', async (t) => {
  await t.throwsAsync(serve(t, new (class Service {})()), { instanceOf: TypeError, message: /plain object/ })
  await t.throwsAsync(serve(t, { size: 1 }), { instanceOf: TypeError, message: /service\.size/ })
  const [client] = await served(t, {
    one: () => 1,
    two() {
      return this.one() + 1
    },
    async *many() {},
  })
  t.is(await client.call('two'), 2)
  for (const name of ['absent', 'toString', 'constructor', '__proto__', 'many'])
    t.is(await codeOf(client.call(name)), 'ERR_NO_METHOD')
  for (const name of ['absent', 'one']) t.is(await codeOf(client.stream(name).next()), 'ERR_NO_METHOD')
})

test('what a method throws is the cause of ERR_REMOTE, without the server’s stack', async (t) => {
  const thrown = [Object.assign(new RangeError('bad\x1b[2J'), { code: 'E_MINE' }), 'text', { message: 'm', code: 5 }]
  const secretMethod = async (index) => Promise.reject(thrown[index])
  const [client] = await served(t, { fail: secretMethod })
  const errors = []
  for (const index of [0, 1, 2, 3]) errors.push(await t.throwsAsync(client.call('fail', index), { code: 'ERR_REMOTE' }))
  t.deepEqual(
    errors.map(({ cause }) => [cause.name, cause.message, cause.code]),
    [
      ['RangeError', 'bad\x1b[2J', 'E_MINE'],
      ['Error', 'text', undefined],
      ['Error', 'm', 5],
      ['Error', 'undefined', undefined],
    ],
  )
  t.is(errors[0].cause.stack, 'RangeError: bad\\x1b[2J')
  t.regex(errors[0].message, /"fail" threw RangeError: bad\\x1b/)
})

test('a stream is pulled only as fast as it is read, and break cancels it', async (t) => {
  let [pulled, isCleanedUp] = [0, false]
  async function* count() {
    try {
      for (;;) yield pulled++
    } finally {
      isCleanedUp = true
    }
  }
  const [client] = await served(t, { count, echo })
  const items = client.stream('count')
  await until(() => pulled === 32)
  t.is(await client.call('echo', 'beside'), 'beside')
  t.is(pulled, 32)
  let expected = 0
  for await (const item of items) {
    if (item !== expected++) t.fail(`${item} is out of order`)
    if (expected === 3000) break
  }
  await until(() => isCleanedUp)
  t.true(pulled <= 3000 + 4096)
})

test('a stream gives its items before its error, and an abort drops them', async (t) => {
  async function* failing() {
    yield pattern(MiB)
    yield 2
    throw new Error('late')
  }
  async function* endless() {
    for (;;) yield 1
  }
  const [client] = await served(t, { failing: async () => failing(), endless })
  const items = client.stream('failing')
  t.true((await items.next()).value.equals(pattern(MiB)))
  t.is((await items.next()).value, 2)
  await t.throwsAsync(items.next(), { code: 'ERR_REMOTE', message: /late/ })
  t.true((await items.next()).done)
  const stop = new AbortController()
  const cancelled = client.stream('endless', undefined, { signal: stop.signal })
  await cancelled.next()
  stop.abort(new Error('enough'))
  await t.throwsAsync(cancelled.next(), { message: 'enough' })
  await t.throwsAsync(client.stream('endless', new WeakMap()).next(), { instanceOf: TypeError })
})

test('a request streams likewise, alone or against a stream of replies', async (t) => {
  const [mayRead, serverError] = [gate(), gate()]
  const [client] = await served(t, {
    sum: async (items) => (await collect(await mayRead.then(() => items))).reduce((sum, item) => sum + item, 0),
    first: async (items) => (await items.next()).value,
    watch: (items) => collect(items).catch(serverError.open),
    async *double(items) {
      for await (const item of items) yield 2 * item
    },
  })
  let [pulled, cleanups] = [0, 0]
  async function* upTo(last, failure) {
    try {
      for (pulled = 0; pulled < last; ) yield ++pulled
      if (failure) throw failure
    } finally {
      cleanups++
    }
  }
  const sum = client.call('sum', upTo(1000))
  await until(() => pulled === 32)
  t.true(await isPending(sum))
  t.is(pulled, 32)
  mayRead.open()
  t.is(await sum, 500_500)
  t.deepEqual(await collect(client.stream('double', upTo(3))), [2, 4, 6])
  t.is(await client.call('first', upTo(Infinity)), 1)
  await t.throwsAsync(client.call('watch', upTo(2, new Error('source'))), { message: 'source' })
  t.is((await serverError).code, 'ERR_CLOSED')
  await until(() => cleanups === 4)
})

test('a large, slow or abandoned call holds up no other', async (t) => {
  const big = pattern(24 * MiB)
  const [client] = await served(t, { echo, big: () => lend(big), slow: () => new Promise(() => {}) })
  client.call('slow').catch(() => {})
  t.is(await codeOf(client.call('slow', 1, { timeoutMs: 1 })), 'ETIMEDOUT')
  for (const start of [() => client.call('big'), () => client.call('echo', lend(big))]) {
    const large = start()
    t.is(await Promise.race([large, client.call('echo', 'small')]), 'small')
    t.true((await large).equals(big))
  }
})

test('calls past maxConcurrentCalls wait at the caller, and a cancelled one counts until its method returns', async (t) => {
  const running = []
  const [client] = await served(t, { run: () => running.at(running.push(gate()) - 1) }, { maxConcurrentCalls: 2 })
  const stop = new AbortController()
  const calls = [{ signal: stop.signal }, {}, {}].map((options) => codeOf(client.call('run', 1, options)))
  await until(() => running.length === 2)
  await t.throwsAsync(client.call('run', 1, { timeoutMs: 20 }), { code: 'ETIMEDOUT', message: /never sent/ })
  stop.abort()
  t.true(await isPending(calls[2]))
  t.is(running.length, 2)
  running[0].open()
  await until(() => running.length === 3)
  for (const call of running) call.open()
  t.deepEqual(await Promise.all(calls), [20, 'resolved', 'resolved'])
  await t.throwsAsync(serve(t, {}, { maxConcurrentCalls: 0 }), { instanceOf: RangeError })
})

test('a value past the receiver’s maxMessageSize fails its own call', async (t) => {
  const limit = { maxMessageSize: 1000 }
  const [client] = await served(t, { echo, make: (size) => Buffer.alloc(size) }, limit, limit)
  t.is((await client.call('echo', new Float32Array(250))).length, 250)
  await t.throwsAsync(client.call('echo', Buffer.alloc(1001)), { code: 'EMSGSIZE', message: /1001 bytes.*1000/ })
  const tooLarge = { code: 'ERR_REMOTE', message: /has run, but .*1001 bytes.*1000/ }
  t.is((await t.throwsAsync(client.call('make', 1001), tooLarge)).cause.code, 'EMSGSIZE')
  t.is(await client.call('echo', 1), 1)
})

test('each call goes to the server with the fewest under way, and one that closes fails none', async (t) => {
  const held = gate()
  const servers = []
  for (const name of ['a', 'b']) servers.push(await serve(t, { name: () => name, hold: () => held.then(() => name) }))
  const client = await dial(t, { servers: servers.map(({ address }) => address) })
  const names = async () => new Set([await client.call('name'), await client.call('name'), await client.call('name')])
  await until(async () => (await names()).size === 2)
  const holding = client.call('hold')
  const [free, ...others] = await names()
  t.deepEqual(others, [])

  const busy = servers[free === 'a' ? 1 : 0]
  const [disconnected, closing] = [once(client, 'disconnect'), busy.close()]
  await Promise.all(Array.from({ length: 50 }, () => client.call('name')))
  t.is((await disconnected)[0].port, busy.address.port)
  t.true(await isPending(closing))
  held.open()
  t.not(await holding, free)
  await closing
})

test('with no server, a call waits for one until its deadline', async (t) => {
  const [client, server] = await served(t, { echo })
  await server.close()
  const unavailable = () => client.call('echo', 1, { timeoutMs: 30 }).catch(echo)
  await until(async () => (await unavailable()).cause.code !== 'ERR_CLOSED')
  const { code, cause } = await unavailable()
  t.is(code, 'ERR_UNAVAILABLE')
  t.regex(cause.code, /^(ECONNREFUSED|ERR_NO_PROVIDER)$/)
  const [waiting, connected] = [client.call('echo', 2, { timeoutMs: Infinity }), once(client, 'connect')]
  await serve(t, { echo }, {}, samePort(server))
  t.is(await waiting, 2)
  t.is((await connected)[0].port, server.address.port)
})

test('a lost call runs again only if it is idempotent and has streamed nothing, and at most 3 times', async (t) => {
  let runs = 0
  const crash = (times) => (++runs <= times ? cut(t, server) : 'done')
  async function* leak() {
    runs++
    yield 1
    await new Promise(() => {})
  }
  const [client, server] = await served(t, { crash, leak })
  const outcome = async (times, idempotent) => {
    runs = 0
    return [await codeOf(client.call('crash', times, { idempotent, timeoutMs: Infinity })), runs]
  }
  t.deepEqual(await outcome(1, false), ['ECONNRESET', 1])
  t.deepEqual(await outcome(3, true), ['resolved', 4])
  t.deepEqual(await outcome(4, true), ['ECONNRESET', 4])
  runs = 0
  const items = client.stream('leak', undefined, { idempotent: true })
  await items.next()
  cut(t, server)
  t.deepEqual([await codeOf(items.next()), runs], ['ECONNRESET', 1])
})

test('at its deadline, a server’s close aborts the calls under way', async (t) => {
  const [started, reason] = [gate(), gate()]
  const hang = (_, { signal }) => {
    started.open()
    return aborted(signal).then(reason.open)
  }
  const [client, server] = await served(t, { hang })
  const call = codeOf(client.call('hang'))
  await started
  t.deepEqual(await server.close({ timeoutMs: 20 }), { abortedCalls: 1 })
  t.deepEqual([await call, (await reason).code], ['ECONNRESET', 'ECONNRESET'])
})

test('a client’s close waits for its calls until its deadline, and takes no more', async (t) => {
  const service = { nap: () => sleep(50, 'awake'), hang: () => new Promise(() => {}) }
  const [client, server] = await served(t, service)
  const [nap, closing] = [client.call('nap'), client[Symbol.asyncDispose]()]
  t.is(await codeOf(client.call('nap')), 'ERR_CLOSED')
  await closing
  t.is(await Promise.race([nap, 'pending']), 'awake')
  const other = await dial(t, server.address)
  const hang = codeOf(other.call('hang'))
  await other.close({ timeoutMs: 10 })
  t.is(await hang, 'ERR_CLOSED')
  await server[Symbol.asyncDispose]()
  t.is(managerOf(t).connections.size, 0)
})

test('calls run over several rails, and a manager’s close lets them finish', async (t) => {
  const rails = hosts.map((host) => `${provider}://${host}:0`)
  const server = await serve(t, { echo: (value) => sleep(20, value) }, {}, rails)
  const client = await dial(t, server.addresses)
  t.deepEqual(
    [...managerOf(t).connections].map((connection) => connection.stats().rails.length),
    [2, 2],
  )
  const reply = client.call('echo', pattern(2 * MiB))
  await managerOf(t).close()
  t.true((await reply).equals(pattern(2 * MiB)))
  t.is(await codeOf(serve(t, {}, {}, freePort)), 'ERR_CLOSED')
})

test('on a busy client, a call heeds its signal and deadline whether it is over at once or lasts', async (t) => {
  const reasons = []
  const wait = (_, { signal }) => aborted(signal).then(({ code }) => reasons.push(code))
  const [client] = await served(t, { echo, wait })
  const stops = Array.from({ length: 4 }, () => new AbortController())
  const [busy, quick, early, late] = ['wait', 'echo', 'wait', 'wait'].map((method, index) =>
    client.call(method, 1, { signal: stops[index].signal }).catch((reason) => reason),
  )
  const expiring = codeOf(client.call('wait', 1, { timeoutMs: 100 }))
  stops[1].abort('quick')
  stops[2].abort('early')
  await t.throwsAsync(client.call('wait', 1, { signal: new EventTarget() }), { instanceOf: TypeError })
  t.deepEqual(await Promise.all([quick, early, expiring]), ['quick', 'early', 'ETIMEDOUT'])
  t.true(await isPending(late))
  stops[3].abort('late')
  stops[0].abort('busy')
  t.deepEqual(await Promise.all([late, busy]), ['late', 'busy'])
  t.deepEqual(
    stops.flatMap(({ signal }) => getEventListeners(signal, 'abort')),
    [],
  )
  await until(() => reasons.filter((code) => code === 'ERR_CLOSED').length >= 2)
})
