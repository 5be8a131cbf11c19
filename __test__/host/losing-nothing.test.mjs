// With every default, slow readers, slow links, pauses and outages cost no message and fail no call.
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import test from 'ava'
import { child, resultOf } from '../helpers/child.mjs'
import { block, codeOf, freePort, manager, sleep, until } from '../helpers/fabric.mjs'
import { needingNamespaces, twoHosts } from '../helpers/namespaces.mjs'
import { dial, follow, managerOf, publish, serve } from '../helpers/patterns.mjs'

/** Longer than every default deadline. */
const LONG_MS = 11_500

/** Reads with a listener or with `for await`. For its first `slowMs`, it blocks for `msEach` over every message. */
async function reading({ Subscriber, connect, block, tell }, { address, isPlain, iterates, msEach, slowMs }) {
  const source = isPlain ? await connect(address) : await (await Subscriber.connect(address)).subscribe('a')
  let [read, began, ticks] = [0, undefined, 0]
  const record = () => {
    began ??= Date.now()
    read++
    if (Date.now() < began + slowMs) block(msEach)
  }
  setInterval(() => ticks++, 100).unref()
  source.on('gap', () => {})
  await tell()
  if (iterates) for await (const _ of source) record()
  else await new Promise((resolve) => source.on('message', record).on('close', resolve))
  await tell({ read, isResponsive: ticks > 10 })
}

// They mostly wait, so they run side by side.
test('slow and paused readers get every message, keep their event loops running, and hold a close open', async (t) => {
  const warnings = []
  const collectWarning = ({ message }) => warnings.push(message)
  process.on('warning', collectWarning)
  t.teardown(() => process.off('warning', collectWarning))
  const [COUNT, sample] = [70_000, Buffer.alloc(64)]
  async function viaTopic(reader, options) {
    const publisher = await publish(t, options)
    const running = child(t, reading, { address: publisher.address, ...reader })
    await running.next()
    const { port } = publisher.stats().subscribers[0].remoteAddress
    for (let index = 0; index < COUNT; index++)
      if (!publisher.tryPublish('a', sample)) await publisher.publish('a', sample)
    await publisher.close({ end: true })
    return { ...(await running.next()), port }
  }
  async function viaConnection(reader) {
    const listener = await manager(t).listen(freePort)
    const running = child(t, reading, { address: listener.address, isPlain: true, ...reader })
    const [connection] = await Promise.all([listener.accept(), running.next()])
    for (let index = 0; index < COUNT; index++) connection.send(sample)
    await connection.close()
    return running.next()
  }
  const [steady, timing] = [{ msEach: 25, slowMs: LONG_MS }, { slowSubscriberTimeoutMs: 3000 }]
  const [paused, ...others] = await Promise.all([
    viaTopic({ msEach: LONG_MS + 1000, slowMs: 1000 }),
    ...[false, true].flatMap((iterates) => [
      viaTopic({ ...steady, iterates }, timing),
      viaConnection({ ...steady, iterates }),
    ]),
  ])
  t.is(paused.read, COUNT)
  t.like(others, Array(4).fill({ read: COUNT, isResponsive: true }))
  t.is(warnings.length, 1)
  t.regex(warnings[0], new RegExp(`subscriber at \\S+:${paused.port} has held up`))
})

test('a program’s own pause fails nothing that it began, and a default close tells what it gave up', async (t) => {
  const ends = [await manager(t).listen(freePort), await serve(t, { ping: () => 'pong' }), await publish(t)]
  ends[0].on('connection', (connection) => connection.closed)
  const addresses = ends.map(({ address }) => address)
  const busyStart = async (
    { RpcClient, Subscriber, connect, block, codeOf, tell },
    [[listener, server, publisher], ms],
  ) => {
    const [subscriber, client] = [await Subscriber.connect(publisher), await RpcClient.connect(server)]
    await new Promise(setImmediate)
    const begun = [
      connect(listener),
      RpcClient.connect(server),
      Subscriber.connect(publisher),
      subscriber.subscribe('a'),
    ]
    begun.push(client.call('ping', null, { timeoutMs: ms / 2 }), client.close())
    block(ms)
    await tell(await Promise.all(begun.map(codeOf)))
  }
  const closingServer = async ({ RpcClient, RpcServer, freePort, tell }) => {
    const server = await RpcServer.listen(freePort, { hang: () => new Promise(() => {}), ping() {} })
    const client = await RpcClient.connect(server.address)
    client.call('hang').catch(() => {})
    await client.call('ping')
    const warned = new Promise((resolve) => process.on('warning', resolve))
    await tell([await server.close(), (await warned).message])
  }
  const stuckSampler = async ({ Subscriber, block, tell }, address) => {
    await (await Subscriber.connect(address, { receiveWindowBytes: 4096 })).subscribe('a', { whenSlow: 'drop' })
    await tell()
    block(Infinity)
  }
  async function closeBesideStuckSampler() {
    const publisher = await publish(t)
    await child(t, stuckSampler, publisher.address).next()
    for (let index = 0; index < 100; index++) await publisher.publish('a', Buffer.alloc(4096))
    return codeOf(publisher.close())
  }
  const [outcomes, [report, warning], closed] = await Promise.all([
    child(t, busyStart, [addresses, LONG_MS]).next(),
    child(t, closingServer).next(),
    closeBesideStuckSampler(),
  ])
  t.deepEqual(outcomes, Array(6).fill('resolved'))
  t.deepEqual([report, closed], [{ abortedCalls: 1 }, 'ETIMEDOUT'])
  t.regex(warning, /has aborted 1 of its calls/)
})

test('the first call of a process that was frozen until its server gave up on it is answered, and runs once', async (t) => {
  let runs = 0
  const { address } = await serve(t, { count: () => ++runs }, { peerTimeoutMs: 500 })
  const frozen = async ({ RpcClient, codeOf, tell }, address) => {
    const client = await RpcClient.connect(address)
    await tell()
    process.kill(process.pid, 'SIGSTOP')
    await tell(await codeOf(client.call('count')))
  }
  const running = child(t, frozen, address)
  await running.next()
  await until(() => managerOf(t).connections.size === 0)
  await sleep(100)
  running.kill('SIGCONT')
  t.deepEqual([await running.next(), runs], ['resolved', 1])
})

test('what arrived while a reader was busy can be read after its peer has died', async (t) => {
  const COUNT = 3000
  const dying = async ({ Publisher, RpcServer, freePort, sleep, tell }, count) => {
    const publisher = await Publisher.listen(freePort)
    async function* die() {
      for (let index = 0; index < count; index++) await publisher.publish('a', Buffer.alloc(1024))
      for (let index = 0; index < 31; index++) yield index
      await sleep(500)
      process.kill(process.pid, 'SIGKILL')
    }
    await tell([publisher.address, (await RpcServer.listen(freePort, { die })).address])
  }
  const running = child(t, dying, COUNT)
  const [address, server] = await running.next()
  const subscription = await (await follow(t, { address })).subscribe('a')
  let [messages, items] = [0, 0]
  const gap = once(
    subscription.on('message', () => messages++),
    'gap',
  )
  const stream = (await dial(t, server)).stream('die')
  // It stays busy until the peer is a zombie.
  while (!/\) Z /.test(readFileSync(`/proc/${running.pid}/stat`, 'utf8'))) block(50)
  const readItems = async () => {
    for await (const _ of stream) items++
  }
  t.deepEqual([await codeOf(readItems()), (await gap)[0].cause], ['ECONNRESET', 'disconnected'])
  t.deepEqual([messages, items], [COUNT, 31])
})

test('no loop that the guide recommends stops the event loop, however slow each step is', async (t) => {
  const program = async ({ Publisher, connect, listen, freePort, block, tell }) => {
    const [publisher, listener] = [await Publisher.listen(freePort), await listen(freePort)]
    const connection = await connect(listener.address)
    const sample = Buffer.alloc(8)
    const steps = [
      () => publisher.publish('a', sample),
      () => publisher.tryPublish('a', sample) || publisher.publish('a', sample),
      () => connection.trySend(sample) || connection.send(sample),
    ]
    for (const step of steps) {
      for (const signal = AbortSignal.timeout(20); !signal.aborted; block(1)) {
        const outcome = step()
        if (outcome !== true) await outcome
      }
    }
    await Promise.all([tell('fired'), publisher.close(), listener.close()])
  }
  t.is(await resultOf(t, program), 'fired')
})

needingNamespaces(test)(
  'a steady recorder gets a whole real file, over a slow link and through an outage',
  async (t) => {
    const [megabits, outageMs] = (process.env.WEFTNET_RECORDER ?? '200 2000').split(' ').map(Number)
    const network = twoHosts(t, [megabits])
    // The file is Node's own code, which some builds keep in a library beside a tiny launcher.
    const file = process.report.getReport().sharedObjects.find((path) => path.includes('/libnode.')) ?? process.execPath
    const given = { file, options: { resumeTimeoutMs: 60_000, peerTimeoutMs: outageMs / 2 } }
    const publishing = async ({ Publisher, tell }, { address, file, options }) => {
      const [{ createReadStream }, { once }] = [await import('node:fs'), await import('node:events')]
      const publisher = await Publisher.listen(address, options)
      await Promise.all([once(publisher, 'subscribe'), tell(publisher.address)])
      for await (const chunk of createReadStream(file, { highWaterMark: 16 << 10 }))
        await publisher.publish('file', chunk)
      await publisher.close({ end: true })
    }
    const recording = async ({ ConnectionManager, Subscriber, block, tell }, { address, options }) => {
      const [hash, manager, events] = [(await import('node:crypto')).createHash('sha256'), new ConnectionManager(), []]
      const subscriber = await Subscriber.connect(address, { ...options, manager })
      for (const connection of manager.connections) connection.on('rail', ({ up }) => events.push(up ? 'up' : 'down'))
      let count = 0
      for await (const { data, gap } of await subscriber.subscribe('file')) {
        if (gap) events.push(gap)
        if (++count === 500) await tell()
        hash.update(data)
        block(1)
      }
      await tell([hash.digest('hex'), events.slice(0, 2), events.filter(({ cause }) => cause)])
    }
    const publisher = child(t, publishing, { ...given, address: network.addresses[0] }, network.inside[0])
    const recorder = child(t, recording, { ...given, address: await publisher.next() }, network.inside[1])
    await recorder.next()
    network.partition(0)
    await sleep(outageMs)
    network.heal()
    const expected = createHash('sha256').update(readFileSync(given.file)).digest('hex')
    t.deepEqual(await recorder.next(), [expected, ['down', 'up'], []])
    t.is((await publisher.exited).code, 0)
  },
)
