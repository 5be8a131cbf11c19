import { once } from 'node:events'
import { Readable, Writable } from 'node:stream'
import { text } from 'node:stream/consumers'
import { pipeline } from 'node:stream/promises'
import test from 'ava'
import { peer } from '../helpers/child.mjs'
import {
  codeOf,
  freePort,
  isPending,
  MiB,
  manager,
  numbered,
  pair,
  pattern,
  readAll,
  sleep,
  until,
} from '../helpers/fabric.mjs'

const around = (size) => Array.from({ length: 35 }, (_, index) => size - 17 + index)

test('every size arrives whole and in order, both ways at once, with unequal pools', async (t) => {
  const [a, b] = await pair(
    t,
    { sendBuffers: { count: 2, size: 1000 }, receiveBuffers: { count: 1, size: 4096 }, receiveWindowBytes: 20_000 },
    { receiveWindowBytes: 300_000 },
  )
  const sizes = [
    ...Array(1100).keys(),
    ...[4096, 20_000, 65 << 10, 128 << 10, 1025 << 10, 1_200_000].flatMap(around),
    MiB,
  ]
  const send = async (connection) => {
    for (const size of sizes) await connection.send(pattern(size, size), size)
    await connection.end()
  }
  const check = async (connection) => {
    const good = []
    for await (const { data, tag } of connection)
      if (data.equals(pattern(tag, tag)) && data.byteOffset % 8 === 0) good.push(tag)
    return good
  }
  const [atA, atB] = await Promise.all([check(a), check(b), send(a), send(b)])
  t.deepEqual(atA, sizes)
  t.deepEqual(atB, sizes)
  t.deepEqual(await a.closed, { messagesAcknowledged: sizes.length, pendingKeys: [] })
})

test('a message far past the window and the pool reaches a slow peer in another process', async (t) => {
  const [running, connection] = await peer(
    t,
    manager(t),
    async (connection, { pattern, tell }) => {
      await tell((await connection.receive()).data.equals(pattern(24 << 20, 5)))
    },
    { receiveBuffers: { count: 1, size: 30_000 } },
  )
  await connection.send(pattern(24 * MiB, 5))
  t.true(await running.next())
  await connection.close()
})

test('strings, buffers of any kind and gathered parts are bytes, and tags reach 2^53 - 1', async (t) => {
  const [a, b] = await pair(t)
  const words = new Uint16Array([0x6261, 0x6463])
  const big = pattern(400_000)
  a.send('héllo', 2 ** 53 - 1)
  a.send(words, { tag: 2 ** 32 })
  a.send(new DataView(words.buffer, 1, 2), 2 ** 32 - 1)
  a.send(words.buffer)
  a.send([Buffer.from('x'), words, Buffer.alloc(0)])
  a.send([])
  a.send([Buffer.from('h'), big, big])
  const messages = []
  while (messages.length < 7) messages.push(...(await b.receiveMany()))
  t.true(messages.pop().data.equals(Buffer.concat([Buffer.from('h'), big, big])))
  t.deepEqual(
    messages.map(({ data, tag }) => [data.toString(), tag]),
    [
      ['héllo', 2 ** 53 - 1],
      ['abcd', 2 ** 32],
      ['bc', 2 ** 32 - 1],
      ['abcd', 0],
      ['xabcd', 0],
      ['', 0],
    ],
  )
  t.like(b.stats(), { messagesReceived: 7, bytesReceived: 800_022 })
})

test('10,000 unawaited sends arrive in order, and stay the reader’s', async (t) => {
  const [a, b] = await pair(t, { receiveWindowBytes: 30_000 })
  for (let index = 0; index < 10_000; index++) a.send(numbered(index))
  t.true(a.queuedBytes > 0)
  t.false(a.trySend('overtaker'))
  const [all] = await Promise.all([readAll(b), a.close()])
  t.is(all.length, 10_000)
  t.true(all.every((data, index) => data.equals(numbered(index))))
  t.is(a.queuedBytes, 0)
})

test('lone messages share memory with their own connection alone, and outlast page after page', async (t) => {
  const [a, b, listener, owner] = await pair(t)
  const [c, d] = [await owner.connect(listener.address), await listener.accept()]
  const kept = []
  for (let index = 0; index < 300; index++) {
    await c.send(Buffer.alloc(2000, 0xee))
    await d.receive()
    await a.send(Buffer.alloc(index, 1 + (index % 200)))
    kept.push((await b.receive()).data)
  }
  for (const [index, data] of kept.entries()) {
    t.deepEqual([data, data.byteOffset % 8], [Buffer.alloc(index, 1 + (index % 200)), 0])
    t.false(Buffer.from(data.buffer).includes(Buffer.of(0xee, 0xee)))
  }
})

test('a reader that stops holds the sender to the window, even with empty messages', async (t) => {
  for (const size of [0, 1000]) {
    const [a, b] = await pair(t, { receiveWindowBytes: 64_000 })
    let sent = 0
    for (let round = 0; round < 5; round++) {
      while (a.trySend(Buffer.alloc(size))) sent++
      await a.flush()
    }
    t.is(sent, Math.floor(64_000 / (size + 8)))
    t.true(a.stats().sendStalls > 0)
    const waiting = a.send('more')
    t.is(await isPending(waiting), size === 0)
    await sleep(50)
    t.is((await b.receiveMany()).length, size === 0 ? sent : sent + 1)
    await waiting
  }
})

test('a deadline or a signal withdraws a waiting send, and no other', async (t) => {
  const [a, b] = await pair(t, { receiveWindowBytes: 100 })
  await a.send(Buffer.alloc(90, 'a'))
  const abort = new AbortController()
  const outcomes = [
    a.send('b', { timeoutMs: 0 }),
    a.send('c', { timeoutMs: 20 }),
    a.send('d', { signal: abort.signal }),
  ]
  const last = a.send('e', { timeoutMs: Infinity })
  abort.abort()
  t.deepEqual(await Promise.all(outcomes.map(codeOf)), ['ETIMEDOUT', 'ETIMEDOUT', 20])
  t.is(await codeOf(a.flush({ timeoutMs: 20 })), 'ETIMEDOUT')
  const [all] = await Promise.all([readAll(b), last, a.end()])
  t.deepEqual(
    all.map((data) => data.toString('utf8', 0, 1)),
    ['a', 'e'],
  )
})

test('a receive with a deadline takes nothing when it expires', async (t) => {
  const [a, b] = await pair(t)
  const reason = new Error('enough')
  t.is(await codeOf(b.receive({ timeoutMs: 0 })), 'ETIMEDOUT')
  t.is(await codeOf(b.receiveMany({ timeoutMs: 10 })), 'ETIMEDOUT')
  await t.throwsAsync(b.receive({ signal: AbortSignal.abort(reason) }), { is: reason })
  const patient = b.receive({ timeoutMs: 2 ** 40 })
  t.true(await isPending(patient))
  a.send('one')
  a.send('two')
  await a.flush()
  t.is(`${(await patient).data} ${(await b.receive({ timeoutMs: 0 })).data}`, 'one two')
})

test('a message past the peer’s limit fails at the sender, alone', async (t) => {
  const [a, b] = await pair(t, {}, { maxMessageSize: 10 })
  a.send('fits')
  await t.throwsAsync(a.send(Buffer.alloc(11)), { code: 'EMSGSIZE', message: /11 bytes.*maxMessageSize is 10/ })
  t.throws(() => a.trySend(Buffer.alloc(11)), { code: 'EMSGSIZE' })
  a.send(Buffer.alloc(10))
  await a.close()
  t.deepEqual(
    (await readAll(b)).map((data) => data.length),
    [4, 10],
  )
})

test('each message goes to the oldest call that matches, else to the listeners', async (t) => {
  const [a, b] = await pair(t)
  const heard = []
  b.on('message', (data, tag) => heard.push(`${data}${tag}`))
  const calls = [b.receive({ tag: 2 }), b.receive(), b.receive({ tag: 2 })]
  for (const [text, tag] of [
    ['a', 1],
    ['b', 2],
    ['c', 1],
    ['d', 2],
    ['e', 2],
  ])
    a.send(text, tag)
  t.deepEqual(
    (await Promise.all(calls)).map(({ data }) => `${data}`),
    ['b', 'a', 'd'],
  )
  await until(() => heard.length === 2)
  t.deepEqual(heard, ['c1', 'e2'])
})

test('messages that a tagged call passes over wait in order', async (t) => {
  const [a, b] = await pair(t)
  for (let index = 0; index < 20_000; index++) a.send(numbered(index, 8), index % 2)
  const read = async (options) => (await b.receive(options)).data.readUInt32LE()
  let inOrder = 0
  for (let index = 1; index < 20_000; index += 2) inOrder += (await read({ tag: 1 })) === index
  for (let index = 0; index < 20_000; index += 2) inOrder += (await read()) === index
  t.is(inOrder, 20_000)
})

test('a tagged call that a listener makes behind an untagged one gets its waiting message', async (t) => {
  const [a, b] = await pair(t)
  for (const tag of [0, 1, 2, 3]) a.send('', tag)
  await b.receive({ tag: 3 })
  const calls = await new Promise((resolve) => b.once('message', () => resolve([b.receive(), b.receive({ tag: 2 })])))
  t.deepEqual(
    (await Promise.all(calls)).map(({ tag }) => tag),
    [1, 2],
  )
})

test('waiting for a tag behind a full window is ERR_WOULD_DEADLOCK, unless something reads', async (t) => {
  const [a, b] = await pair(t, { receiveWindowBytes: 4096 })
  for (let index = 0; index < 100; index++) a.send(numbered(index, 100), 1)
  a.send('wanted', 2)
  await t.throwsAsync(b.receive({ tag: 2 }), { code: 'ERR_WOULD_DEADLOCK', message: /tag 2/ })
  const wanted = b.receive({ tag: 2 })
  for await (const { data } of b) {
    if (data.readUInt32LE() === 0) await sleep(400)
    if (data.readUInt32LE() === 99) break
  }
  t.is(`${(await wanted).data}`, 'wanted')
})

test('pause, removal, close and destroy inside a listener stop delivery at once, and lose nothing', async (t) => {
  for (const stop of ['pause', 'removeAllListeners', 'close', 'destroy']) {
    const [a, b] = await pair(t)
    for (let index = 0; index < 10; index++) a.send(numbered(index))
    await a.flush()
    const heard = []
    b.on('message', (data) => heard.push(data[0]) === 4 && b[stop]())
    await until(() => heard.length >= 4)
    await sleep(30)
    t.deepEqual(heard, [0, 1, 2, 3], stop)
    t.deepEqual(
      (await b.receiveMany()).map(({ data }) => data[0]),
      [4, 5, 6, 7, 8, 9],
      stop,
    )
  }
})

test('resume, once and break each leave the rest for the next reader', async (t) => {
  const [a, b] = await pair(t)
  for (const text of 'abcd') a.send(text)
  t.is(`${(await once(b, 'message'))[0]}`, 'a')
  for await (const { data } of b) if (`${data}` === 'b') break
  const heard = []
  b.pause().on('message', (data) => heard.push(`${data}`))
  await sleep(20)
  t.deepEqual(heard, [])
  b.resume()
  await until(() => heard.length === 2)
  t.deepEqual(heard, ['c', 'd'])
})

test('stream() carries bytes through pipeline, in pieces that the peer accepts', async (t) => {
  const [a, b] = await pair(t, { maxMessageSize: 50_000 })
  const [chunks, arrived] = [[pattern(10), pattern(700_000, 1), pattern(3, 2)], []]
  const sink = new Writable({ write: (chunk, _, done) => setImmediate(done, void arrived.push(chunk)) })
  await Promise.all([pipeline(Readable.from(chunks), a.stream(), sink), pipeline(b.stream(), b.stream())])
  t.true(Buffer.concat(arrived).equals(Buffer.concat(chunks)))
  t.is((await a.closed).error, undefined)
})

test('a stream fails when its connection does', async (t) => {
  const [a, b] = await pair(t)
  const piping = pipeline(b.stream(), new Writable({ write: (_, __, done) => done(void a.destroy()) }))
  a.send('half of it')
  await t.throwsAsync(piping, { code: 'ECONNRESET' })
})

test('a stream that its own end closes early fails, and one that the peer had ended does not', async (t) => {
  for (const hasEnded of [false, true]) {
    const [a, b, listener] = await pair(t)
    const stream = b.stream()
    await a.send('some')
    await (hasEnded ? a.end() : a.flush())
    await listener.close()
    t.is(await text(stream).catch((error) => error.code), hasEnded ? 'some' : 'ERR_STREAM_PREMATURE_CLOSE')
  }
})

test('large messages stay whole while others follow, and after their manager has closed', async (t) => {
  const owner = manager(t)
  const listener = await manager(t).listen(freePort)
  const [reader, writer] = [await owner.connect(listener.address), await listener.accept()]
  const sizeOf = (index) => [MiB, 600_000, 40_000, 64][index % 4]
  const kept = []
  for (let index = 0; index < 60; index++) {
    await writer.send(pattern(sizeOf(index), index))
    kept.push((await reader.receive()).data)
  }
  await owner.close()
  t.true(kept.every((data, index) => data.equals(pattern(sizeOf(index), index))))
})

test('discard drops the oldest unread message with its tag, or else the next that comes', async (t) => {
  const [sender, reader] = await pair(t)
  const sendAll = (tags) => Promise.all(tags.map((tag, index) => sender.send(`${tag}.${index}`, tag)))
  const texts = (messages) => messages.map(({ data }) => `${data}`)
  await sendAll([1, 2, 1, 3])
  t.is(`${(await reader.receive({ tag: 3 })).data}`, '3.3')
  for (const tag of [1, 4, 4, 2 ** 40]) reader.discard(tag)
  await sendAll([4, 5, 2 ** 40, 4, 4])
  await sender.flush()
  const read = []
  while (read.length < 4) read.push(...(await reader.receiveMany()))
  t.deepEqual(texts(read), ['2.1', '1.2', '5.1', '4.4'])

  const heard = []
  reader.on('message', (data, tag) => {
    heard.push(`${data}`)
    if (tag === 6) reader.discard(7)
  })
  await sendAll([6, 7, 7])
  await until(() => heard.length === 2)
  t.deepEqual(heard, ['6.0', '7.2'])
  t.throws(() => reader.discard(-1), { instanceOf: RangeError })
})

test('discarded replies that come late do not jam tagged receives', async (t) => {
  const [server, client] = await pair(t, { receiveWindowBytes: 64 << 10 })
  for (let id = 1; id <= 20; id++) {
    t.is(await codeOf(client.receive({ tag: id, timeoutMs: 0 })), 'ETIMEDOUT')
    client.discard(id)
  }
  for (let id = 1; id <= 21; id++) await server.send(pattern(32 << 10, id), id)
  t.deepEqual((await client.receive({ tag: 21 })).data, pattern(32 << 10, 21))
})

test('a discarded message that was placed goes to no call', async (t) => {
  const [sender, reader, , owner] = await pair(t)
  const targets = [owner.allocate(MiB).data, owner.allocate(MiB).data]
  const calls = targets.map((target) => reader.receiveInto(target))
  reader.discard(0)
  for (const tag of [0, 1, 2]) await sender.send(pattern(MiB, tag), tag)
  t.deepEqual(
    await Promise.all(calls),
    [1, 2].map((tag) => ({ byteLength: MiB, tag })),
  )
  t.true(targets[0].equals(pattern(MiB, 1)) && targets[1].equals(pattern(MiB, 2)))
})
