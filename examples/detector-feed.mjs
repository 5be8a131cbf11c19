// A detector publishes fragments on links with 64-bit ids. A recorder must get them all, and a slow monitor must not
// hold the detector up.
import { fork } from 'node:child_process'
import { once } from 'node:events'
import { setTimeout as sleep } from 'node:timers/promises'
import { Publisher, Subscriber } from 'weftnet'

const LINKS = Array.from({ length: 48 }, (_, link) => 0x1000_0000_0000_0000n | (BigInt(link) << 16n))
const EVENTS = 2000

async function record(subscriber) {
  const nextEvent = new Map(LINKS.map((link) => [link, 0]))
  for await (const { topic, data } of await subscriber.subscribe(LINKS)) {
    if (data.readUInt32LE() !== nextEvent.get(topic)) throw new Error(`link ${topic} has skipped an event`)
    nextEvent.set(topic, nextEvent.get(topic) + 1)
  }
  return [...nextEvent.values()].reduce((total, count) => total + count)
}

/** When it falls behind, it gets the newest fragment of each link, and the exact number that it has missed. */
async function monitor(subscriber) {
  const subscription = await subscriber.subscribe(LINKS, { whenSlow: 'latest', queueBytes: 16 << 10 })
  let [seen, missed] = [0, 0]
  subscription.on('gap', ({ count }) => {
    missed += count
  })
  for await (const _ of subscription) {
    seen++
    await sleep(1)
  }
  return seen + missed
}

async function detect() {
  const publisher = await Publisher.listen('127.0.0.1:0')
  const readers = ['record', 'monitor'].map((role) => fork(process.argv[1], [role, `${publisher.address}`]))
  const reports = Promise.all(readers.map(async (reader) => (await once(reader, 'message'))[0]))
  while (publisher.subscriberCount(LINKS[0]) < readers.length) await once(publisher, 'subscribe')

  const fragment = Buffer.alloc(256)
  for (let event = 0; event < EVENTS; event++) {
    fragment.writeUInt32LE(event)
    for (const link of LINKS) if (!publisher.tryPublish(link, fragment)) await publisher.publish(link, fragment)
  }
  await publisher.close({ end: true })
  const [recorded, monitored] = await reports
  console.log(`recorded ${recorded} fragments; the monitor saw or counted ${monitored}`)
}

const [role, address] = process.argv.slice(2)
if (role) process.send(await { record, monitor }[role](await Subscriber.connect(address)), () => process.disconnect())
else await detect()
