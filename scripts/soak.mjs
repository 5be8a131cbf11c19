// `npm run soak -- SECONDS`: one long-lived server, and clients that are killed, frozen, cut off, or left to heal and finish,
// amid junk callers. They stream, call and subscribe, over tcp and shared memory, with and without encryption. Every byte
// is checked. It needs root, for the namespaces.
import assert from 'node:assert/strict'
import { child } from '../__test__/helpers/child.mjs'
import { seeded, sleep } from '../__test__/helpers/fabric.mjs'
import { twoHosts } from '../__test__/helpers/namespaces.mjs'
import { scoped } from '../__test__/helpers/scope.mjs'
import { sender } from '../__test__/helpers/streams.mjs'

const seconds = Number(process.argv[2] ?? 600)
const RESUME_MS = 6000
const common = { peerTimeoutMs: 2000, secret: 'soak' }

async function serveAll(
  { listen, RpcServer, Publisher, numbered, pattern, seeded, sleep, tell },
  { addresses, options },
) {
  const [{ readdirSync }, net] = [await import('node:fs'), await import('node:net')]
  const receive = async (connection, { host, port }) => {
    const random = seeded(Number(connection.peerMetadata))
    let [count, isPrefix] = [0, true]
    connection.on('message', (data, tag) => {
      isPrefix &&= tag === count && data.equals(pattern(random(random(20) ? 2000 : 600_000), count))
      if (++count === 50) tell('flowing')
    })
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
    const [{ transport }, residentMiB] = [connection, process.memoryUsage.rss() >> 20]
    await tell({ code: error?.code, count, isPrefix, transport, descriptors, threads, residentMiB })
  }
  const publish = async (publisher) => {
    for (let index = 0; ; index++) await Promise.all([publisher.publish('numbers', numbered(index, 3000)), sleep(2)])
  }
  const places = []
  for (const tls of [false, true]) {
    const [listener, server, publisher] = [
      await listen(addresses, { ...options, tls }),
      await RpcServer.listen(addresses, { echo: (bytes) => bytes }, { ...options, tls }),
      await Publisher.listen(addresses, { ...options, tls }),
    ]
    listener.on('connection', (connection) => receive(connection, listener.address))
    publish(publisher)
    places.push({ stream: listener.addresses, calls: server.addresses, topics: publisher.addresses })
  }
  await tell(places)
}

/** Calls and reads a feed until SIGUSR2. Any failure, gap or wrong byte ends it early. */
async function usePatterns({ RpcClient, Subscriber, numbered, pattern, tell }, { calls, topics, options }) {
  const [client, subscriber] = [await RpcClient.connect(calls, options), await Subscriber.connect(topics, options)]
  let [isFinishing, called, published, next] = [false, 0, 0, undefined]
  process.on('SIGUSR2', () => {
    isFinishing = true
  })
  const subscription = await subscriber.subscribe('numbers')
  subscription.on('message', (data) => {
    next ??= data.readUInt32LE()
    if (!data.equals(numbered(next++, 3000))) throw new Error('a message of the feed is wrong or missing')
    published++
  })
  await tell('ready')
  for (; !isFinishing; called++) {
    const bytes = pattern(called % 50 ? 100 : 300_000, called)
    if (!bytes.equals(await client.call('echo', bytes))) throw new Error('a reply is wrong')
  }
  await Promise.all([client.close(), subscriber.close()])
  await tell({ called, published })
}

await scoped(async (whole) => {
  const hosts = twoHosts(whole, [0, 0])
  const serving = {
    addresses: hosts.addresses.map((address) => address.replace('tcp://', '')),
    options: { ...common, resumeTimeoutMs: RESUME_MS },
  }
  const server = child(whole, serveAll, serving, { ...hosts.inside[0], lifeMs: (seconds + 300) * 1000 })
  const [places, random] = [await server.next(), seeded(1)]
  const signal = (clients, name) => clients.map((client) => client.kill(name))
  const cutFor = async (links, ms) => {
    links.map(hosts.partition)
    await sleep(ms)
    hosts.heal()
  }
  // Those with a code end the connection. `resumes` and `isLocal` are random where they are not given.
  const faults = [
    { name: 'kill', code: 'ECONNRESET', run: (clients) => signal(clients, 'SIGKILL') },
    { name: 'freeze', code: 'ETIMEDOUT', run: (clients) => signal(clients, 'SIGSTOP') },
    { name: 'partition', code: 'ETIMEDOUT', isLocal: false, run: () => [0, 1].map(hosts.partition) },
    { name: 'lose a rail', isLocal: false, run: () => hosts.partition(random(2)) },
    { name: 'outage', heals: true, resumes: true, isLocal: false, run: () => cutFor([0, 1], 2500 + random(2000)) },
    {
      name: 'flap',
      heals: true,
      isLocal: false,
      async run() {
        const link = random(2)
        for (const ms of [300, 2500, 300, 2500]) await cutFor([link], ms).then(() => sleep(random(700)))
      },
    },
    {
      name: 'freeze and thaw',
      heals: true,
      resumes: true,
      async run(clients) {
        signal(clients, 'SIGSTOP')
        await sleep(3000)
        signal(clients, 'SIGCONT')
      },
    },
  ]

  const [rounds, totals, seen] = [{}, { messages: 0, called: 0, published: 0 }, []]
  for (let [seed, end] = [1, Date.now() + seconds * 1000]; Date.now() < end; seed++) {
    const {
      name,
      code,
      heals,
      run,
      resumes = random(2) === 0,
      isLocal = random(2) === 0,
    } = faults[random(faults.length)]
    const tls = random(2) === 0
    const [{ stream, calls, topics }, inside] = [places[Number(tls)], hosts.inside[isLocal ? 0 : 1]]
    const options = { ...common, tls, resumeTimeoutMs: resumes ? RESUME_MS : 0, metadata: `${seed}` }
    const [read, sent, used] = await scoped(async (round) => {
      const sending = child(round, sender, { addresses: stream, options, seed, heals }, inside)
      const calling = child(round, usePatterns, { calls, topics, options }, inside)
      assert.deepEqual([await server.next(), await calling.next()], ['flowing', 'ready'])
      await sleep(random(2000))
      await run([sending, calling])
      if (!code) sending.kill('SIGUSR2')
      const read = await server.next()
      sending.kill('SIGCONT')
      if (!code) calling.kill('SIGUSR2')
      return [read, name === 'kill' ? undefined : await sending.next(), code ? undefined : await calling.next()]
    })
    const context = JSON.stringify({ seed, name, options, read, sent })
    assert.deepEqual([read.code, read.transport], [code, isLocal ? 'shm' : 'tcp'], context)
    assert.ok(read.isPrefix && (!sent || (sent.unsettled === 0 && read.count >= sent.messagesAcknowledged)), context)
    if (!code) assert.equal(read.count, sent.count, context)
    hosts.heal()
    for (const kind of [name, read.transport, tls ? 'encrypted' : 'clear']) rounds[kind] = (rounds[kind] ?? 0) + 1
    for (const [kind, count] of Object.entries({ messages: read.count, ...used })) totals[kind] += count
    seen.push(read)
  }
  const most = (reads, name) => Math.max(...reads.map((read) => read[name]))
  console.log(`checked in ${seconds} s:`, totals, 'through', rounds)
  for (const name of ['descriptors', 'threads', 'residentMiB']) {
    const [first, second] = [seen.slice(0, seen.length / 2 + 1), seen.slice(seen.length / 2)]
    console.log(`${name}: at most ${most(first, name)} in the first half, ${most(second, name)} in the second`)
  }
})
