// What a publisher's topics and subscribers cost it.
import { child } from './child.mjs'

async function publishing({ Publisher, freePort, until, tell }, { topics, subscribers }) {
  const memory = () => {
    globalThis.gc()
    return process.memoryUsage().heapUsed
  }
  const publisher = await Publisher.listen(freePort, { sendBuffers: { count: 4, size: 16 << 10 } })
  const before = memory()
  await tell(publisher.address)
  await until(() => publisher.subscriberCount('all') === subscribers)
  const [data, start] = [Buffer.alloc(64), process.cpuUsage()]
  for (let round = 0; round < 20; round++)
    for (let topic = 0; topic < topics; topic++) await publisher.publish(`t.${topic}`, data)
  const { user, system } = process.cpuUsage(start)
  const heapMiB = (memory() - before) / 2 ** 20
  await publisher.close({ end: true })
  await tell({ heapMiB, cpuMs: (user + system) / 1000 })
}

/** Each topic has two subscribers. */
async function subscribing({ Subscriber, tell }, { address, topics, subscribers }) {
  const each = (2 * topics) / subscribers
  const read = async (index) => {
    const own = Array.from({ length: each }, (_, step) => `t.${(index * each + step) % topics}`)
    const subscription = await (await Subscriber.connect(address)).subscribe([...own, { prefix: 'all' }])
    let count = 0
    for await (const { topic } of subscription) count += Number(own.includes(topic))
    return count
  }
  const counts = await Promise.all(Array.from({ length: subscribers }, (_, index) => read(index)))
  await tell(counts.reduce((sum, count) => sum + count))
}

/** Publishes each topic 20 times. Resolves with the publisher's heap and processor time, and what was received. */
export async function manyTopics(scope, sizes) {
  const publisher = child(scope, publishing, sizes, { flags: ['--expose-gc'] })
  const received = await child(scope, subscribing, { ...sizes, address: await publisher.next() }).next()
  return { received, ...(await publisher.next()) }
}
