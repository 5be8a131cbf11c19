// Retained messages, and subscribers with several publishers.
import { once } from 'node:events'
import test from 'ava'
import { Subscriber } from 'weftnet'
import { codeOf, isPending, MiB, numbered, pattern, sleep, until } from '../helpers/fabric.mjs'
import { collect, cut, feed, follow, managerOf, metAt, publish, samePort } from '../helpers/patterns.mjs'

const retain = { retain: true }
const texts = (publications) => publications.map(({ topic, data }) => `${topic}=${data}`)
const followAll = (t, publishers) => Subscriber.connect({ publishers }, { manager: managerOf(t) })

async function feeds(t, count) {
  const publishers = await Promise.all(Array.from({ length: count }, () => publish(t)))
  return [
    publishers,
    await followAll(
      t,
      publishers.map(({ address }) => address),
    ),
  ]
}

test('a topic’s last retained message goes to each later subscription, first and once', async (t) => {
  const [publisher, subscriber] = await feed(t)
  const early = await subscriber.subscribe('a')
  const scratch = Buffer.from('2')
  await publisher.publish('a', '1', retain)
  await publisher.publish(
    7n,
    ['x', 'y'].map((part) => Buffer.from(part)),
    retain,
  )
  await publisher.publish('a', scratch, retain)
  scratch.fill('!')
  await publisher.publish('a', 'passing')
  await publisher.publish('ab', '', retain)
  await publisher.publish('gone', '1', retain)
  publisher.forget('gone')
  const late = [
    await subscriber.subscribe(['a', 7n, 'gone']),
    await subscriber.subscribe(['a', { prefix: '' }, { prefix: 'a' }]),
  ]
  await publisher.publish('a', 'live')
  await publisher.close({ end: true })
  t.deepEqual(texts(await collect(early)), ['a=1', 'a=2', 'a=passing', 'a=live'])
  t.deepEqual(texts(await collect(late[0])), ['7=xy', 'a=2', 'a=live'])
  t.deepEqual(texts(await collect(late[1])), ['a=2', 'ab=', 'a=live'])
  t.throws(() => publisher.forget(1), { name: 'TypeError' })
})

test('a subscription that redials gets the retained message again, after its gap', async (t) => {
  const [publisher, subscriber] = await feed(t)
  await publisher.publish('config', 'v1', retain)
  const subscription = (await subscriber.subscribe('config')).on('gap', () => {})
  t.is((await subscription.receive()).gap, undefined)
  cut(t, publisher)
  const { data, gap } = await subscription.receive()
  t.deepEqual([`${data}`, gap], ['v1', { cause: 'disconnected', publisher: metAt(publisher) }])
})

for (const whenSlow of ['wait', 'drop', 'latest']) {
  test(`retained messages that are far larger than a ${whenSlow} queue all arrive, in order`, async (t) => {
    const [publisher, subscriber] = await feed(t)
    const sizes = Array.from({ length: 40 }, (_, index) => (index % 10 === 0 ? 3 * MiB : 700))
    for (const [index, size] of sizes.entries()) await publisher.publish(`t${index}`, pattern(size, index), retain)
    for (let round = 0; round < 2; round++) {
      const subscription = (await subscriber.subscribe({ prefix: 't' }, { whenSlow, queueBytes: 1000 })).on(
        'gap',
        t.fail,
      )
      for (const [index, size] of sizes.entries())
        t.true((await subscription.receive()).data.equals(pattern(size, index)))
    }
  })
}

test('a publish waits behind a subscription’s retained messages, and a close delivers those that had no room', async (t) => {
  const [publisher, subscriber] = await feed(t)
  for (const topic of ['a', 'b', 'c']) await publisher.publish(topic, pattern(700), retain)
  const options = { queueBytes: 1000 }
  const reading = await subscriber.subscribe(['a', 'b', 'c', 'live'], options)
  const idle = (await subscriber.subscribe(['a', 'b', 'c'], options)).on('gap', t.fail)
  const published = publisher.publish('live', 'x', retain)
  publisher.forget('live')
  t.true(await isPending(published))
  const read = collect(reading)
  await published
  const late = await subscriber.subscribe('live')
  await publisher.close({ end: true })
  const topics = async (reads) => (await reads).map(({ topic }) => topic).join()
  t.deepEqual([await topics(read), await topics(collect(idle)), await collect(late)], ['a,b,c,live', 'a,b,c', []])
})

test('a retained message past a subscriber’s maxMessageSize is a gap', async (t) => {
  const [publisher, subscriber] = await feed(t, {}, { maxMessageSize: 100 })
  await publisher.publish('a', pattern(101), retain)
  t.like((await once(await subscriber.subscribe('a'), 'gap'))[0], { cause: 'too-large', count: 1 })
})

test('retained messages have a bound in bytes and in topics, past which nothing is published', async (t) => {
  const [publisher, subscriber] = await feed(t)
  const [subscription, large] = [await subscriber.subscribe('more'), Buffer.alloc(64 * MiB)]
  for (const topic of ['a', 'b', 'c', 'd', 'd']) await publisher.publish(topic, large, retain)
  await t.throwsAsync(publisher.publish('more', 'refused', retain), { code: 'ENOMEM', message: /268435456 bytes/ })
  publisher.forget('a')
  await publisher.publish('more', 'taken', retain)
  t.is(`${(await subscription.receive()).data}`, 'taken')
  for (let id = 4n; id < 65_536n; id++) await publisher.publish(id, '', retain)
  await t.throwsAsync(publisher.publish(0n, '', retain), { code: 'ENOMEM', message: /65536 topics/ })
  await publisher.publish(4n, 'replaced', retain)
})

test('a subscription covers every publisher, keeps the order of each, and ends when all have ended', async (t) => {
  const [publishers, subscriber] = await feeds(t, 3)
  const subscription = await subscriber.subscribe('a', { queueBytes: 5000 })
  t.deepEqual(
    publishers.map((publisher) => publisher.subscriberCount('a')),
    [1, 1, 1],
  )
  const seen = new Map(publishers.map(({ address }) => [address.port, []]))
  subscription.on('message', (data, _, { port }) => seen.get(port).push(data.readUInt32LE())).on('gap', t.fail)
  const closed = once(subscription, 'close')
  const run = async (publisher) => {
    for (let index = 0; index < 500; index++) await publisher.publish('a', numbered(index))
  }
  await Promise.all(publishers.map(run))
  for (const publisher of publishers.slice(1)) await publisher.close({ end: true })
  await sleep(100)
  t.true(await isPending(closed))
  await publishers[0].close({ end: true })
  await closed
  t.deepEqual([...seen.values()], Array(3).fill([...Array(500).keys()]))
})

test('a busy publisher starves no other, and latest keeps each publisher’s newest', async (t) => {
  const [[busy, quiet], subscriber] = await feeds(t, 2)
  const [all, latest] = [await subscriber.subscribe('a'), await subscriber.subscribe('a', { whenSlow: 'latest' })]
  await quiet.publish('a', numbered(9999))
  for (let index = 0; index < 5000; index++) await busy.publish('a', numbered(index))
  await quiet.publish('a', numbered(10_000))
  await Promise.all([busy.close({ end: true }), quiet.close({ end: true })])
  await sleep(150)
  const firstFour = (await collect(all)).slice(0, 4).filter(({ publisher }) => publisher.port === quiet.address.port)
  t.is(firstFour.length, 2)
  t.deepEqual((await collect(latest)).map(({ data }) => data.readUInt32LE()).sort(), [10_000, 4999])
})

test('connect resolves with one publisher, a lost one is a gap that names it, and one that comes later is covered', async (t) => {
  const [up, down] = [await publish(t), await publish(t)]
  await down.close()
  t.is(await codeOf(followAll(t, [down.address])), 'ECONNREFUSED')
  const subscriber = await followAll(t, [down.address, up.address])
  const [subscription, gaps] = [await subscriber.subscribe('a'), []]
  subscription.on('gap', (gap) => gaps.push(gap))
  const back = await publish(t, {}, samePort(down))
  t.deepEqual(await once(subscriber, 'connect'), [metAt(back)])
  await until(() => back.subscriberCount('a') === 1)
  await up.close()
  await until(() => gaps.length === 1)
  await back.publish('a', 'x')
  t.deepEqual(await subscription.receive(), { topic: 'a', data: Buffer.from('x'), publisher: metAt(back) })
  t.deepEqual(gaps, [{ cause: 'disconnected', publisher: metAt(up) }])
})

test('setPublishers keeps what has arrived, and tells of a gap only when a publisher that was left out is back', async (t) => {
  const [[first], subscriber] = await feeds(t, 1)
  const [second, gaps] = [await publish(t), []]
  const subscription = (await subscriber.subscribe('a')).on('gap', (gap) => gaps.push(gap))
  await first.publish('a', 'arrived')
  await subscriber.subscribe('after it')
  await second.publish('a', 'retained', retain)
  subscriber.setPublishers([second.address])
  await until(() => first.stats().subscribers.length === 0)
  t.deepEqual(
    [texts([await subscription.receive(), await subscription.receive()]), gaps],
    [['a=arrived', 'a=retained'], []],
  )
  subscriber.setPublishers([`localhost:${second.address.port}`])
  t.deepEqual(texts([await subscription.receive()]), ['a=retained'])
  subscriber.setPublishers([first.address, `localhost:${second.address.port}`])
  await until(() => gaps.length > 1)
  t.deepEqual(
    gaps,
    [second, first].map((publisher) => ({ cause: 'disconnected', publisher: metAt(publisher) })),
  )
})

test('the feed is over when the last publisher that has not ended it is left out', async (t) => {
  const [[ending, staying], subscriber] = await feeds(t, 2)
  const reads = collect(await subscriber.subscribe('a'))
  await Promise.all([ending.close({ end: true }), once(subscriber, 'disconnect')])
  t.is(staying.subscriberCount('a'), 1)
  subscriber.setPublishers([ending.address])
  t.deepEqual(await reads, [])
})

test('two addresses of one publisher bring each message once', async (t) => {
  const publisher = await publish(t, {}, ['tcp://127.0.0.1:0', 'tcp://127.0.0.2:0'])
  const subscription = await (await followAll(t, publisher.addresses)).subscribe('a')
  await (await follow(t, publisher)).close()
  await publisher.publish('a', 'once')
  await publisher.close({ end: true })
  t.deepEqual(texts(await collect(subscription)), ['a=once'])
})

test('any number of wait subscriptions that are behind lose no retained message', async (t) => {
  const [publisher, subscriber] = await feed(t)
  for (let index = 0; index < 60_000; index++) await publisher.publish(`t${index}`, '', retain)
  const subscriptions = await Promise.all(
    Array.from({ length: 6 }, () => subscriber.subscribe({ prefix: 't' }, { queueBytes: 64_000 })),
  )
  let count = 0
  for (const subscription of subscriptions) subscription.on('gap', t.fail).on('message', () => count++)
  await until(() => count === 360_000)
  t.is(publisher.stats().subscribers[0].dropped, 0)
})

for (const [whenSlow, expected] of [
  ['drop', 'a=1,b=1,c=1'],
  ['latest', 'a=1,c=1,b=2'],
]) {
  test(`a ${whenSlow} subscription that is behind gets its retained messages before any later one`, async (t) => {
    const [publisher, subscriber] = await feed(t)
    for (const topic of ['a', 'b', 'c']) await publisher.publish(topic, '1', retain)
    publisher.once('subscribe', () => publisher.publish('b', '2', retain))
    const subscription = await subscriber.subscribe({ prefix: '' }, { whenSlow, queueBytes: 64 })
    t.is(`${texts(await Promise.all([1, 2, 3].map(() => subscription.receive())))}`, expected)
    t.is(publisher.stats().subscribers[0].dropped, 1)
  })
}
