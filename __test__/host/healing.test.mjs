// Rails that come back, and connections that outlive their last.
import { once } from 'node:events'
import net from 'node:net'
import test from 'ava'
import { Mesh } from 'weftnet'
import { child, resultOf } from '../helpers/child.mjs'
import { codeOf, freeFabricPort, isPending, MiB, manager, numbered, pair, sleep, until } from '../helpers/fabric.mjs'
import { needingNamespaces, twoHosts } from '../helpers/namespaces.mjs'
import { collect, dial, follow, gate, managerOf, publish, serve } from '../helpers/patterns.mjs'
import { survivesRailLoss } from '../helpers/rail-loss.mjs'
import { relay, TCP_HEADER } from '../helpers/relay.mjs'
import { receiver, sender } from '../helpers/streams.mjs'

const RESUMING = { resumeTimeoutMs: 30_000 }
const SETTINGS = [
  ['', {}],
  [', encrypted', { tls: true, secret: 'key' }],
]

/** A connection with each of its rails through a relay. */
async function relayed(t, dialling, listening = dialling, rails = 1) {
  const owner = manager(t)
  const listener = await owner.listen(freeFabricPort, listening)
  const paths = await Promise.all(Array.from({ length: rails }, () => relay(t, listener.address)))
  const [a, b] = [
    await owner.connect(
      paths.map(({ address }) => address),
      dialling,
    ),
    await listener.accept(),
  ]
  for (const end of [a, b]) end.closed.then(() => {})
  return { a, b, paths, path: paths[0], listener, owner }
}

function railEvents(connection) {
  const events = []
  connection.on('rail', ({ index, up }) => events.push(`${index} ${up ? 'up' : 'down'}`))
  return events
}

const isDown = (end) => end.stats().rails.every(({ up }) => !up)

for (const [title, options] of SETTINGS) {
  test(`a lost rail is redialled and used again, and both ends are told${title}`, async (t) => {
    const { a, b, paths, owner, listener } = await relayed(t, options, options, 2)
    const [events, rejections] = [[a, b].map(railEvents), []]
    listener.on('rejected', (error) => rejections.push(error))
    const checkExposure = await survivesRailLoss(t, owner, a, b, paths[1].down)
    paths[1].up()
    await until(() => events.every((seen) => seen.length === 2))
    // Only the rail that came back is left.
    paths[0].down()
    await checkExposure()
    await a.send('over the second')
    t.is(`${(await b.receive()).data}`, 'over the second')
    await until(() => events.every((seen) => seen.length === 3))
    await a.close()
    t.deepEqual([...events, rejections], [['1 down', '1 up', '0 down'], ['1 down', '1 up', '0 down'], []])
    t.deepEqual(
      b.stats().rails.map(({ redials }) => redials),
      [0, 1],
    )
  })

  test(`outages under messages, placed transfers and remote reads lose nothing${title}`, async (t) => {
    for (const rails of [1, 2]) {
      const { a, b, paths, owner } = await relayed(t, { ...RESUMING, ...options }, undefined, rails)
      const outage = (ms) => paths.map((path) => [path.down(), setTimeout(path.up, ms)])
      for (const ms of [0, 300]) await survivesRailLoss(t, owner, a, b, () => outage(ms))
      outage(200)
      await until(() => isDown(a) && isDown(b))
      // What begins in an outage waits for its end.
      const [source, copy] = [owner.allocate(MiB).data.fill(7), Buffer.alloc(MiB)]
      await Promise.all([b.read(a.expose(source, 'read').token, copy), a.send('last'), a.flush()])
      outage(100)
      await a.close()
      t.deepEqual(
        [copy.equals(source), `${(await b.receive()).data}`, (await b.closed).error],
        [true, 'last', undefined],
      )
    }
  })
}

test('a rail that was unreachable at first joins, and serves memory that was exposed before it did', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen(freeFabricPort)
  const paths = [await relay(t, listener.address), await relay(t, listener.address)]
  paths[0].down()
  const [a, b] = [await owner.connect(paths.map(({ address }) => address)), await listener.accept()]
  const [source, copy] = [owner.allocate(MiB).data.fill(7), Buffer.alloc(MiB)]
  const { token } = a.expose(source, 'read')
  t.like(a.stats().rails, [
    { up: false, transport: 'tcp', redials: 0 },
    { up: true, transport: 'tcp' },
  ])
  paths[0].up()
  t.deepEqual(await Promise.all([once(a, 'rail'), once(b, 'rail')]), [
    [{ index: 0, up: true }],
    [{ index: 0, up: true }],
  ])
  paths[1].down()
  await once(b, 'rail')
  await b.read(token, copy)
  t.true(copy.equals(source))
})

test('calls, streams and subscriptions carry on through outages', async (t) => {
  let runs = 0
  const service = {
    next: () => runs++,
    async *count(to) {
      for (let index = 0; index < to; index++) yield index
    },
  }
  const [server, publisher] = [
    await serve(t, service, RESUMING, freeFabricPort),
    await publish(t, RESUMING, freeFabricPort),
  ]
  const paths = [await relay(t, server.address), await relay(t, publisher.address)]
  const [client, subscriber] = [await dial(t, paths[0].address, RESUMING), await follow(t, paths[1], RESUMING)]
  for (const end of [client, subscriber]) end.on('disconnect', () => t.fail('it was disconnected'))
  const [subscription, counted] = [await subscriber.subscribe('numbers'), collect(client.stream('count', 50_000))]
  for (let index = 0; index < 200; index++) {
    const answers = Promise.all([
      client.call('next'),
      subscription.receive(),
      publisher.publish('numbers', numbered(index)),
    ])
    if (index % 40 === 0) for (const path of paths) path.cut()
    const [answer, { topic, data, gap }] = await answers
    t.deepEqual([answer, topic, data, gap], [index, 'numbers', numbered(index), undefined])
  }
  t.true((await counted).every((item, index) => item === index) && (await counted).length === 50_000)
})

test('calls go to the server that has a rail', async (t) => {
  const servers = await Promise.all([0, 1].map((index) => serve(t, { who: () => index }, RESUMING, freeFabricPort)))
  const path = await relay(t, servers[0].address)
  const client = await dial(t, { servers: [path.address, servers[1].address] }, RESUMING)
  await until(async () => (await client.call('who')) === 0)
  await until(async () => (await client.call('who')) === 1)
  path.down()
  await until(() => [...managerOf(t).connections].filter(isDown).length === 2)
  await sleep(50)
  for (let count = 0; count < 4; count++) t.is(await client.call('who'), 1)
})

test('a mesh member that has given its connection up in an outage can dial again', async (t) => {
  const options = { resumeTimeoutMs: Infinity, manager: manager(t) }
  const members = [await Mesh.listen(freeFabricPort, options), await Mesh.listen(freeFabricPort, options)]
  const [picker, other] = members.toSorted((a, b) => (a.id < b.id ? -1 : 1))
  picker.on('disconnect', () => {})
  const path = await relay(t, picker.address)
  const first = await other.peer(path.address)
  path.down()
  await until(() => isDown(picker.peers.get(other.id)))
  first.destroy()
  path.up()
  await (await other.peer(path.address)).send('again')
  t.is(`${(await picker.peers.get(other.id).receive()).data}`, 'again')
})

test('a transfer that times out on a silent path gives its memory back, and the connection resumes', async (t) => {
  const [owner, options] = [manager(t), { ...RESUMING, peerTimeoutMs: 2000 }]
  const listener = await owner.listen(freeFabricPort, options)
  let isSilent = false
  const path = await relay(t, listener.address, (chunk) => (isSilent ? '' : chunk))
  const [a, b] = [await owner.connect(path.address, options), await listener.accept()]
  const [exposed, source, target] = [0, 1, 0].map((fill) => owner.allocate(MiB).data.fill(fill))
  const exposure = b.expose(exposed, 'readwrite')
  const { token } = exposure
  await a.write(token, source)
  isSilent = true
  const [half, deadline] = [source.subarray(MiB / 2), { timeoutMs: 100 }]
  const late = [a.write(token, half.fill(2), { remoteOffset: MiB / 2, ...deadline }), a.read(token, target, deadline)]
  t.deepEqual(await Promise.all(late.map(codeOf)), ['ETIMEDOUT', 'ETIMEDOUT'])
  half.fill(9)
  isSilent = false
  await a.write(token, source.subarray(0, MiB / 2 + 1).fill(3))
  await exposure.revoke()
  // The write that timed out may still have landed, but with the bytes that it was given, and before the later one.
  t.true(exposed.subarray(0, MiB / 2 + 1).every((byte) => byte === 3))
  t.deepEqual([exposed.includes(9), target.some(Boolean)], [false, false])
})

test('no byte of a write that was cancelled in an outage lands after a later message', async (t) => {
  const [owner, options] = [manager(t), { ...RESUMING, receiveBuffers: { count: 8, size: 65536 } }]
  const listener = await owner.listen(freeFabricPort, options)
  let isSilent = false
  const path = await relay(t, listener.address, (chunk) => (isSilent ? '' : chunk))
  const [a, b] = [await owner.connect(path.address, options), await listener.accept()]
  const [exposed, source] = [0, 1].map(() => owner.allocate(16 * MiB).data)
  const [exposure, abort] = [b.expose(exposed, 'write'), new AbortController()]
  // This raises the bytes that may be in flight, so that most of the next write's wait unsent.
  await a.write(exposure.token, source)
  isSilent = true
  const writing = codeOf(a.write(exposure.token, source.fill(7), { signal: abort.signal }))
  path.down()
  abort.abort(new RangeError('enough'))
  t.is(await writing, 'RangeError')
  a.send('the memory is yours again')
  isSilent = false
  path.up()
  await b.receive()
  exposed.fill(1)
  await exposure.revoke()
  t.false(exposed.includes(7))
})

test('past the lower of the two timeouts it fails as it would have at once, and with none at one end, at once', async (t) => {
  for (const [dialling, listening] of [
    [{ resumeTimeoutMs: 500 }, { resumeTimeoutMs: Infinity }],
    [{ resumeTimeoutMs: Infinity }, { resumeTimeoutMs: 500 }],
    [{ resumeTimeoutMs: Infinity }, {}],
  ]) {
    const { a, b, path } = await relayed(t, dialling, listening)
    const [began, events] = [performance.now(), railEvents(a)]
    path.down()
    t.deepEqual(await Promise.all([codeOf(a.receive()), codeOf(b.receive())]), ['ECONNRESET', 'ECONNRESET'])
    t.deepEqual(events, listening.resumeTimeoutMs ? ['0 down'] : [])
    if (listening.resumeTimeoutMs) t.true(performance.now() - began >= 500)
  }
})

test('a peer that was restarted, or has destroyed the connection, is ECONNRESET without waiting', async (t) => {
  const forEver = { resumeTimeoutMs: Infinity }
  for (const destroying of [0, 1]) {
    const ends = await pair(t, forEver)
    ends[destroying].destroy()
    t.is((await ends[1 - destroying].closed).error.code, 'ECONNRESET')
  }
  const { a, b, path } = await relayed(t, forEver)
  path.down()
  await until(() => isDown(b))
  b.destroy()
  path.up()
  t.regex((await a.closed).error.message, /restarted, or has dropped the connection/)

  const main = async ({ listen, tell }, address) => tell((await listen(address, { resumeTimeoutMs: Infinity })).address)
  const first = child(t, main, freeFabricPort)
  const address = await first.next()
  const connection = await manager(t).connect(address, forEver)
  first.kill('SIGKILL')
  await Promise.all([first.exited, once(connection, 'rail')])
  t.true(await isPending(connection.closed))
  child(t, main, address)
  t.is((await connection.closed).error.code, 'ECONNRESET')
})

test('a listener, a server and a publisher that close in an outage wait for it, and take no new caller', async (t) => {
  const { a, b, path, listener, owner } = await relayed(t, RESUMING)
  const finish = gate()
  const [server, publisher] = [
    await serve(t, { slow: () => finish, quick() {} }, RESUMING, freeFabricPort),
    await publish(t, RESUMING, freeFabricPort),
  ]
  const paths = [path, await relay(t, server.address), await relay(t, publisher.address)]
  const [client, subscriber] = [await dial(t, paths[1].address, RESUMING), await follow(t, paths[2], RESUMING)]
  const [reply, feed] = [client.call('slow'), collect(await subscriber.subscribe('news'))]
  await client.call('quick')
  for (const { down } of paths) down()
  await until(() => [b, ...managerOf(t).connections].every(isDown))
  await Promise.all([b.send('sent'), publisher.publish('news', 'published')])
  const closing = Promise.all([listener.close(), server.close(), publisher.close({ end: true })])
  finish.open('replied')
  t.is(await codeOf(owner.connect(listener.address)), 'ECONNREFUSED')
  t.true(await isPending(closing))
  for (const { up } of paths) up()
  await closing
  t.deepEqual([`${(await a.receive()).data}`, await reply, `${(await feed)[0].data}`], ['sent', 'replied', 'published'])
  await (await owner.listen(listener.address)).close()
})

test('a listener that closes and keeps its connections gives up those that wait to be resumed', async (t) => {
  const { b, path, listener } = await relayed(t, { resumeTimeoutMs: Infinity })
  path.down()
  await until(() => isDown(b))
  await listener.close({ keepConnections: true })
  t.is((await b.closed).error.code, 'ECONNRESET')
})

test('an outage holds no more than the window, and says that sends wait for the link', async (t) => {
  const { a, b, path } = await relayed(t, { ...RESUMING, receiveWindowBytes: 64 << 10 })
  path.down()
  await until(() => isDown(a))
  let taken = 0
  while (a.trySend(numbered(taken, 1016))) taken++
  t.deepEqual([taken, a.stats().waitingFor], [64, 'link'])
  path.up()
  for (let index = 0; index < taken; index++) t.deepEqual((await b.receive()).data, numbered(index, 1016))
})

for (const [title, options, why] of [
  [', with a secret', { secret: 'key' }, /secrets differ/],
  [...SETTINGS[1], /TLS handshake failed/],
]) {
  test(`a join that is replayed takes nothing over${title}`, async (t) => {
    const { a, b, path, listener } = await relayed(t, { ...RESUMING, ...options, peerTimeoutMs: 0 })
    path.sent.length = 0
    path.cut()
    await until(() => [a, b].every((end) => end.stats().rails[0].redials === 1))
    const lastRequest = path.sent.findLastIndex((chunk) => chunk.includes('WEFT'))
    const [request, ...pages] = path.sent.slice(lastRequest)
    path.down()
    await until(() => isDown(b))
    const rejected = once(listener, 'rejected')
    const socket = net.connect(listener.address.port, listener.address.host).on('error', () => {})
    socket.write(request)
    // Anyone can read the new cookie from the greeting, and put it into the old pages.
    const [answer] = await once(socket, 'data')
    const cookie = answer.subarray(answer.indexOf('WEFT') + 8).subarray(0, 8)
    for (const page of pages.slice(0, 2)) await sleep(20, socket.write(page.fill(cookie, TCP_HEADER, TCP_HEADER + 8)))
    t.regex((await rejected)[0].message, why)
    socket.destroy()
    t.true(isDown(b))
    path.up()
    await a.send('still mine')
    t.is(`${(await b.receive()).data}`, 'still mine')
  })
}

test('a process with only an unreferenced connection exits while that is being redialled', async (t) => {
  const main = async ({ listen, connect, freeFabricPort, tell }) => {
    const listener = await listen(freeFabricPort)
    const connection = await connect([listener.address, 'tcp://127.0.0.1:1'])
    for (const end of [listener, connection, await listener.accept()]) end.unref()
    await tell(connection.stats().rails.map(({ up }) => up))
  }
  t.deepEqual(await resultOf(t, main), [true, false])
})

test('a peer on shared memory that is frozen past its timeout resumes', async (t) => {
  const input = { addresses: ['shm://127.0.0.1:0'], options: { ...RESUMING, peerTimeoutMs: 400 }, seed: 1, heals: true }
  const receiving = child(t, receiver, input)
  const sending = child(t, sender, { ...input, addresses: await receiving.next() })
  t.is(await receiving.next(), 'flowing')
  await receiving.stop()
  sending.kill('SIGUSR2')
  await sleep(1500)
  receiving.kill('SIGCONT')
  const [read, sent] = [await receiving.next(), await sending.next()]
  t.like(read, { code: undefined, isPrefix: true, count: sent.count, rails: [{ transport: 'shm' }] })
  t.true(read.rails[0].redials > 0)
})

needingNamespaces(test)('a stream between two hosts outlives a partition of both of its rails', async (t) => {
  const hosts = twoHosts(t, [0, 0])
  const input = { options: { ...RESUMING, peerTimeoutMs: 1000 }, seed: 2, heals: true }
  const receiving = child(t, receiver, { ...input, addresses: hosts.addresses }, hosts.inside[0])
  const sending = child(t, sender, { ...input, addresses: await receiving.next() }, hosts.inside[1])
  t.is(await receiving.next(), 'flowing')
  for (const link of [0, 1]) hosts.partition(link)
  sending.kill('SIGUSR2')
  await sleep(2500)
  hosts.heal()
  const [read, sent] = [await receiving.next(), await sending.next()]
  t.like(read, { code: undefined, isPrefix: true, count: sent.count })
  t.true(read.rails.every(({ redials }) => redials > 0))
})
