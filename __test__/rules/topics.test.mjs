// The rules of topics, from seeds: 200 topics, and subscribers that come, go, stall and die.
import assert from 'node:assert/strict'
import test from 'ava'
import { Body } from '../../dist/channels/body.js'
import { u64 } from '../../dist/channels/wire.js'
import { Dispatcher } from '../../dist/topics/dispatcher.js'
import { PublisherSession } from '../../dist/topics/publisher-session.js'
import { SubscriptionQueue } from '../../dist/topics/subscription-queue.js'
import { SubscriptionTable } from '../../dist/topics/subscription-table.js'
import { TopicKind } from '../../dist/topics/wire.js'
import { numbered } from '../helpers/fabric.mjs'
import { SEEDS, World } from '../helpers/simulation.mjs'

const TOPICS = Array.from({ length: 200 }, (_, index) => (index % 4 === 0 ? BigInt(index) << 56n : `t${index}`))
const MAX_BYTES = 1 << 20
const never = () => {}
const OBSERVER = { handleFilters: never, handleLongHold: never, handleGivenUp: never }
const matches = (filters, topic) =>
  filters.some((filter) => filter === topic || (typeof topic === 'string' && topic.startsWith(filter.prefix)))

class Feed {
  /** The topic and number of each message, in the order in which the publisher took them. */
  taken = []
  sessions = new Set()

  constructor(world, slowTimeoutMs) {
    this.world = world
    this.dispatcher = new Dispatcher({ host: 'simulated', port: 0 }, world.clock, slowTimeoutMs, world.stager)
  }

  async publish(topic, number, size, mayWithdraw = false) {
    const data = numbered(number, size)
    const body = Body.borrowing([data], this.world.stager)
    const take = () => {
      this.taken.push({ topic, number, size })
      data.fill(0)
    }
    if (this.dispatcher.tryPublishSmall(topic, data) || this.dispatcher.tryPublish(topic, body)) return take()
    await new Promise((resolve) => {
      const withdraw = this.dispatcher.wait(topic, body, () => resolve(take()))
      if (mayWithdraw) this.world.clock.after(1, () => resolve(withdraw()))
    })
  }

  /** Returns a subscriber that redials. */
  addSubscriber(observer = OBSERVER) {
    const subscriber = { table: new SubscriptionTable() }
    const connect = () => {
      const handleRetired = (error, hasFeedEnded) => {
        if (hasFeedEnded) subscriber.table.end()
        else if (error) this.world.clock.after(3, connect)
      }
      const [, session] = this.world.connect(
        (link) => subscriber.table.addSession(link, this, MAX_BYTES, { handleReady: never, handleRetired }),
        (link) => new PublisherSession(link, this.dispatcher, observer),
      )
      subscriber.link = session.multiplexer.link
      this.sessions.add(session)
    }
    connect()
    return subscriber
  }

  subscribe({ table }, terms) {
    const { world, taken } = this
    const log = { terms, events: [], from: undefined, hasLeft: false, hasEnded: false }
    const consumer = {
      isFlowing: false,
      handleMessage: (data, topic) => log.events.push({ topic, number: data.readUInt32LE() }),
      handleGap: (gap) => log.events.push(gap),
      handleEnd: () => Object.assign(log, { hasEnded: true }),
      isOverdue: () => world.random(20) === 0,
      dispatchSoon: () => world.clock.after(0, () => queue.dispatch()),
    }
    const queue = new SubscriptionQueue(terms, consumer, world.clock)
    table.add(queue, () => Object.assign(log, { from: taken.length }))
    log.flow = (isFlowing) => {
      consumer.isFlowing = isFlowing
      consumer.dispatchSoon()
    }
    log.readOne = () =>
      queue.read((publication) => publication && consumer.handleMessage(publication.data, publication.topic))
    /** Takes `msEach()` over every message, until the end. */
    log.readSteadily = async (msEach) => {
      for (;;) {
        const publication = await new Promise((resolve) => queue.read(resolve))
        if (!publication) return
        consumer.handleMessage(publication.data, publication.topic)
        await world.sleep(msEach())
      }
    }
    log.leave = () => {
      if (!log.hasLeft) table.remove(queue)
      log.hasLeft = true
    }
    return log
  }
}

/** Between any two messages, and at both ends, what is missing must be what the gaps there say. */
function check({ terms, events, from, hasLeft, hasEnded }, taken) {
  assert(hasEnded, 'a subscription never ended')
  const offered = taken.filter(({ topic }) => matches(terms.filters, topic))
  const offeredBefore = taken.slice(0, from).filter(({ topic }) => matches(terms.filters, topic)).length
  const places = new Map(offered.map(({ number }, index) => [number, index]))
  let [last, missed, isExact] = [undefined, 0, true]
  const arrive = (index) => {
    if (last === undefined) assert(!isExact || index - missed <= offeredBefore, 'its first messages are missing')
    else if (isExact) assert.equal(index - last - 1, missed)
    else assert(index - last - 1 >= missed)
    ;[last, missed, isExact] = [index, 0, true]
  }
  for (const event of events) {
    if (event.count !== undefined) missed += event.count
    else if (event.cause === 'disconnected') isExact = false
    else {
      assert.equal(offered[places.get(event.number)].topic, event.topic)
      arrive(places.get(event.number))
    }
  }
  if (hasLeft) return
  arrive(offered.length)
  if (events.some(({ cause }) => cause === 'disconnected') || from === undefined) return
  const since = offered.slice(offeredBefore)
  const tooLarge = events.reduce((sum, { cause, count }) => (cause === 'too-large' ? sum + count : sum), 0)
  assert(tooLarge >= since.filter(({ size }) => size > MAX_BYTES).length)
  assert(tooLarge <= offered.filter(({ size }) => size > MAX_BYTES).length)
  if (terms.policy !== 'latest') return
  const lastShown = new Map(events.map(({ topic, number }) => [topic, number]))
  const newest = new Map(since.filter(({ size }) => size <= MAX_BYTES).map(({ topic, number }) => [topic, number]))
  for (const [topic, number] of newest)
    assert.equal(lastShown.get(topic), number, `it did not end on the newest of ${topic}`)
}

async function simulate(seed) {
  const world = new World(seed)
  const timesOut = seed % 2 === 0
  const feed = new Feed(world, timesOut ? 15 : Infinity)
  const subscribers = Array.from({ length: 4 }, () => feed.addSubscriber())
  const logs = []
  const filter = () => (world.random(3) ? world.pick(TOPICS) : { prefix: world.pick(['', 't1', 't12', 'x']) })
  const subscribe = () => {
    const [policy, window] = [world.pick(['wait', 'drop', 'latest']), world.pick([1, 500, 5000, 1 << 20])]
    logs.push(feed.subscribe(world.pick(subscribers), { filters: [filter(), filter(), filter()], policy, window }))
  }
  const publishes = []
  const publish = () => {
    const size = world.random(100) === 0 ? world.pick([300_000, 2 << 20]) : world.pick([4, 100, 900])
    publishes.push(
      feed.publish(TOPICS[world.random(world.pick([8, 200]))], publishes.length, size, world.random(10) === 0),
    )
  }
  const ACTIONS = [
    [600, publish],
    [12, subscribe],
    [40, () => world.pick(logs).flow(world.random(2) === 0)],
    [100, () => world.pick(logs).readOne()],
    [3, () => world.pick(logs).leave()],
    [3, () => world.pick(subscribers).link.destroy(new Error('cut'))],
    [2, () => world.pick(subscribers).link.interrupt(30)],
    [2, () => Object.assign(world.pick(subscribers).link, { msPerPage: 5 })],
    [1, () => world.pause(world.pick([1, 150]))],
  ]
  subscribe()
  for (const [times, action] of ACTIONS)
    for (let count = 0; count < times; count++) world.clock.after(world.random(100), action)
  await world.run(5000)
  // Without a timeout, what waits must go as soon as the wait subscriptions alone are read.
  for (const log of logs) if (!timesOut && log.terms.policy === 'wait') log.flow(true)
  await world.run()
  assert.equal(await Promise.race([Promise.all(publishes).then(() => 'gone'), new Promise(setImmediate)]), 'gone')
  for (const session of feed.sessions) session.finish(true)
  await world.run()
  for (const log of logs) log.flow(true)
  await world.run()

  assert.deepEqual(world.violations, [])
  for (const topic of TOPICS) {
    const numbers = feed.taken.filter((message) => message.topic === topic).map(({ number }) => number)
    assert.deepEqual(
      numbers,
      numbers.toSorted((a, b) => a - b),
    )
    assert.equal(feed.dispatcher.subscriberCount(topic), 0)
  }
  for (const log of logs) check(log, feed.taken)
  return logs.flatMap(({ events }) => events.map(({ cause }) => cause ?? 'message'))
}

async function eachSeed(run) {
  const results = []
  for (let seed = 1; seed <= SEEDS; seed++)
    results.push(await run(seed).catch((cause) => Promise.reject(new Error(`seed ${seed}: ${cause.stack}`))))
  return results
}

test('each subscription gets every message or an exact gap, and every publish goes in its topic’s order', async (t) => {
  const kinds = new Set()
  for (const kind of (await eachSeed(simulate)).flat()) kinds.add(kind)
  t.deepEqual([...kinds].sort(), ['disconnected', 'message', 'slow', 'too-large'])
})

/** Each hindrance alone lasts longer than the timeout, if there is one, and none of them may count towards it. */
async function record(seed) {
  const world = new World(seed)
  const slowTimeoutMs = world.pick([40, 40, Infinity])
  const feed = new Feed(world, slowTimeoutMs)
  const subscriber = feed.addSubscriber()
  const hindrance = world.pick(['slowLink', 'outage', 'pause', 'busy'])
  const isBusy = hindrance === 'busy'
  const log = feed.subscribe(subscriber, { filters: ['a'], policy: 'wait', window: isBusy ? 20_000 : 1000 })
  await world.run()
  const { link } = subscriber
  const HINDRANCES = {
    slowLink: () => Object.assign(link, { msPerPage: 25 }),
    outage: () => link.interrupt(20_000),
    pause: () => world.pause(20_000),
    // The reader's thread is busy with its queue, and reads nothing from the link.
    busy() {
      link.isFrozen = true
      world.clock.after(100, () => Object.assign(link, { isFrozen: false }))
    },
  }
  world.clock.after(isBusy ? 4 : world.random(300), HINDRANCES[hindrance])
  const longPause = () => (slowTimeoutMs === Infinity && world.random(100) === 0 ? 60_000 : 0)
  log.readSteadily(() => 2 + longPause())
  const publishing = async () => {
    for (let number = 0; number < 600; number++)
      await feed.publish('a', number, !isBusy && world.random(40) === 0 ? MAX_BYTES : 64)
    for (const session of feed.sessions) session.finish(true)
  }
  publishing()
  await world.run()
  assert.deepEqual(world.violations, [])
  assert.deepEqual(
    log.events.map(({ number, cause }) => cause ?? number),
    [...Array(600).keys()],
  )
  assert(log.hasEnded)
}

test('a steady reader loses nothing to a slow link, a pause, an outage or messages larger than its queue', async (t) => {
  await t.notThrowsAsync(eachSeed(record))
})

/** Cameras publish a frame each for every tick, faster than the reader or its link takes them. */
async function watchCameras(seed) {
  const world = new World(seed)
  const [cameras, policy, ticks] = [world.pick([1, 8, 30]), world.pick(['latest', 'drop']), 120]
  const window = world.pick([500, 4000, 1 << 20])
  const feed = new Feed(world, Infinity)
  const subscriber = feed.addSubscriber()
  const log = feed.subscribe(subscriber, { filters: [{ prefix: '' }], policy, window })
  await world.run()
  subscriber.link.msPerPage = world.pick([0, 0, 2000])
  const lags = []
  log.readSteadily(() => {
    if (feed.taken.length < ticks * cameras) lags.push((feed.taken.length - log.events.at(-1).number) / cameras)
    return 40
  })
  for (let tick = 0; tick < ticks; tick++) {
    // The last camera's frames are larger than the two small queues.
    for (let camera = 0; camera < cameras; camera++)
      feed.publish(`camera${camera}`, tick * cameras + camera, camera === cameras - 1 ? 5000 : 1000)
    world.sleep(25)
    await world.run(25)
  }
  const shown = new Set(log.events.map(({ topic }) => topic))
  for (const session of feed.sessions) session.finish(true)
  await world.run()
  check(log, feed.taken)
  shown.delete(undefined)
  assert.equal(shown.size, cameras, `${policy}: a camera was never shown`)
  if (policy === 'latest' && subscriber.link.msPerPage === 0)
    assert(Math.max(...lags) < 6 + (cameras * 40) / 25, `a frame was ${Math.max(...lags)} ticks old`)
}

test('a slow latest or drop reader is shown every topic, and latest is fresh and ends on the newest', async (t) => {
  await t.notThrowsAsync(eachSeed(watchCameras))
})

test('a subscriber that holds up a publish or a close is reported once, and waited for only if it asked', async (t) => {
  for (const [policy, slowTimeoutMs, expected] of [
    ['wait', Infinity, [['held', 10]]],
    [
      'wait',
      30_000,
      [
        ['held', 10],
        ['given up', 30],
      ],
    ],
    ['drop', Infinity, [['given up', 10]]],
  ]) {
    const [world, events] = [new World(1), []]
    const note = (what) => () => events.push([what, Math.floor(world.clock.now() / 1000)])
    const feed = new Feed(world, slowTimeoutMs)
    const subscriber = feed.addSubscriber({
      ...OBSERVER,
      handleLongHold: note('held'),
      handleGivenUp: note('given up'),
    })
    feed.subscribe(subscriber, { filters: ['a'], policy, window: 1 << 20 })
    await world.run()
    subscriber.link.isFrozen = true
    feed.publish('a', 0, 64)
    for (const session of feed.sessions) session.finish(true)
    await world.run(100_000)
    t.deepEqual(events, expected)
  }
})

test('a full subscriber is reported only while it holds up a publish', async (t) => {
  const [world, warnings] = [new World(1), []]
  const feed = new Feed(world, Infinity)
  const subscriber = feed.addSubscriber({ ...OBSERVER, handleLongHold: () => warnings.push(world.clock.now()) })
  feed.subscribe(subscriber, { filters: ['a'], policy: 'wait', window: 64 })
  await world.run()
  for (const expected of [0, 1, 1]) {
    while (feed.dispatcher.tryPublish('a', new Body([Buffer.alloc(64)])));
    await world.run(20_000)
    t.is(warnings.length, expected)
  }
})

test('the latest is sent when the subscription that backed up its link ends', async (t) => {
  const world = new World(1)
  const feed = new Feed(world, Infinity)
  const subscriber = feed.addSubscriber()
  feed.subscribe(subscriber, { filters: ['camera'], policy: 'latest', window: 64 })
  feed.subscribe(subscriber, { filters: ['bulk'], policy: 'wait', window: 2 ** 30 })
  await world.run()
  for (const number of [0, 1]) feed.publish('camera', number, 64)
  // One message may pass the bound on what is queued, as the subscriber could have asked for one so large.
  const [session] = feed.sessions
  session.multiplexer.outbox.send(TopicKind.Message, 0, 2, new Body([Buffer.alloc(80 << 20)]))
  subscriber.link.isFrozen = true
  session.handleFrame(TopicKind.Credit, 0, 1, Buffer.concat([u64(64), u64(0)]))
  t.is(session.delivered, 1)
  session.handleFrame(TopicKind.Unsubscribe, 0, 2, Buffer.alloc(0))
  await world.run(1)
  t.is(session.delivered, 2)
})

test('topics keep their names when there are more than ids', async (t) => {
  const world = new World(1)
  const feed = new Feed(world, Infinity)
  const log = feed.subscribe(feed.addSubscriber(), { filters: ['a', 5n, 70_000n], policy: 'wait', window: 1 << 20 })
  log.flow(true)
  await world.run()
  for (let id = 0; id < 140_000; id++) feed.publish(id % 30_000 === 0 ? 'a' : BigInt(id), id, 4)
  await world.run()
  t.deepEqual(
    log.events,
    feed.taken.filter(({ topic }) => matches(log.terms.filters, topic)).map(({ topic, number }) => ({ topic, number })),
  )
  t.is(log.events.length, 7)
})

test('a subscriber that takes nothing has 64 MiB queued, and its wait subscriptions still lose nothing', async (t) => {
  const world = new World(1)
  const feed = new Feed(world, Infinity)
  const subscriber = feed.addSubscriber()
  const logs = [1, 2, 3].map(() => feed.subscribe(subscriber, { filters: ['a'], policy: 'wait', window: 2 ** 30 }))
  await world.run()
  const body = new Body([Buffer.alloc(1 << 20)])
  let count = 0
  while (feed.dispatcher.tryPublish('a', body)) count++
  t.is(count, 22)
  for (const log of logs) log.flow(true)
  await world.run()
  t.deepEqual(
    logs.map(({ events }) => events.filter(({ topic }) => topic).length),
    [22, 22, 22],
  )
})
