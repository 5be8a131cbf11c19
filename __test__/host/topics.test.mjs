// Topics between processes: subscribers that come, go, stall and die, and many of them.
import test from 'ava'
import { child } from '../helpers/child.mjs'
import { MiB, seeded, sleep, until } from '../helpers/fabric.mjs'
import { manyTopics } from '../helpers/many-topics.mjs'
import { dial, feed, managerOf, publish } from '../helpers/patterns.mjs'

/** Numbers its messages across 200 topics, without a pause, until it is told to end. */
async function publishing({ Publisher, RpcServer, freePort, tell }) {
  const publisher = await Publisher.listen(freePort, { slowSubscriberTimeoutMs: 200 })
  let [count, isEnding] = [0, false]
  const control = await RpcServer.listen(freePort, {
    memoryMiB() {
      globalThis.gc()
      const { heapUsed, arrayBuffers } = process.memoryUsage()
      return (heapUsed + arrayBuffers) / 2 ** 20
    },
    end() {
      isEnding = true
    },
  })
  await tell([publisher.address, control.address])
  for (const data = Buffer.alloc(500); !isEnding; count++) {
    data.writeUInt32LE(count)
    await publisher.publish(`t.${count % 200}`, data)
  }
  await publisher.close({ end: true })
  await tell(count)
}

/** Subscribes, stalls and leaves at random, and throws if a message is missing that no gap has counted. */
async function subscribing({ Subscriber, seeded, sleep, tell }, { address, seed }) {
  const [subscriber, random] = [await Subscriber.connect(address), seeded(seed)]
  const totals = { received: 0, missed: 0 }
  const read = async (whenSlow, stays) => {
    const subscription = await subscriber.subscribe({ prefix: 't.' }, { whenSlow, queueBytes: 256 << 10 })
    let next
    subscription.on('gap', ({ count }) => {
      next += count
      totals.missed += count
    })
    for await (const { topic, data } of subscription) {
      const number = data.readUInt32LE()
      if (topic !== `t.${number % 200}` || number !== (next || number)) throw new Error(`${number} came, not ${next}`)
      next = number + 1
      totals.received++
      if (random(10_000) === 0) await sleep(random(3) * 150)
      if (!stays && random(5000) === 0) return subscription.close().then(() => 'left')
    }
    return next
  }
  const comeAndGo = async () => {
    while ((await read(['wait', 'drop', 'latest'][random(3)], false).catch(rethrowUnlessOver)) === 'left');
  }
  const rethrowUnlessOver = (error) => (error.code === 'ERR_CLOSED' ? undefined : Promise.reject(error))
  const reading = Promise.all([read(['wait', 'drop', 'latest'][seed % 3], true), comeAndGo()])
  await tell()
  const [accountedFor] = await reading
  await tell({ accountedFor, ...totals })
}

test('subscribers that come, go, stall and die each get every message or an exact gap, and memory stays flat', async (t) => {
  const publisher = child(t, publishing, null, { flags: ['--expose-gc'] })
  const [address, controlAddress] = await publisher.next()
  const [control, random] = [await dial(t, controlAddress), seeded(1)]
  const start = async (seed) => {
    const running = child(t, subscribing, { address, seed })
    await running.next()
    return running
  }
  const stayers = await Promise.all([0, 1, 2].map(start))
  const memory = []
  for (let round = 0; round < Number(process.env.WEFTNET_FAULTS ?? 4); round++) {
    const [victim, frozen] = [await start(round), stayers[random(3)]]
    await frozen.stop()
    await sleep(300)
    victim.kill('SIGKILL')
    frozen.kill('SIGCONT')
    await sleep(200)
    memory.push(Math.round(await control.call('memoryMiB')))
  }
  await control.call('end')
  const [published, ...reports] = await Promise.all([publisher, ...stayers].map((running) => running.next()))
  t.log({ published, memory: `${memory}`, reports: JSON.stringify(reports) })
  t.deepEqual(
    reports.map(({ accountedFor }) => accountedFor),
    [published, published, published],
  )
  t.true(reports.every(({ received }) => received > 0) && reports.some(({ missed }) => missed > 0))
  t.true(Math.max(...memory) < 40)
})

test('10,000 topics and 500 subscribers cost memory in proportion', async (t) => {
  const few = await manyTopics(t, { topics: 2000, subscribers: 100 })
  const many = await manyTopics(t, { topics: 10_000, subscribers: 500 })
  t.log({ few, many })
  t.deepEqual([few.received, many.received], [80_000, 400_000])
  t.true(many.heapMiB < 6 * few.heapMiB)
})

test('an awaited loop of publishes that never has to wait lets timers fire', async (t) => {
  const program = async ({ Publisher, freePort, allocate, tell }) => {
    const [publisher, { data }] = [await Publisher.listen(freePort), allocate(8)]
    for (const method of ['publish', 'publishZeroCopy']) {
      const signal = AbortSignal.timeout(10)
      while (!signal.aborted) await publisher[method]('a', data)
    }
    await tell('fired')
  }
  t.is(await child(t, program).next(), 'fired')
})

test('a large queue fills while nobody reads it', async (t) => {
  const [publisher, subscriber] = await feed(t, { slowSubscriberTimeoutMs: 0 })
  await subscriber.subscribe('a', { queueBytes: 512 * MiB })
  const data = Buffer.alloc(MiB)
  await Promise.all(Array.from({ length: 100 }, () => publisher.publish('a', data)))
  t.like(publisher.stats().subscribers, [{ delivered: 100, dropped: 0 }])
})

test('a subscriber that is stopped does not hold up a zero-copy publish', async (t) => {
  const publisher = await publish(t, { slowSubscriberTimeoutMs: 200, peerTimeoutMs: 0 })
  const subscribe = async ({ Subscriber, tell }, address) => {
    ;(await (await Subscriber.connect(address)).subscribe('a')).on('message', () => {})
    await tell()
  }
  const subscriber = child(t, subscribe, publisher.address)
  await subscriber.next()
  await subscriber.stop()
  await publisher.publishZeroCopy('a', managerOf(t).allocate(64 * MiB).data)
  await until(() => publisher.subscriberCount('a') === 0)
  t.pass()
})

test('topics that do not fit one frame are refused', async (t) => {
  const [, subscriber] = await feed(t)
  const topics = Array.from({ length: 1 << 16 }, (_, index) => `${index}`.padEnd(255))
  await t.throwsAsync(subscriber.subscribe(topics), { instanceOf: RangeError, message: /bytes in all/ })
})
