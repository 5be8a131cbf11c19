// Publishing and subscribing, with both ends in one process. `host/topics.test.mjs` has what needs several.
import { once } from 'node:events'
import test from 'ava'
import { codeOf, freePort, isPending, MiB, numbered, pattern, sleep, until } from '../helpers/fabric.mjs'
import { collect, cut, dial, feed, follow, managerOf, metAt, publish, samePort, serve } from '../helpers/patterns.mjs'

const KiB = 1024

/** Everything that a subscription emits, in order: the numbers of messages, and gaps. */
function record(subscription) {
  const events = []
  subscription.on('message', (data) => events.push(data.readUInt32LE()))
  subscription.on('gap', (gap) => events.push(gap))
  subscription.on('close', () => events.push('close'))
  return events
}

test('each subscription gets each matching message once, in order, and nothing else crosses the wire', async (t) => {
  const [publisher, subscriber] = await feed(t)
  const [longest, id] = [`${'é'.repeat(127)}x`, 2n ** 64n - 1n]
  const filters = [['a.1', { prefix: 'a.' }, { prefix: 'a' }, 'a.1'], { prefix: '' }, [id, 7n, longest], '7']
  const subscriptions = await Promise.all(filters.map((topics) => subscriber.subscribe(topics)))
  const topics = ['a.1', 7n, 'b', id, 'a', '7', longest, '', 8n]
  t.deepEqual(
    topics.map((topic) => publisher.subscriberCount(topic)),
    [2, 1, 1, 1, 2, 2, 2, 1, 0],
  )
  for (const topic of topics) await publisher.publish(topic, topic === 8n ? pattern(MiB) : `<${topic}>`)
  const connections = [...managerOf(t).connections]
  t.like(publisher.stats().subscribers, [{ delivered: 12, dropped: 0, queuedBytes: 0 }])
  await publisher.close({ end: true })
  const received = await Promise.all(subscriptions.map(collect))
  t.deepEqual(
    received.map((all) => all.map(({ topic }) => topic)),
    [['a.1', 'a'], ['a.1', 'b', 'a', '7', longest, ''], [7n, id, longest], ['7']],
  )
  t.true(received.flat().every(({ topic, data, gap }) => `${data}` === `<${topic}>` && gap === undefined))
  t.true(connections.every((connection) => connection.stats().bytesSent < 4 * KiB))
})

test('a topic’s name crosses the wire once', async (t) => {
  const [publisher, subscriber] = await feed(t)
  const subscription = await subscriber.subscribe({ prefix: '' })
  for (let count = 0; count < 100; count++) await publisher.publish('n'.repeat(255), 'x')
  for (let count = 0; count < 100; count++) await subscription.receive()
  const sent = [...managerOf(t).connections].map((connection) => connection.stats().bytesSent)
  t.true(Math.max(...sent) < 2 * 255)
})

test('what is no topic, filter or option is refused by name', async (t) => {
  const [publisher, subscriber] = await feed(t)
  for (const [topic, instanceOf] of [
    [7, TypeError],
    ['\ud800', TypeError],
    ['é'.repeat(128), RangeError],
    [-1n, RangeError],
    [2n ** 64n, RangeError],
  ]) {
    t.throws(() => publisher.tryPublish(topic, ''), { instanceOf, message: /topic/ })
    await t.throwsAsync(async () => publisher.publish(topic, ''), { instanceOf })
    await t.throwsAsync(subscriber.subscribe(topic), { instanceOf })
  }
  for (const options of [{ whenSlow: 'never' }, { queueBytes: 0 }, { queueBytes: 2 ** 31 }, { queue: 1 }])
    await t.throwsAsync(subscriber.subscribe('a', options), { message: new RegExp(Object.keys(options)[0]) })
  await t.throwsAsync(subscriber.subscribe([]), { instanceOf: RangeError })
  const tooMany = Array.from({ length: 2 ** 16 + 1 }, (_, index) => BigInt(index))
  await t.throwsAsync(subscriber.subscribe(tooMany), { instanceOf: RangeError, message: /65536/ })
  for (const options of [{ sendBuffers: false }, { receiveBuffers: false }, { protocol: 'raw' }]) {
    await t.throwsAsync(publish(t, options), { instanceOf: TypeError })
    await t.throwsAsync(dial(t, publisher.address, options), { instanceOf: TypeError })
  }
})

test('a dial that reaches another pattern, or none, is ERR_PROTOCOL naming both', async (t) => {
  const manager = managerOf(t)
  const listeners = { 'a plain listener': await manager.listen(freePort), 'an RpcServer': await serve(t, {}) }
  listeners['a Publisher'] = await publish(t)
  const callers = {
    'a plain connection': ({ address }) => manager.connect(address),
    'an RpcClient': ({ address }) => dial(t, address, { retry: true }),
    'a Subscriber': (listener) => follow(t, listener),
  }
  for (const [row, [caller, start]] of Object.entries(callers).entries())
    for (const [name, listener] of Object.entries(listeners).toSpliced(row, 1))
      await t.throwsAsync(start(listener), { code: 'ERR_PROTOCOL', message: new RegExp(`${caller}.*${name}`) })
})

test('the publisher hears of each filter, and what it publishes then is received', async (t) => {
  const [publisher, subscriber] = await feed(t)
  const events = []
  publisher.on('subscribe', (filter, { port }) => {
    events.push(['+', filter, port])
    publisher.tryPublish('state', 'snapshot')
  })
  publisher.on('unsubscribe', (filter, { port }) => events.push(['-', filter, port]))
  const subscription = await subscriber.subscribe(['state', { prefix: 'p' }])
  const { port } = publisher.stats().subscribers[0].remoteAddress
  t.is(`${(await subscription.receive()).data}`, 'snapshot')
  await subscription[Symbol.asyncDispose]()
  t.is(publisher.subscriberCount('state'), 0)
  t.deepEqual(await collect(subscription), [])
  t.is(await codeOf(subscription.receive()), 'ERR_CLOSED')
  await subscriber.subscribe(1n)
  await subscriber[Symbol.asyncDispose]()
  await until(() => events.length === 6)
  const expected = [
    ['+', 'state'],
    ['+', { prefix: 'p' }],
    ['-', 'state'],
    ['-', { prefix: 'p' }],
    ['+', 1n],
    ['-', 1n],
  ]
  t.deepEqual(
    events,
    expected.map((event) => [...event, port]),
  )
})

test('a full wait subscription slows its topics for everyone, and no other topic', async (t) => {
  const [publisher, subscriber] = await feed(t)
  const slow = await subscriber.subscribe(['a', 'c'], { queueBytes: 4 * KiB })
  const fast = record(await subscriber.subscribe(['a', 'b']))
  for (let index = 0; index < 4; index++) t.true(publisher.tryPublish('a', numbered(index, KiB)))
  t.false(publisher.tryPublish('a', numbered(99, KiB)))
  const stop = new AbortController()
  const withdrawn = [{ timeoutMs: 0 }, { timeoutMs: 10 }, { signal: stop.signal }].map((deadline) =>
    codeOf(publisher.publish('a', numbered(99), deadline)),
  )
  const waiting = [4, 5, 6, 7].map((index) =>
    publisher.publish('ac'[index % 2], numbered(index, 3 * KiB * (index - 3))),
  )
  await publisher.publish('b', numbered(50))
  stop.abort()
  t.deepEqual(await Promise.all(withdrawn), ['ETIMEDOUT', 'ETIMEDOUT', 20])
  await until(() => fast.length === 5)
  t.true(await isPending(waiting[0]))
  t.is(publisher.stats().subscribers[0].queuedBytes, 4 * KiB)
  for (let index = 0; index < 8; index++) t.is((await slow.receive()).data.readUInt32LE(), index)
  await Promise.all(waiting)
  await until(() => fast.length === 7)
  t.deepEqual(fast, [0, 1, 2, 3, 50, 4, 6])
})

test('a full drop subscription holds up nobody, and has an exact gap even if no message follows', async (t) => {
  const [publisher, subscriber] = await feed(t)
  const subscription = await subscriber.subscribe('a', { queueBytes: 2 * KiB, whenSlow: 'drop' })
  const events = record(subscription.pause())
  for (let index = 0; index < 10; index++) t.true(publisher.tryPublish('a', numbered(index, KiB)))
  t.like(publisher.stats().subscribers, [{ delivered: 2, dropped: 8 }])
  subscription.resume()
  await until(() => events.length === 3)
  t.deepEqual(events, [0, 1, { cause: 'slow', count: 8, publisher: metAt(publisher) }])
  subscription.pause()
  await publisher.publish('a', 'next')
  await publisher.publish('a', 'last')
  t.like(await subscription.receive(), { topic: 'a', gap: { cause: 'slow', count: 8 } })
  t.false('gap' in (await subscription.receive()))
  t.is(await codeOf(subscription.receive({ timeoutMs: 5 })), 'ETIMEDOUT')
})

test('a slow latest subscription skips to the newest of each topic, also at a close', async (t) => {
  const [publisher, subscriber] = await feed(t)
  const events = []
  for (const _ of ['read first', 'closed first']) {
    const subscription = await subscriber.subscribe({ prefix: '' }, { queueBytes: 2 * KiB, whenSlow: 'latest' })
    events.push([subscription.pause(), record(subscription)])
  }
  const data = Buffer.alloc(KiB)
  for (const [index, topic] of [...'aaabcbac'].entries())
    await publisher.publish(topic, data.fill(numbered(index, KiB)))
  await until(() => publisher.stats().subscribers[0].queuedBytes === 0)
  await sleep(150)
  events[0][0].resume()
  await until(() => events[0][1].includes(7))
  await publisher.close({ end: true })
  events[1][0].resume()
  await until(() => events.every(([, all]) => all.includes('close')))
  for (const [, all] of events) {
    t.deepEqual(all.slice(-4), [5, 6, 7, 'close'])
    t.is(
      all.slice(0, -4).reduce((missed, { count = 1 }) => missed + count, 0),
      5,
    )
  }
  t.true(events[1][1].slice(0, -4).every(({ cause }) => cause === 'slow'))
})

test('a wait subscription that makes no progress is dropped from, until it has caught up', async (t) => {
  const [publisher, subscriber] = await feed(t, { slowSubscriberTimeoutMs: 100 })
  const subscription = await subscriber.subscribe('a', { queueBytes: KiB })
  const warned = once(process, 'warning')
  for (let index = 0; index < 4; index++) await publisher.publish('a', numbered(index, KiB))
  t.is((await subscription.receive()).data.readUInt32LE(), 0)
  t.regex((await warned)[0].message, /missed 3 messages/)
  t.true(publisher.tryPublish('a', numbered(4, KiB)))
  t.false(publisher.tryPublish('a', numbered(5, KiB)))
  t.deepEqual((await subscription.receive()).gap, { cause: 'slow', count: 3, publisher: metAt(publisher) })
})

test('a subscriber that leaves or dies never fails a publish', async (t) => {
  const publisher = await publish(t, { slowSubscriberTimeoutMs: 0 })
  for (const leave of [
    (subscription) => subscription.close(),
    (_, subscriber) => subscriber.close(),
    () => cut(t, publisher),
  ]) {
    const subscriber = await follow(t, publisher)
    const subscription = (await subscriber.subscribe('a', { queueBytes: 1 })).on('gap', () => {})
    const publishes = Promise.all([1, 2, 3].map(() => publisher.publish('a', 'x')))
    t.true(await isPending(publishes))
    await leave(subscription, subscriber)
    await publishes
  }
})

test('publishZeroCopy resolves when its memory may be reused, whoever still holds a copy', async (t) => {
  const [publisher, subscriber] = await feed(t)
  const waits = await subscriber.subscribe('a')
  const keeps = await subscriber.subscribe('a', { whenSlow: 'latest', queueBytes: 1 })
  const region = managerOf(t).allocate(3 * MiB)
  const reading = collect(waits)
  for (const seed of [1, 2]) {
    await publisher.publishZeroCopy('a', [Buffer.of(seed), region.data.fill(pattern(3 * MiB, seed))])
    region.data.fill(0)
  }
  await publisher.close({ end: true })
  const seedsOf = (all) => all.map(({ data }) => data[0] * data.subarray(1).equals(pattern(3 * MiB, data[0])))
  t.deepEqual(seedsOf(await reading), [1, 2])
  t.is(seedsOf(await collect(keeps)).at(-1), 2)
})

test('a message past a subscriber’s maxMessageSize is a gap for it alone', async (t) => {
  const [publisher, small] = await feed(t, {}, { maxMessageSize: 100 })
  const events = [record(await small.subscribe('a')), record(await (await follow(t, publisher)).subscribe('a'))]
  for (const size of [100, 101, 4]) await publisher.publish('a', numbered(size, size))
  await until(() => events.flat().length === 6)
  t.deepEqual(events, [
    [100, { cause: 'too-large', count: 1, publisher: metAt(publisher) }, 4],
    [100, 101, 4],
  ])
})

test('a subscriber redials a lost or restarted publisher and subscribes again, until the feed ends', async (t) => {
  const [first, subscriber] = await feed(t)
  const changes = []
  for (const name of ['connect', 'disconnect']) subscriber.on(name, () => changes.push(name))
  const events = record(await subscriber.subscribe('a'))
  cut(t, first)
  await once(first, 'subscribe')
  await first.publish('a', numbered(1))
  await first.close()
  await until(() => changes.length === 3)
  t.is(await codeOf(subscriber.subscribe('b', { timeoutMs: 10 })), 'ETIMEDOUT')
  const later = subscriber.subscribe('c', { timeoutMs: Infinity })
  const second = await publish(t, {}, samePort(first))
  await later
  t.deepEqual(
    [...'abc'].map((topic) => second.subscriberCount(topic)),
    [1, 0, 1],
  )
  await second.publish('a', numbered(2))
  await second.close({ end: true })
  await until(() => events.includes('close'))
  const gap = { cause: 'disconnected', publisher: metAt(first) }
  t.deepEqual(events, [gap, 1, gap, 2, 'close'])
  const third = await publish(t, {}, samePort(first))
  await sleep(100)
  t.deepEqual(third.stats().subscribers, [])
  t.deepEqual(changes, ['disconnect', 'connect', 'disconnect', 'connect', 'disconnect'])
  t.is(await codeOf(subscriber.subscribe('a')), 'ERR_CLOSED')
})

test('close delivers what was published, waiting publishes too, or rejects at its deadline', async (t) => {
  const [publisher, subscriber] = await feed(t)
  const subscription = await subscriber.subscribe('a', { queueBytes: 4 * KiB })
  for (let index = 0; index < 100; index++) publisher.publish('a', numbered(index, KiB))
  const closing = publisher.close({ end: true })
  t.throws(() => publisher.tryPublish('a', 'late'), { code: 'ERR_CLOSED' })
  t.deepEqual(
    (await collect(subscription)).map(({ data }) => data.readUInt32LE()),
    [...Array(100).keys()],
  )
  await closing

  const [stuck, idle] = await feed(t)
  await idle.subscribe('a', { queueBytes: 1 })
  const publishes = [1, 2, 3].map(() => codeOf(stuck.publish('a', 'x')))
  t.is(await codeOf(stuck.close({ timeoutMs: 20 })), 'ETIMEDOUT')
  t.deepEqual(await Promise.all(publishes), ['resolved', 'ERR_CLOSED', 'ERR_CLOSED'])
})

test('pause, break and close stop delivery at once, and only close drops what is unread', async (t) => {
  const [publisher, subscriber] = await feed(t)
  const subscription = await subscriber.subscribe('a')
  for (let index = 0; index < 10; index++) publisher.tryPublish('a', numbered(index))
  for await (const { data } of subscription) if (data.readUInt32LE() === 2) break
  const events = record(subscription)
  subscription.on('message', (data) => (data.readUInt32LE() === 4 ? subscription.pause() : undefined))
  subscription.on('message', (data) => (data.readUInt32LE() === 6 ? subscription.close() : undefined))
  await until(() => events.length > 0)
  await sleep(20)
  t.deepEqual(events, [3, 4])
  await once(subscription.resume(), 'close')
  t.deepEqual(events, [3, 4, 5, 6, 'close'])
})

test('a bad topic or message throws even in a burst that is due to be refused', async (t) => {
  const [publisher] = await feed(t)
  for (const [topic, data] of [
    [1, Buffer.of(1)],
    ['a', 1],
  ]) {
    await sleep(10)
    for (const end = performance.now() + 300; performance.now() < end; )
      t.throws(() => publisher.tryPublish(topic, data), { instanceOf: TypeError })
  }
})
