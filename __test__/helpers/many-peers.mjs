// What its servers cost a client, and what its publishers cost a subscriber. Each peer has the same work, whatever their number.
import { child } from './child.mjs'

/** Every peer has a listener of its own. They share one process, as hundreds of processes would measure the scheduler. */
async function farEnds({ Publisher, RpcServer, freePort, tell, until }, { role, peers, rounds }) {
  const listen = (_, index) =>
    role === 'client' ? RpcServer.listen(freePort, { index: () => index }) : Publisher.listen(freePort)
  const ends = await Promise.all(Array.from({ length: peers }, listen))
  await tell(ends.map(({ address }) => address))
  if (role === 'client') return
  await until(() => ends.every((publisher) => publisher.subscriberCount('from.') === 1))
  for (let round = 0; round < rounds; round++) {
    await Promise.all(ends.map((publisher, index) => publisher.publish(`from.${index}`, Buffer.alloc(64, round))))
    await new Promise(setImmediate)
  }
  await Promise.all(ends.map((publisher) => publisher.close({ end: true })))
}

async function nearEnd({ RpcClient, Subscriber, tell, until }, { role, addresses, rounds }) {
  const counts = addresses.map(() => 0)
  const measure = async (action) => {
    const [start, before] = [performance.now(), process.cpuUsage()]
    const result = await action()
    const { user, system } = process.cpuUsage(before)
    return { result, ms: performance.now() - start, cpuMs: (user + system) / 1000 }
  }
  const residentMiB = () => {
    globalThis.gc()
    return process.memoryUsage.rss() / 2 ** 20
  }
  const steps = {
    client: {
      connect: () => RpcClient.connect({ servers: addresses.slice(0, 1) }),
      setPeers: (client) => client.setServers(addresses),
      async work(client) {
        for (let round = 0; round < rounds; round++)
          for (const index of await Promise.all(addresses.map(() => client.call('index')))) counts[index]++
      },
    },
    subscriber: {
      connect: () => Subscriber.connect({ publishers: addresses.slice(0, 1) }),
      setPeers: (subscriber) => subscriber.setPublishers(addresses),
      async work(subscriber) {
        const subscription = await subscriber.subscribe({ prefix: 'from.' })
        // A message that is out of order is not counted.
        for await (const { topic, data } of subscription) {
          const index = Number(topic.slice('from.'.length))
          if (data[0] === counts[index] % 256) counts[index]++
        }
      },
    },
  }[role]
  // The first connection loads libfabric, which is no cost of a peer.
  const end = await steps.connect()
  const before = residentMiB()
  let connected = 1
  end.on('connect', () => connected++)
  const connecting = await measure(() => {
    steps.setPeers(end)
    return until(() => connected === addresses.length)
  })
  const working = await measure(() => steps.work(end))
  const grownMiB = process.resourceUsage().maxRSS / 1024 - before
  await tell({ counts, connectMs: connecting.ms, workMs: working.ms, cpuMs: working.cpuMs, grownMiB })
}

/**
 * `role` is 'client' or 'subscriber'. In each round, a client makes one call for each server, or each publisher sends one message.
 * Resolves with the calls or messages of each peer, and with the near end's time and the peak growth of its resident memory.
 */
export async function manyPeers(scope, sizes) {
  const addresses = await child(scope, farEnds, sizes).next()
  return child(scope, nearEnd, { ...sizes, addresses }, { flags: ['--expose-gc'] }).next()
}
