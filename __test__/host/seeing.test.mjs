// What a connection, a manager and a call show of themselves.
import { AsyncLocalStorage } from 'node:async_hooks'
import { subscribe, tracingChannel, unsubscribe } from 'node:diagnostics_channel'
import { once } from 'node:events'
import test from 'ava'
import { child, peer } from '../helpers/child.mjs'
import { freeFabricPort, MiB, manager, pair, pattern, sleep, until } from '../helpers/fabric.mjs'
import { collect, dial, served } from '../helpers/patterns.mjs'
import { relay } from '../helpers/relay.mjs'

test('both ends have one id, and another connection has another', async (t) => {
  const [[a, b], [other], [raw]] = [await pair(t), await pair(t), await pair(t, { protocol: 'raw' })]
  t.true(a.id === b.id && a.id !== other.id)
  for (const { id } of [a, raw]) t.regex(id, /^[\da-f]{16}$/)
})

test('unreadBytes counts what nobody has read, wherever it waits', async (t) => {
  const [a, b] = await pair(t)
  const sizes = [3, 0, 500, 70, 2 * MiB, 9, 1001]
  for (const [index, size] of sizes.entries()) a.send(pattern(size), index === 2 ? 2 ** 40 : index)
  await a.flush()
  let unread = sizes.reduce((sum, size) => sum + size)
  for (const step of [() => b.receive(), () => b.receive({ tag: 3 }), () => b.receive({ tag: 5 }), () => b.receive()]) {
    t.is(b.stats().unreadBytes, unread)
    unread -= (await step()).data.length
  }
  await a.close()
  await b.closed
  t.is(b.stats().unreadBytes, unread)
  await b.receiveMany()
  t.is(b.stats().unreadBytes, 0)
})

test('waitingFor names the reader, the pool or the link, and silentMs grows while the peer is frozen', async (t) => {
  const [a, b] = await pair(t, { receiveWindowBytes: 10_000, sendBuffers: { count: 2, size: 4096 } })
  t.is(a.stats().waitingFor, undefined)
  const lent = [await a.acquireBuffer(), await a.acquireBuffer()]
  t.is(a.stats().waitingFor, 'buffers')
  for (const buffer of lent) buffer.release()
  const sending = Promise.all(Array.from({ length: 20 }, () => a.send(pattern(1000))))
  await sleep(300)
  await until(() => a.stats().waitingFor === 'reader')
  b.on('message', () => {})
  await sending
  await until(() => a.stats().waitingFor === undefined)

  const [running, connection] = await peer(t, manager(t), (connection) => connection.on('message', () => {}))
  await running.stop()
  for (let index = 0; index < 8; index++) connection.send(pattern(MiB))
  await until(() => connection.stats().waitingFor === 'link' && connection.stats().silentMs > 500)
  running.kill('SIGCONT')
  await until(() => connection.stats().silentMs < 500)
})

test('a manager’s totals cover connections that have closed, and outlast it', async (t) => {
  const [a, b, listener, owner] = await pair(t)
  for (const text of ['one', 'three']) a.send(text)
  await Promise.all([a.close(), b.closed])
  const [c, d] = [await owner.connect(listener.address), await listener.accept()]
  await Promise.all([c.send('!'), d.receive()])
  const traffic = { connectionsOpened: 4, messagesSent: 3, messagesReceived: 3, bytesSent: 9, bytesReceived: 9 }
  t.like(owner.stats(), { ...traffic, connections: 2, connectionsFailed: 0 })
  c.destroy()
  await d.closed
  await owner.close()
  t.like(owner.stats(), { ...traffic, connections: 0, connectionsFailed: 2 })
})

test('diagnostics channels tell of connections and rails', async (t) => {
  const seen = []
  const note = ({ connection, error, up }, name) => seen.push([connection, name, error?.code ?? up])
  for (const name of ['weftnet:connection:open', 'weftnet:rail', 'weftnet:connection:close']) {
    subscribe(name, note)
    t.teardown(() => unsubscribe(name, note))
  }
  const owner = manager(t)
  const listener = await owner.listen(freeFabricPort)
  const path = await relay(t, listener.address)
  const [a, b] = [await owner.connect([listener.address, path.address]), await listener.accept()]
  path.down()
  await Promise.all([once(a, 'rail'), once(b, 'rail')])
  b.destroy()
  await a.closed
  t.deepEqual(
    seen.filter(([connection]) => connection === a).map(([, ...rest]) => rest),
    [
      ['weftnet:connection:open', undefined],
      ['weftnet:rail', false],
      ['weftnet:connection:close', 'ECONNRESET'],
    ],
  )
})

function trace(t, name, start = () => {}) {
  const [channel, events] = [tracingChannel(name), []]
  const handlers = {
    start,
    error: ({ method, error }) => events.push(`${method} failed: ${error.code}`),
    asyncEnd: ({ method, result }) => events.push(`${method} gave ${result}`),
  }
  channel.subscribe(handlers)
  t.teardown(() => channel.unsubscribe(handlers))
  return [channel, events]
}

test('calls and streams are traced at both ends, and a subscriber can add headers and bind a store', async (t) => {
  const store = new AsyncLocalStorage()
  const [, atClient] = trace(t, 'weftnet:call', ({ headers, request }) =>
    Object.assign(headers, { added: `${request}` }),
  )
  const [serving, atServer] = trace(t, 'weftnet:serve')
  serving.start.bindStore(store, ({ headers }) => `${headers.own} ${headers.added}`)
  t.teardown(() => serving.start.unbindStore(store))
  const [client] = await served(t, {
    peek: async () => sleep(1).then(() => store.getStore()),
    fail: () => Promise.reject(Object.assign(new Error(), { code: 'EOWN' })),
    async *count() {
      yield* [1, 2]
    },
  })
  const headers = Object.freeze({ own: 'mine' })
  t.is(await client.call('peek', 7, { headers }), 'mine 7')
  await t.throwsAsync(client.call('fail'), { code: 'ERR_REMOTE' })
  t.deepEqual(await collect(client.stream('count')), [1, 2])
  await sleep(0)
  const expected = (code) => ['peek gave mine 7', `fail failed: ${code}`, 'fail gave undefined', 'count gave undefined']
  t.deepEqual([atClient, atServer], [expected('ERR_REMOTE'), expected('EOWN')])
  await t.throwsAsync(client.call('peek', 1, { headers: new Map() }), { instanceOf: TypeError })
  await sleep(0)
  t.deepEqual(atClient.slice(4), ['peek failed: ERR_INVALID_ARG_VALUE', 'peek gave undefined'])
})

test('the errors of calls, streams and dials have the stack of their caller', async (t) => {
  const [client] = await served(t, {
    fail: () => Promise.reject(new Error('no')),
    hang: () => new Promise(() => {}),
    async *breakOff() {
      yield await Promise.reject(new Error('no'))
    },
  })
  async function theCaller(start) {
    await start()
  }
  for (const [start, code] of [
    [() => client.call('fail'), 'ERR_REMOTE'],
    [() => client.call('missing'), 'ERR_NO_METHOD'],
    [() => client.call('hang', undefined, { timeoutMs: 10 }), 'ETIMEDOUT'],
    [() => collect(client.stream('breakOff')), 'ERR_REMOTE'],
    [() => manager(t).connect('127.0.0.1:1'), 'ECONNREFUSED'],
    [() => dial(t, '127.0.0.1:1'), 'ECONNREFUSED'],
  ])
    t.regex((await t.throwsAsync(theCaller(start), { code })).stack, /at (async )?theCaller/)
})

test('WEFTNET_LOG=debug prints the log, with no secret, metadata or message in it', async (t) => {
  const main = async ({ listen, connect, freePort, tell }) => {
    const options = { secret: 'private-1', metadata: 'private-2', tls: true }
    const listener = await listen(freePort, options)
    await connect(listener.address, { ...options, secret: 'private-3' }).catch(() => {})
    const connection = await connect([listener.address, '127.0.0.1:1'], options)
    await Promise.all([listener.accept(), connection.send('private-4'), connection.close(), tell(connection.id)])
    await listener.close()
  }
  const logOf = async (level) => {
    const running = child(t, main, null, { env: { WEFTNET_LOG: level } })
    return [await running.next(), (await running.exited).stderr]
  }
  const [id, log] = await logOf('debug')
  for (const line of [
    `a connection opened id="${id}"`,
    `a connection closed id="${id}"`,
    'secrets differ',
    'did not join',
  ])
    t.true(log.includes(line), line)
  t.notRegex(log, /private|112, 114, 105|70726976/)
  t.is((await logOf(''))[1], '')
  t.regex((await logOf('loud'))[1], /WEFTNET_LOG must be/)
})
