import test from 'ava'
import { codeOf, freePort, manager, numbered, pair, pattern, readAll, until } from '../helpers/fabric.mjs'

const raw = { protocol: 'raw' }

test('every way of sending is one message, in order', async (t) => {
  const [a, b, , owner] = await pair(t, raw)
  const { data } = owner.allocate(60_000)
  data.set(pattern(60_000))
  const [head, buffer] = [Buffer.from('head'), await a.acquireBuffer()]
  const many = [head, data.subarray(0, 9), head, data.subarray(9, 50), head]
  a.send(Buffer.alloc(0))
  a.send(pattern(65_536))
  a.sendZeroCopy([head, data])
  a.sendZeroCopy(many)
  buffer.send(buffer.data.write('lent'))
  for (let index = 0; index < 500; index++) a.send(numbered(index))
  const reading = readAll(b)
  await a.flush()
  await until(() => b.stats().messagesReceived === 505)
  await a.close()
  const expected = [
    Buffer.alloc(0),
    pattern(65_536),
    Buffer.concat([head, data]),
    Buffer.concat(many),
    Buffer.from('lent'),
  ]
  t.deepEqual(await reading, [...expected, ...Array.from({ length: 500 }, (_, index) => numbered(index))])
  t.deepEqual(await a.closed, { messagesAcknowledged: 505, pendingKeys: [] })
})

test('a caller that sends and closes at once is still heard', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen(freePort, raw)
  for (let index = 0; index < 10; index++) {
    const connection = await owner.connect(listener.address, raw)
    connection.send(numbered(index))
    await connection.close()
    t.deepEqual(await readAll(await listener.accept()), [numbered(index)])
  }
})

test('an oversized message is reported at whichever end can see it', async (t) => {
  const [a, b] = await pair(
    t,
    { ...raw, sendBuffers: { count: 2, size: 2000 } },
    { ...raw, receiveBuffers: { count: 4, size: 1000 } },
  )
  t.is(await codeOf(a.send(Buffer.alloc(2001))), 'EMSGSIZE')
  for (const size of [1000, 1001, 5]) a.send(Buffer.alloc(size)).catch(() => {})
  t.is((await b.receive()).data.length, 1000)
  await t.throwsAsync(b.receive(), { code: 'EMSGSIZE', message: /more than 1000 bytes/ })
})

test('what needs the protocol is ERR_CAPABILITY', async (t) => {
  const [a, , listener, owner] = await pair(t, raw, raw, { sharedReceiveBuffers: { count: 4, size: 100 } })
  const calls = [
    a.send('x', 1),
    a.read(Buffer.concat([Buffer.from('WFT1\x01'), Buffer.alloc(27)]), Buffer.alloc(1)),
    owner.connect([listener.address, listener.address], raw),
    owner.listen(freePort, { ...raw, admit: () => true }),
    ...[{ secret: 's' }, { metadata: 'm' }, { peerTimeoutMs: 5 }, { receiveBuffers: 'shared' }].map((more) =>
      owner.connect(listener.address, { ...raw, ...more }),
    ),
  ]
  t.deepEqual(await Promise.all(calls.map(codeOf)), Array(8).fill('ERR_CAPABILITY'))
  t.throws(() => a.expose(owner.allocate(8).data, 'read'), { code: 'ERR_CAPABILITY' })
})

test('a raw end and a messages end refuse each other clearly', async (t) => {
  const owner = manager(t)
  for (const [listening, dialling] of [
    [raw, {}],
    [{}, raw],
  ]) {
    const listener = await owner.listen(freePort, listening)
    await t.throwsAsync(owner.connect(listener.address, dialling), { code: 'ERR_PROTOCOL', message: /raw/ })
  }
})
