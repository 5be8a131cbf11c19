// What large requests, replies and publications make an end hold, and what they hold up.
import { readFileSync } from 'node:fs'
import test from 'ava'
import { lend } from 'weftnet'
import { child, resultOf } from '../helpers/child.mjs'
import { MiB, sleep } from '../helpers/fabric.mjs'
import { isolated, needingNamespaces } from '../helpers/namespaces.mjs'
import { dial, feed, gate } from '../helpers/patterns.mjs'

const peakMiB = ({ pid }) => /^VmHWM:\s+(\d+)/m.exec(readFileSync(`/proc/${pid}/status`, 'utf8'))[1] / 1024

async function shards({ RpcServer, freePort, sleep, MiB, tell }) {
  const shard = Buffer.alloc(16 * MiB, 1)
  const service = { now: () => shard, later: (ms) => sleep(ms, shard), size: ({ length }) => sleep(5, length) }
  await tell((await RpcServer.listen(freePort, service)).address)
}

// Without the bounds, each of these would take the server past 2 GiB.
for (const [what, method, request] of [
  ['replies that exist at once', 'now', 0],
  ['the replies of a slow method', 'later', 400],
]) {
  test.serial(`a client that has stopped cannot make a server queue all of ${what}`, async (t) => {
    const server = child(t, shards)
    const ask = async ({ RpcClient, tell }, { address, method, request }) => {
      const client = await RpcClient.connect(address)
      await client.call(method, 0)
      const lengths = Array.from({ length: 128 }, () => client.call(method, request).then(({ length }) => length))
      await tell()
      await tell(await Promise.all(lengths))
    }
    const client = child(t, ask, { address: await server.next(), method, request })
    await client.next()
    await client.stop()
    await sleep(2000)
    t.true(peakMiB(server) < 768, `the server has reached ${peakMiB(server)} MiB`)
    client.kill('SIGCONT')
    t.deepEqual(await client.next(), Array(128).fill(16 * MiB))
  })
}

test.serial('a server whose thread is blocked takes in only so many requests, and then answers all', async (t) => {
  const blocked = async ({ RpcServer, block, freePort, tell }) => {
    const service = { block: () => block(2000), size: ({ length }) => length }
    await tell((await RpcServer.listen(freePort, service)).address)
  }
  const server = child(t, blocked)
  const [client, request] = [await dial(t, await server.next()), Buffer.alloc(8 * MiB)]
  const blocking = client.call('block')
  const sizes = Array.from({ length: 128 }, () => client.call('size', lend(request)))
  await sleep(1500)
  t.true(peakMiB(server) < 400, `the server has reached ${peakMiB(server)} MiB`)
  await blocking
  t.deepEqual(await Promise.all(sizes), Array(128).fill(8 * MiB))
})

test('a small message that is kept holds 64 KiB at most', async (t) => {
  const [[publisher, subscriber], sample, done] = [await feed(t), Buffer.alloc(64), gate()]
  let [count, largest] = [0, 0]
  ;(await subscriber.subscribe('ticks')).on('message', ({ buffer }) => {
    largest = Math.max(largest, buffer.byteLength)
    if (++count === 200_000) done.open()
  })
  for (let index = 0; index < 200_000; index++)
    if (!publisher.tryPublish('ticks', sample)) await publisher.publish('ticks', sample)
  await done
  t.true(largest <= 65_536, `a message holds ${largest} bytes`)
})

const SHAPED = 'ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate 100mbit burst 64k latency 20ms'

needingNamespaces(test)('on a slow link, a small call overtakes a reply that was made before it', async (t) => {
  async function program({ RpcServer, RpcClient, MiB, tell }) {
    const [order, made] = [[], new EventTarget()]
    const service = { large: () => made.dispatchEvent(new Event('reply')) && Buffer.alloc(6 * MiB), small: () => 0 }
    const client = await RpcClient.connect((await RpcServer.listen('tcp://127.0.0.1:0', service)).address)
    const call = (method) => client.call(method).then(() => order.push(method))
    const isMade = new Promise((resolve) => made.addEventListener('reply', resolve))
    await Promise.all([call('large'), isMade.then(() => call('small'))])
    await tell(order)
    process.exit()
  }
  t.deepEqual(await resultOf(t, program, null, isolated(SHAPED)), ['small', 'large'])
})

needingNamespaces(test)('on a slow link, a flood of small publications lets a large one through', async (t) => {
  async function program({ Publisher, Subscriber, MiB, tell }) {
    const [publisher, tick] = [await Publisher.listen('tcp://127.0.0.1:0'), Buffer.alloc(1000)]
    const subscriber = await Subscriber.connect(publisher.address)
    const [ticks, frames] = [await subscriber.subscribe('ticks'), await subscriber.subscribe('frames')]
    ticks.on('message', () => {})
    let length
    frames.on('message', (frame) => ({ length } = frame))
    for (let count = 0; count < 60_000 && !length; count++) {
      await publisher.publish('ticks', tick)
      if (count === 5000) await publisher.publish('frames', Buffer.alloc(3 * MiB))
    }
    await tell(length)
    process.exit()
  }
  t.is(await resultOf(t, program, null, isolated(SHAPED)), 3 * MiB)
})
