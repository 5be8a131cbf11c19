import { once } from 'node:events'
import test from 'ava'
import { peer } from '../helpers/child.mjs'
import { codeOf, freePort, isPending, MiB, manager, numbered, pair, readAll, sleep, until } from '../helpers/fabric.mjs'

test('send and then close loses nothing, with reverse traffic unread', async (t) => {
  const [running, connection] = await peer(t, manager(t), async (connection, { numbered, tell }) => {
    const flood = async () => {
      for (;;) await connection.send(Buffer.alloc(4096))
    }
    const refusal = flood().catch((error) => error.code)
    let count = 0
    for await (const { data } of connection) count += data.equals(numbered(count, 1000))
    await tell([count, await refusal, (await connection.closed).error?.code])
  })
  await until(() => connection.stats().bytesReceived > 4 * MiB - 20_000)
  for (let index = 0; index < 5000; index++) connection.send(numbered(index, 1000))
  await connection.close()
  t.deepEqual(await connection.closed, { messagesAcknowledged: 5000, pendingKeys: [] })
  t.deepEqual(await running.next(), [5000, 'ERR_CLOSED', 'ERR_CLOSED'])
  t.true((await readAll(connection)).length > 1000)
})

test('no message overtakes one that a close has refused', async (t) => {
  const [a, b] = await pair(t, { receiveWindowBytes: 1000 })
  for (let index = 0; index < 3; index++) b.send(Buffer.alloc(900))
  const sends = [a.send(Buffer.alloc(600)), a.send(Buffer.alloc(600)), a.send('small')].map(codeOf)
  const closing = b.close()
  t.deepEqual(await Promise.all(sends), ['resolved', 'ERR_CLOSED', 'ERR_CLOSED'])
  await Promise.all([readAll(a), closing])
  t.is((await readAll(b)).length, 1)
  t.like(await a.closed, { messagesAcknowledged: 1, error: { code: 'ERR_CLOSED' } })
})

test('a close that meets a flood in mid-send is never a protocol error', async (t) => {
  for (const size of [100, 400_000]) {
    const [running, connection] = await peer(t, manager(t), async (connection, { tell }) => {
      let count = 0
      for await (const _ of connection) if (++count === 10) connection.close()
      await tell(count)
    })
    let sent = 0
    const flood = async () => {
      for (; ; sent++) await connection.send(Buffer.alloc(size))
    }
    t.is(await codeOf(flood()), 'ERR_CLOSED')
    const { error, messagesAcknowledged } = await connection.closed
    t.is(await running.next(), messagesAcknowledged)
    t.true(error ? error.code === 'ERR_CLOSED' : messagesAcknowledged === sent)
  }
})

test('both ends may close at once, and twice, with one close event each', async (t) => {
  const both = (await pair(t)).slice(0, 2)
  const events = []
  for (const connection of both) connection.on('close', (info) => events.push(info)).send('last')
  await Promise.all([...both, ...both].map((connection) => connection.close()))
  await both[0].close()
  await sleep(20)
  t.deepEqual(events, Array(2).fill({ messagesAcknowledged: 1, pendingKeys: [] }))
  t.is(`${(await both[0].receive()).data}`, 'last')
  t.deepEqual(await Promise.all([both[0].receive(), both[0].send('late')].map(codeOf)), ['ERR_CLOSED', 'ERR_CLOSED'])
})

test('after end, the peer may go on sending, and its end closes the connection', async (t) => {
  const [a, b] = await pair(t)
  a.send('request')
  await a.end()
  t.is(await codeOf(a.send('more')), 'ERR_CLOSED')
  t.deepEqual((await readAll(b)).map(String), ['request'])
  t.true(await isPending(a.closed))
  b.send('reply')
  await b.end()
  t.deepEqual((await readAll(a)).map(String), ['reply'])
  t.deepEqual(await a.closed, { messagesAcknowledged: 1, pendingKeys: [] })
})

test('listeners get every message before close, even if paused', async (t) => {
  const [a, b] = await pair(t)
  const events = []
  b.pause()
    .on('message', (data) => events.push(`${data}`))
    .on('close', () => events.push('close'))
  for (const text of 'abc') a.send(text)
  await a.close()
  await b.closed
  await once(b.resume(), 'close')
  t.deepEqual(events, ['a', 'b', 'c', 'close'])
})

test('a close that cannot deliver rejects at its deadline, and destroys', async (t) => {
  const [a, b] = await pair(t, { receiveWindowBytes: 100 })
  a.send(Buffer.alloc(100))
  const stuck = codeOf(a.send(Buffer.alloc(100)))
  await t.throwsAsync(a.close({ timeoutMs: 300 }), { code: 'ETIMEDOUT' })
  await t.throwsAsync(a.close(), { code: 'ETIMEDOUT' })
  t.is(await stuck, 'ETIMEDOUT')
  t.is((await b.closed).error.code, 'ECONNRESET')
  t.is((await b.receive()).data.length, 100)
})

test('destroy rejects what is pending with its reason as the cause', async (t) => {
  const [a] = await pair(t)
  const [reason, pending] = [new Error('why'), a.receive()]
  a.destroy(reason)
  a.destroy()
  t.is((await t.throwsAsync(pending, { code: 'ERR_CLOSED' })).cause, reason)
  t.is((await a.closed).error.cause, reason)
  await t.notThrowsAsync(a.close())
})

test('a killed peer rejects everything pending with ECONNRESET', async (t) => {
  const owner = manager(t)
  const [running, connection] = await peer(t, owner, () => {}, { receiveWindowBytes: 1000 })
  const region = owner.allocate(MiB).data
  await connection.send(Buffer.alloc(1000))
  await connection.flush()
  const pending = [
    connection.send(Buffer.alloc(1000)),
    connection.sendZeroCopy(region, { key: 7 }),
    connection.sendZeroCopy(region, { key: 3 }),
    connection.flush(),
    connection.receive(),
    connection.receiveInto(region),
    readAll(connection),
    connection.end(),
  ].map(codeOf)
  running.kill('SIGKILL')
  t.deepEqual(await Promise.all(pending), Array(8).fill('ECONNRESET'))
  const { error, ...rest } = await connection.closed
  t.deepEqual(rest, { messagesAcknowledged: 1, pendingKeys: [7, 3] })
  t.deepEqual(error.address, connection.remoteAddress)
  t.true(error.message.includes(`${error.address.host}:${error.address.port}`))
})

test('a listener closes what it accepted, unless told to keep it, and frees its port', async (t) => {
  for (const keepConnections of [false, true]) {
    const [a, b, listener, owner] = await pair(t)
    b.send('goodbye')
    const [iterated] = await Promise.all([
      listener[Symbol.asyncIterator]().next(),
      once(listener, 'close'),
      listener.close({ keepConnections }),
    ])
    t.true(iterated.done)
    t.is(`${(await a.receive()).data}`, 'goodbye')
    t.is(await isPending(a.closed), keepConnections)
    t.is(await codeOf(listener.accept()), 'ERR_CLOSED')
    await (await owner.listen(listener.address)).close()
  }
})

test('connections wait for whoever comes to take them, even closed ones', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen(freePort)
  for (const text of 'abc') {
    const connection = await owner.connect(listener.address)
    connection.send(text)
    await connection.close()
  }
  const events = []
  listener.on('connection', (connection) =>
    connection.on('message', (data) => events.push(`${data}`)).on('close', () => events.push('.')),
  )
  await until(() => events.length === 6)
  t.is(events.join(''), 'a.b.c.')
})

test('a manager closes everything gracefully, and then refuses', async (t) => {
  const [a, b, listener, owner] = await pair(t)
  const region = owner.allocate(8)
  region.data.fill(1)
  a.send('last')
  t.deepEqual([owner.connections.size, owner.stats().connections], [2, 2])
  const dialling = codeOf(owner.connect(listener.address))
  await owner.close()
  t.is(await dialling, 'ERR_CLOSED')
  t.is(`${(await b.receive()).data}`, 'last')
  t.deepEqual([owner.connections.size, owner.stats().registeredBytes, region.data[7]], [0, 0, 1])
  t.is(await codeOf(owner.listen(freePort)), 'ERR_CLOSED')
})
