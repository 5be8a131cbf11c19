// Memory stays bounded, and one peer starves no other.
import test from 'ava'
import { child, resultOf } from '../helpers/child.mjs'
import { MiB, pair, pattern, sleep, until } from '../helpers/fabric.mjs'

const WITH_GC = { flags: ['--expose-gc'] }

test('messages that a tagged call passes over stay off the heap, and can all be read', async (t) => {
  const passOver = async ({ listen, connect, freePort, tell }) => {
    const listener = await listen(freePort)
    const [a, b] = [await connect(listener.address), await listener.accept()]
    const heap = () => globalThis.gc() ?? process.memoryUsage().heapUsed
    const [before, last] = [heap(), b.receive({ tag: 300_000 })]
    for (let tag = 0; tag <= 300_000; tag++) if (!a.trySend('', tag)) await a.send('', tag)
    await last
    const growth = heap() - before
    await a.close()
    let inOrder = 0
    for await (const { tag } of b) if (tag === inOrder) inOrder++
    await listener.close()
    await tell([growth, inOrder])
  }
  const [growth, inOrder] = await resultOf(t, passOver, null, WITH_GC)
  t.true(growth < 8 * MiB, `the heap grew by ${growth} bytes`)
  t.is(inOrder, 300_000)
})

test('a slow reader of one tag gives a reader of another no false ERR_WOULD_DEADLOCK', async (t) => {
  const [a, b] = await pair(t, { receiveWindowBytes: 2000 })
  for (let count = 0; count < 6; count++) a.send(pattern(900), 1)
  a.send('wanted', 2)
  const readSlowly = async () => {
    for (let count = 0; count < 6; count++) await b.receive({ tag: 1 }).then(() => sleep(300))
  }
  const [, { data }] = await Promise.all([readSlowly(), b.receive({ tag: 2 })])
  t.is(`${data}`, 'wanted')
})

test('idle connections give back the memory that large messages took', async (t) => {
  const idle = async ({ listen, connect, freePort, pattern, until, MiB, tell }) => {
    const [listener, all, message] = [await listen(freePort), [], pattern(4e6)]
    listener.on('connection', (peer) => peer.on('message', (data) => peer.send(data)))
    while (all.length < 20) all.push(await connect(listener.address))
    const before = process.memoryUsage.rss()
    const echoes = async (connection) => connection.send(message) && (await connection.receive()).data.equals(message)
    for (const connection of [...all, ...all]) await echoes(connection)
    await until(() => globalThis.gc() ?? process.memoryUsage.rss() - before < 40 * MiB)
    await tell(await echoes(all[0]))
    await listener.close()
  }
  t.true(await resultOf(t, idle, null, WITH_GC))
})

test('frozen peers do not keep a shared send pool from a healthy one', async (t) => {
  const frozen = child(t, async ({ listen, freePort, tell }) => tell((await listen(freePort)).address))
  const [address, options] = [await frozen.next(), { sendBuffers: 'shared', peerTimeoutMs: 0 }]
  const [healthy, reader, , owner] = await pair(t, options, {}, { sharedSendBuffers: { count: 16, size: 65_536 } })
  const stuck = await Promise.all(Array.from({ length: 20 }, () => owner.connect(address, options)))
  frozen.kill('SIGSTOP')
  for (const connection of stuck) for (let count = 0; count < 100; count++) connection.send(pattern(60_000))
  await until(() => stuck.every((connection) => connection.stats().sendStalls > 0))
  await sleep(500)
  healthy.send(pattern(MiB))
  t.true((await reader.receive({ timeoutMs: 60_000 })).data.equals(pattern(MiB)))
})
