// `npm run soak -- SECONDS`: one long-lived receiver, and senders that are killed, frozen, cut off or left to finish,
// amid junk callers. Every byte is checked. It needs root, for the namespaces.
import assert from 'node:assert/strict'
import { child } from '../__test__/helpers/child.mjs'
import { seeded, sleep } from '../__test__/helpers/fabric.mjs'
import { twoHosts } from '../__test__/helpers/namespaces.mjs'
import { scoped } from '../__test__/helpers/scope.mjs'
import { sender } from '../__test__/helpers/streams.mjs'

const seconds = Number(process.argv[2] ?? 600)
const options = { peerTimeoutMs: 2000, secret: 'soak' }

async function receiveAll({ listen, pattern, seeded, tell }, { addresses, options }) {
  const [{ readdirSync }, net] = [await import('node:fs'), await import('node:net')]
  const listener = await listen(addresses, options)
  await tell(listener.addresses)
  for await (const connection of listener) {
    const random = seeded(Number(connection.peerMetadata))
    let [count, isPrefix] = [0, true]
    connection.on('message', (data, tag) => {
      isPrefix &&= tag === count && data.equals(pattern(random(random(20) ? 2000 : 600_000), count))
      if (++count === 50) tell('flowing')
    })
    const { host, port } = listener.address
    const strangers = [0, 5, 500].map((size) =>
      net
        .connect(port, host)
        .on('error', () => {})
        .resume()
        .end(pattern(size)),
    )
    const { error } = await connection.closed
    for (const stranger of strangers) stranger.destroy()
    const [descriptors, threads] = ['fd', 'task'].map((kind) => readdirSync(`/proc/self/${kind}`).length)
    await tell({
      code: error?.code,
      count,
      isPrefix,
      descriptors,
      threads,
      residentMiB: process.memoryUsage.rss() >> 20,
    })
  }
}

await scoped(async (whole) => {
  const hosts = twoHosts(whole, [0, 0])
  const receiver = child(
    whole,
    receiveAll,
    { addresses: hosts.addresses, options },
    { ...hosts.inside[0], lifeMs: (seconds + 300) * 1000 },
  )
  const [addresses, random, rounds, seen] = [await receiver.next(), seeded(1), {}, []]
  const faults = {
    kill: (sending) => sending.kill('SIGKILL'),
    freeze: (sending) => sending.kill('SIGSTOP'),
    partition: () => [0, 1].map(hosts.partition),
    'lose a rail': (sending) => [hosts.partition(random(2)), sending.kill('SIGUSR2')],
  }
  for (let [seed, end] = [1, Date.now() + seconds * 1000]; Date.now() < end; seed++) {
    const fault = Object.keys(faults)[random(4)]
    const [read, sent] = await scoped(async (round) => {
      const sending = child(
        round,
        sender,
        { addresses, options: { ...options, metadata: `${seed}` }, seed },
        hosts.inside[1],
      )
      assert.equal(await receiver.next(), 'flowing')
      await sleep(random(2000))
      faults[fault](sending)
      const read = await receiver.next()
      sending.kill('SIGCONT')
      return [read, fault === 'kill' ? undefined : await sending.next()]
    })
    const context = JSON.stringify({ seed, fault, read, sent })
    assert.equal(read.code, { kill: 'ECONNRESET', freeze: 'ETIMEDOUT', partition: 'ETIMEDOUT' }[fault], context)
    assert.ok(read.isPrefix && (!sent || (sent.unsettled === 0 && read.count >= sent.messagesAcknowledged)), context)
    if (!read.code) assert.equal(read.count, sent.count, context)
    hosts.heal()
    rounds[fault] = (rounds[fault] ?? 0) + 1
    seen.push(read)
  }
  const most = (reads, name) => Math.max(...reads.map((read) => read[name]))
  console.log(`${seen.reduce((sum, { count }) => sum + count, 0)} messages checked in ${seconds} s, through`, rounds)
  for (const name of ['descriptors', 'threads', 'residentMiB']) {
    console.log(
      `${name}: at most ${most(seen.slice(0, seen.length / 2 + 1), name)} in the first half, ${most(seen.slice(seen.length / 2), name)} in the second`,
    )
  }
})
