// What a service has around its methods: validation, middleware, the call's context, and counters.
import { AsyncLocalStorage } from 'node:async_hooks'
import { once } from 'node:events'
import test from 'ava'
import * as v from 'valibot'
import { methodsOf, RpcClient, validated } from 'weftnet'
import { z } from 'zod'
import { child } from '../helpers/child.mjs'
import { codeOf, sleep, until } from '../helpers/fabric.mjs'
import { aborted, collect, dial, follow, gate, publish, serve, served } from '../helpers/patterns.mjs'

const causeOf = async (t, promise) => (await t.throwsAsync(promise, { code: 'ERR_REMOTE' })).cause
const coded = (code) => Object.assign(new Error(code), { code })
const never = () => new Promise(() => {})

const SCHEMAS = {
  zod: z.object({ ids: z.array(z.number()), name: z.string().transform((name) => name.length) }),
  valibot: v.object({
    ids: v.array(v.number()),
    name: v.pipe(
      v.string(),
      v.transform((name) => name.length),
    ),
  }),
  'async zod': z.object({ ids: z.array(z.number()), name: z.string().transform(async (name) => name.length) }),
  'async valibot': v.objectAsync({
    ids: v.array(v.number()),
    name: v.pipeAsync(
      v.string(),
      v.transformAsync(async (name) => name.length),
    ),
  }),
}

for (const [library, schema] of Object.entries(SCHEMAS)) {
  test(`validated checks a request with ${library}, for a method that returns or streams`, async (t) => {
    let runs = 0
    const [client] = await served(t, {
      one: validated(schema, (request, { method }) => [++runs, method, request]),
      many: validated(schema, async function* ({ ids }) {
        runs++
        yield* ids
      }),
    })
    t.deepEqual(await client.call('one', { ids: [1], name: 'abc' }), [1, 'one', { ids: [1], name: 3 }])
    t.deepEqual(await collect(client.stream('many', { ids: [4, 5], name: '' })), [4, 5])
    const bad = { ids: [1, 'two'], name: 3 }
    for (const calling of [() => client.call('one', bad), () => collect(client.stream('many', bad))]) {
      const { code, details, message } = await causeOf(t, calling())
      t.is(code, 'ERR_INVALID')
      t.regex(message, /ids\.1: .*number.*and 1 more/)
      t.deepEqual(details.flatMap(Object.keys), ['message', 'path', 'message', 'path'])
      t.deepEqual(
        details.map(({ path }) => path),
        [['ids', 1], ['name']],
      )
    }
    t.deepEqual((await causeOf(t, client.call('one', 5))).details[0].path, [])
    const { details } = await causeOf(t, client.call('one', { ids: Array(300).fill('x'.repeat(20_000)), name: '' }))
    t.is(details.length, 100)
    t.is(runs, 2)
  })
}

test('validated, methodsOf and use name a wrong argument', async (t) => {
  t.throws(() => validated({}, never), { name: 'TypeError', message: /Standard Schema/ })
  t.throws(() => validated(SCHEMAS.zod), { name: 'TypeError', message: /method must be a function/ })
  t.throws(() => methodsOf(new Map(), ['size']), { name: 'TypeError', message: /instance\.size must be a function/ })
  t.throws(() => methodsOf(new Map(), 'get'), { name: 'TypeError', message: /names must be an array/ })
  await t.throwsAsync(serve(t, new Map()), { name: 'TypeError', message: /methodsOf/ })
  await t.throwsAsync(serve(t, {}, { use: never }), { name: 'TypeError', message: /use must be an array/ })
  await t.throwsAsync(serve(t, {}, { use: [undefined] }), { name: 'TypeError', message: /use\[0\]/ })
})

test('methodsOf exposes the named methods of an instance, bound to it, and nothing else', async (t) => {
  class Store {
    #items = ['a']
    add(item) {
      return this.#items.push(item)
    }
    async *list() {
      yield* this.#items
    }
    wipe() {}
  }
  const [client] = await served(t, methodsOf(new (class extends Store {})(), ['add', 'list']))
  t.is(await client.call('add', 'b'), 2)
  t.deepEqual(await collect(client.stream('list')), ['a', 'b'])
  for (const name of ['wipe', 'constructor']) t.is(await codeOf(client.call(name)), 'ERR_NO_METHOD')
  await t.throwsAsync(client.call('list'), { message: /"list" returns a stream/ })
})

/** Logs when it is entered, and how `next` settles. */
const logging = (log, name) => async (_, next) => {
  log.push(name)
  await next().catch((error) => Promise.reject(log.push(`${name} ${error.code}`) && error))
  log.push(`${name} done`)
}

test('middleware runs outermost first, and next settles when the call is over', async (t) => {
  const log = []
  const service = {
    one: () => log.push('method'),
    fails: () => Promise.reject(coded('E_OWN')),
    async *many() {
      for (const item of [1, 2]) yield sleep(2, item).finally(() => log.push(`item ${item}`))
    },
    async *breaks() {
      yield 1
      throw coded('E_LATE')
    },
  }
  const [client] = await served(t, service, { use: [logging(log, 'outer'), logging(log, 'inner')] })
  await client.call('one')
  t.deepEqual(log.splice(0), ['outer', 'inner', 'method', 'inner done', 'outer done'])
  t.deepEqual(await collect(client.stream('many')), [1, 2])
  t.deepEqual(log.splice(0), ['outer', 'inner', 'item 1', 'item 2', 'inner done', 'outer done'])
  t.is((await causeOf(t, client.call('fails'))).code, 'E_OWN')
  t.deepEqual(log.splice(0), ['outer', 'inner', 'inner E_OWN', 'outer E_OWN'])
  t.is((await causeOf(t, collect(client.stream('breaks')))).code, 'E_LATE')
  t.deepEqual(log.splice(0), ['outer', 'inner', 'inner E_LATE', 'outer E_LATE'])
})

test('middleware can refuse a call, or put another error in a method’s place, and cannot hide a failure', async (t) => {
  let runs = 0
  const LAYERS = {
    throws: () => {
      throw coded('E_DENIED')
    },
    rejects: () => sleep(1).then(() => Promise.reject(coded('E_DENIED'))),
    forgets: async () => {},
    swallows: (next) => next().catch(() => {}),
    maps: (next) => next().catch(() => sleep(1).then(() => Promise.reject(coded('E_MAPPED')))),
    retries: (next) => next().catch(next),
    'does not wait': async (next) => void next(),
  }
  const use = [({ headers }, next) => LAYERS[headers.layer](next)]
  const [client, server] = await served(
    t,
    { fails: () => sleep(++runs).then(() => Promise.reject(coded('E_OWN'))) },
    { use },
  )
  const through = (layer) => causeOf(t, client.call('fails', null, { headers: { layer } }))
  for (const layer of ['throws', 'rejects']) t.is((await through(layer)).code, 'E_DENIED')
  t.regex((await through('forgets')).message, /without calling `next`/)
  t.is(runs, 0)
  t.is((await through('swallows')).code, 'E_OWN')
  t.is((await through('maps')).code, 'E_MAPPED')
  t.regex((await through('retries')).message, /`next` twice/)
  t.is((await through('does not wait')).code, 'E_OWN')
  t.is(runs, 4)
  t.deepEqual(server.stats().methods.fails, { running: 0, waiting: 0, succeeded: 0, failed: 7 })
})

test('middleware that gives a call up aborts its method, and one that throws after the reply is a warning', async (t) => {
  const [stopped, hasStarted] = [gate(), gate()]
  const use = [
    async ({ method }, next) => {
      await Promise.race([next(), method === 'hang' ? hasStarted : never()])
      throw coded(`E_${method}`)
    },
  ]
  const hang = (_, { signal }) => aborted(hasStarted.open() ?? signal).then(stopped.open)
  const [client] = await served(t, { hang, quick: () => 1 }, { use })
  t.is((await causeOf(t, client.call('hang'))).code, 'E_hang')
  t.is((await stopped).code, 'E_hang')
  const warned = once(process, 'warning')
  t.is(await client.call('quick'), 1)
  t.like((await warned)[0], { name: 'WeftWarning', code: 'E_quick' })
})

for (const maxConcurrentCalls of [undefined, 1]) {
  test(`a call that is given up rejects next, and never runs after that (limit ${maxConcurrentCalls})`, async (t) => {
    const [log, authenticated] = [[], gate()]
    const use = [logging(log, 'outer'), ({ method }, next) => (method === 'late' ? authenticated.then(next) : next())]
    const service = { late: () => log.push('ran'), hang: (_, { signal }) => aborted(signal), ping: () => 1 }
    const [client, server] = await served(t, service, { use, maxConcurrentCalls })
    for (const method of ['hang', 'late']) {
      const stop = new AbortController()
      const outcome = codeOf(client.call(method, null, { signal: stop.signal }))
      await until(() => log.length === 1)
      stop.abort(coded('E_STOP'))
      t.is(await outcome, 'E_STOP')
      if (method === 'late') await sleep(100).then(authenticated.open)
      await until(() => log.length === 2)
      t.deepEqual(log.splice(0), ['outer', 'outer ERR_CLOSED'])
    }
    t.is(await client.call('ping'), 1)
    t.deepEqual(server.stats().methods.late, { running: 0, waiting: 0, succeeded: 0, failed: 1 })
  })
}

test('a method, and a generator’s whole body, run in the async context of next, with their own call’s state', async (t) => {
  const [store, cleanedUp] = [new AsyncLocalStorage(), gate()]
  const use = [
    async ({ headers, state }, next) => {
      t.deepEqual(state, {})
      state.user = await sleep(Number(headers.user) % 3, headers.user)
      await store.run(headers.user, next)
    },
  ]
  const service = {
    who: async (_, { state }) => [store.getStore(), await sleep(1, state.user), store.getStore()],
    async *watch() {
      try {
        for (;;) yield await sleep(0).then(() => store.getStore())
      } finally {
        cleanedUp.open(store.getStore())
      }
    },
  }
  const [client] = await served(t, service, { use })
  const users = Array.from({ length: 50 }, (_, user) => `${user}`)
  const replies = await Promise.all(users.map((user) => client.call('who', null, { headers: { user } })))
  t.deepEqual(
    replies,
    users.map((user) => [user, user, user]),
  )
  const seen = []
  for await (const user of client.stream('watch', null, { headers: { user: '7' } })) if (seen.push(user) === 80) break
  t.deepEqual([...new Set(seen), await cleanedUp], ['7', '7'])
})

test('methods behind middleware that waits may still share scratch memory', async (t) => {
  const [scratch, open] = [new Uint8Array(1000), gate()]
  const [client, server] = await served(
    t,
    { fill: async (byte) => scratch.fill(byte) },
    { use: [(_, next) => open.then(next)] },
  )
  const replies = [1, 2, 3].map((byte) => client.call('fill', byte))
  await until(() => server.stats().methods.fill.running === 3)
  open.open()
  t.deepEqual(
    (await Promise.all(replies)).map((bytes) => bytes[999]),
    [1, 2, 3],
  )
})

test('timeLeftMs counts from when the call reached the host, even if the server’s thread was busy', async (t) => {
  const server = child(t, async ({ RpcServer, block, freePort, tell }) => {
    const left = (_, context) => ({ ...context }).timeLeftMs()
    await tell((await RpcServer.listen(freePort, { left, block: () => void tell() ?? block(1500) })).address)
  })
  const client = await dial(t, await server.next())
  const leftOf = (options) => client.call('left', null, options)
  t.is(await leftOf(), Infinity)
  const blocked = client.call('block')
  await server.next()
  const early = leftOf({ timeoutMs: 60_000 })
  const late = sleep(700).then(() => leftOf({ timeoutMs: 60_000 }))
  await blocked
  t.true((await early) < 59_300 && (await early) > 50_000, `${await early}`)
  t.true((await late) > (await early) + 200, `${await late}`)
  await sleep(500)
  const began = performance.now()
  const left = await leftOf({ timeoutMs: 60_000 })
  t.true(left <= 60_000 && left >= 59_995 - (performance.now() - began), `${left}`)
})

test('a call ends with its parent, and has no more time than its parent has left', async (t) => {
  const [reached, ended] = [gate(), gate()]
  const [worker] = await served(t, {
    left: (_, { timeLeftMs }) => timeLeftMs(),
    hang: (_, { signal }) => aborted(reached.open() ?? signal).then(ended.open),
    slow: () => sleep(20, 'done'),
  })
  let orphan
  const [gateway] = await served(t, {
    left: (timeoutMs, parent) => worker.call('left', null, { parent, timeoutMs }),
    hang: (_, parent) => worker.call('hang', null, { parent, signal: new AbortController().signal }),
    start(_, parent) {
      orphan = worker.call('slow', null, { parent })
    },
  })
  t.is(await gateway.call('left'), Infinity)
  for (const [own, parents] of [
    [undefined, 20_000],
    [90_000, 20_000],
    [20_000, 90_000],
    [20_000, undefined],
  ]) {
    const left = await gateway.call('left', own, { timeoutMs: parents })
    t.true(left > 10_000 && left <= 20_000, `${left}`)
  }
  const stop = new AbortController()
  const outcome = codeOf(gateway.call('hang', null, { signal: stop.signal }))
  await reached
  stop.abort(coded('E_STOP'))
  t.deepEqual([await outcome, (await ended).code], ['E_STOP', 'ERR_CLOSED'])
  await gateway.call('start')
  t.is(await orphan, 'done')
  await t.throwsAsync(worker.call('left', null, { parent: {} }), { name: 'TypeError', message: /parent must be/ })
})

test('a client’s headers go with every call, below the call’s own, and a function is asked for each call', async (t) => {
  const server = await serve(t, { headers: (_, { headers }) => headers })
  const fixed = await dial(t, server.address, { headers: { a: 'client', b: 'client' } })
  t.deepEqual(await fixed.call('headers'), { a: 'client', b: 'client' })
  t.deepEqual(await fixed.call('headers', null, { headers: { b: 'call' } }), { a: 'client', b: 'call' })
  const answers = [{ token: '1' }, { token: '2' }, { token: 3 }]
  const asking = await dial(t, server.address, { headers: () => answers.shift() })
  t.deepEqual([await asking.call('headers'), await asking.call('headers')], [{ token: '1' }, { token: '2' }])
  await t.throwsAsync(asking.call('headers'), { name: 'TypeError', message: /"token" must be a string/ })
  await t.throwsAsync(RpcClient.connect(server.address, { headers: 'a' }), { name: 'TypeError' })
})

test('both ends count the calls that run, wait, have succeeded and have failed', async (t) => {
  const open = gate()
  const service = { hold: () => open, fail: () => Promise.reject(coded('E')), idle: never }
  const [client, server] = await served(t, service, { maxConcurrentCalls: 2 })
  await codeOf(client.call('fail'))
  const calls = [1, 2, 3].map(() => client.call('hold'))
  await until(() => server.stats().methods.hold.running === 2)
  const counts = (running, succeeded, failed) => ({ running, waiting: 0, succeeded, failed })
  const atClient = (...given) => [
    { address: { ...server.address }, isConnected: true, isReady: true, ...counts(...given) },
  ]
  t.deepEqual(server.stats(), {
    clients: 1,
    methods: { hold: counts(2, 0, 0), fail: counts(0, 0, 1), idle: counts(0, 0, 0) },
  })
  t.deepEqual(client.stats(), { waiting: 1, servers: atClient(2, 0, 1) })
  open.open()
  await Promise.all(calls)
  t.deepEqual(
    [server.stats().methods.hold, client.stats()],
    [counts(0, 3, 0), { waiting: 0, servers: atClient(0, 3, 1) }],
  )
  await client.close()
  await until(() => server.stats().clients === 0)
})

test('a call that has not left, or has not started, counts as waiting', async (t) => {
  const [client, server] = await served(t, { hang: never, size: ({ length }) => length })
  // A method whose replies are unknown starts with 32 calls.
  for (let count = 0; count < 1000; count++) client.call('hang').catch(() => {})
  await until(() => server.stats().methods.hang.waiting > 0)
  const large = client.call('size', Buffer.alloc(32 << 20))
  t.is(client.stats().servers[0].waiting, 1)
  await large
})

test('a server and a publisher tell of a caller that they have turned down', async (t) => {
  for (const [end, connect] of [
    [await serve(t, {}, { secret: 'right' }), ({ address }) => dial(t, address, { secret: 'wrong' })],
    [await publish(t, { secret: 'right' }), (publisher) => follow(t, publisher, { secret: 'wrong' })],
  ]) {
    const [[error], code] = await Promise.all([once(end, 'rejected'), codeOf(connect(end))])
    t.deepEqual([error.code, code], ['ERR_AUTH', 'ERR_AUTH'])
  }
})

test('a call that fails while middleware awaits something else is no unhandled rejection', async (t) => {
  const later = async (_, next) => {
    const inner = next()
    await sleep(30)
    await inner
  }
  const refuse = async ({ method }, next) => (method === 'refused' ? Promise.reject(coded('E_DENIED')) : next())
  const [client, server] = await served(t, { hang: never, refused: never }, { use: [later, later, refuse] })
  t.is(await codeOf(client.call('hang', null, { timeoutMs: 10 })), 'ETIMEDOUT')
  t.is((await causeOf(t, client.call('refused'))).code, 'E_DENIED')
  t.is(server.stats().methods.hang.failed, 1)
})

test('streams that wait in middleware for a limit do not hold up the stream that runs', async (t) => {
  let last = Promise.resolve()
  let mostStarted = 0
  const oneAtATime = (_, next) => {
    mostStarted = Math.max(mostStarted, server.stats().methods.large.running)
    last = last.then(next)
    return last
  }
  const item = Buffer.alloc(4 << 20)
  const service = {
    async *large() {
      yield* [item, item]
    },
  }
  const server = await serve(t, service, { use: [oneAtATime] })
  const client = await dial(t, server.address)
  const count = async () => (await collect(client.stream('large'))).length
  t.is(await count(), 2)
  t.deepEqual(await Promise.all(Array.from({ length: 150 }, count)), Array(150).fill(2))
  // A server that is held up widens its allowance until every call has started.
  t.true(mostStarted < 140)
})

test('every next tells how the call has ended, though middleware returns early or swallows the failure', async (t) => {
  const service = {
    slow: () => sleep(5, 'done'),
    rejects: () => sleep(5).then(() => Promise.reject(coded('E_OWN'))),
    throws() {
      throw coded('E_OWN')
    },
  }
  for (const waits of [false, true]) {
    const seen = []
    const watch = (_, next) => {
      const note = ({ code } = {}) => seen.push([code, server.stats().methods.slow.running])
      const noted = next().then(note, note)
      return waits ? noted : undefined
    }
    const [client, server] = await served(t, service, { use: [watch, watch, watch] })
    for (const method of Object.keys(service)) {
      const code = await client.call(method).then(
        () => undefined,
        ({ cause }) => cause.code,
      )
      t.is(code, method === 'slow' ? undefined : 'E_OWN')
      await until(() => seen.length === 3)
      t.deepEqual(seen.splice(0), Array(3).fill([code, 0]))
    }
  }
})

test('an Error that is passed to next refuses the call, as in Express', async (t) => {
  const denied = coded('E_DENIED')
  const returning = (_, next) => next(denied)
  const goingOn = (_, next) => void [next(denied), next()]
  for (const layer of [returning, goingOn]) {
    const [client] = await served(t, { secret: () => t.fail() }, { use: [(_, next) => next(), layer, () => t.fail()] })
    t.is((await causeOf(t, client.call('secret'))).code, 'E_DENIED')
  }
})

test('a deadline that passes behind a gateway is ETIMEDOUT at the first caller', async (t) => {
  const [behind] = await served(t, { hang: (_, { signal }) => aborted(signal) })
  const [client] = await served(t, { relay: (_, parent) => behind.call('hang', null, { parent }) })
  for (let count = 0; count < 30; count++)
    t.is(await codeOf(client.call('relay', null, { timeoutMs: 20 })), 'ETIMEDOUT')
  await t.throwsAsync(RpcClient.connect({ servers: ['127.0.0.1:1'], headers: {} }), {
    message: /give it in the options/,
  })
})
