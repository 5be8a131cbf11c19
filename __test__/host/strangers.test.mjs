// Callers that are not weftnet, and closes at awkward moments.
import { once } from 'node:events'
import net from 'node:net'
import test from 'ava'
import { child, resultOf } from '../helpers/child.mjs'
import { codeOf, freePort, manager, pair, pattern, until } from '../helpers/fabric.mjs'
import { relay } from '../helpers/relay.mjs'

/** Freed memory is overwritten, so that libfabric's use of any shows. */
const perturbed = { env: { MALLOC_PERTURB_: '165', GLIBC_TUNABLES: 'glibc.malloc.tcache_count=0' } }

async function stranger(t, { host, port }, bytes) {
  const socket = net.connect(port, host).on('error', () => {})
  t.teardown(() => socket.destroy())
  await once(socket, 'connect')
  if (bytes) socket.write(bytes)
  return socket.resume()
}

test('junk, silence, half requests and replays never connect, and stall nothing', async (t) => {
  const [a, b, listener, owner] = await pair(t, { secret: 'key' })
  const { address, sent } = await relay(t, listener.address)
  await (await owner.connect(address, { secret: 'key' })).close()
  await listener.accept()
  t.false(Buffer.concat(sent).includes('key'))
  const rejected = []
  listener.on('connection', () => t.fail()).on('rejected', (error) => rejected.push(error.code))

  const [request, ...pages] = sent
  const openings = [
    undefined,
    pattern(5000),
    'GET / HTTP/1.1\r\n\r\n',
    request.subarray(0, 5),
    request.subarray(0, -10),
    request,
  ]
  const sockets = await Promise.all(
    openings.flatMap((bytes) => Array.from({ length: 10 }, () => stranger(t, listener.address, bytes))),
  )
  const replayer = await stranger(t, listener.address, request)
  await once(replayer, 'data')
  replayer.write(Buffer.concat(pages))
  await once(replayer, 'close')
  await until(() => rejected.includes('ERR_PROTOCOL'))

  a.send('alive')
  t.is(`${(await b.receive()).data}`, 'alive')
  listener.removeAllListeners('connection')
  await owner.connect(listener.address, { secret: 'key' })
  await listener.close()
  await until(() => sockets.every((socket) => socket.destroyed))
})

test('silent callers and unfinished handshakes are cut off at their deadline', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen(freePort)
  const { address, sent } = await relay(t, listener.address)
  await (await owner.connect(address)).close()
  const sockets = [await stranger(t, listener.address), await stranger(t, listener.address, sent[0])]
  const [[error]] = await Promise.all([once(listener, 'rejected'), ...sockets.map((socket) => once(socket, 'close'))])
  t.is(error.code, 'ETIMEDOUT')
})

test('past the cap, the oldest unfinished handshake makes way for a real caller', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen(freePort)
  const { address, sent } = await relay(t, listener.address)
  await (await owner.connect(address)).close()
  const rejected = []
  listener.on('rejected', (error) => rejected.push(error.message))
  for (let count = 0; count < 1024; count++) await once(await stranger(t, listener.address, sent[0]), 'data')
  await owner.connect(listener.address)
  await until(() => rejected.length > 0)
  t.regex(rejected[0], /too many handshakes/)
})

test('a corrupt page closes that connection alone, with ERR_PROTOCOL', async (t) => {
  const [a, b, listener, owner] = await pair(t)
  const lengthen = (chunk) =>
    chunk.includes('victim') ? chunk.fill(0x7f, chunk.indexOf('victim') - 8, chunk.indexOf('victim') - 4) : chunk
  const liar = await owner.connect((await relay(t, listener.address, lengthen)).address)
  const victim = await listener.accept()
  liar.send('victim')
  await t.throwsAsync(victim.receive(), { code: 'ERR_PROTOCOL', message: /records/ })
  t.is((await liar.closed).error.code, 'ECONNRESET')
  a.send('fine')
  t.is(`${(await b.receive()).data}`, 'fine')
})

test('dialling something that is not libfabric fails, or times out', async (t) => {
  const owner = manager(t)
  for (const [answer, codes] of [
    [() => {}, ['ETIMEDOUT']],
    [(socket) => socket.end(), ['ECONNRESET']],
    [(socket) => socket.write('HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n'), ['ECONNRESET', 'ECONNREFUSED']],
  ]) {
    const server = net.createServer((socket) => answer(socket.on('error', () => {}).resume())).listen(0, '127.0.0.1')
    await once(server, 'listening')
    const code = await codeOf(owner.connect(`127.0.0.1:${server.address().port}`, { timeoutMs: 500 }))
    t.true(codes.includes(code), code)
    server.close()
  }
})

test('strangers do not hold up an exit', async (t) => {
  const running = child(t, async ({ listen, freePort, sleep, tell }) => {
    await tell((await listen(freePort)).unref().address)
    await sleep(500)
  })
  const address = await running.next()
  await Promise.all(
    [undefined, Buffer.of(2, 0, 0)].flatMap((bytes) => Array.from({ length: 20 }, () => stranger(t, address, bytes))),
  )
  t.deepEqual(await running.exited, { code: 0, signal: null, stderr: '' })
})

test('listeners close and dials abort at every stage, while another connection streams', async (t) => {
  const churn = async ({ listen, connect, freePort, numbered, seeded, codeOf, tell }) => {
    const steady = await listen(freePort)
    const [a, b] = [await connect(steady.address), await steady.accept()]
    let [sent, good] = [0, 0]
    b.on('message', (data) => {
      good += data.equals(numbered(good, 500))
    })
    const [random, codes] = [seeded(4), new Set()]
    // The pauses follow how long a round's dials take here, so that they reach every stage on a slow machine too.
    const start = performance.now()
    const trials = await Promise.all([1, 2, 3].map(() => connect(steady.address)))
    // One stalled trial must not stretch all the rounds.
    const longestPauseMs = Math.min(performance.now() - start, 30)
    await Promise.all(trials.map((trial) => trial.close()))
    const pause = async (mostMs) => {
      for (
        const end = performance.now() + (random(1000) / 1000) * mostMs;
        performance.now() < end;
        await new Promise(setImmediate)
      )
        await a.send(numbered(sent++, 500))
    }
    for (let round = 0; round < 300; round++) {
      const secret = round % 2 ? 'key' : false
      const [listener, abort] = [await listen(freePort, { secret }), new AbortController()]
      const dials = [abort.signal, undefined, undefined].map((signal) =>
        codeOf(connect(listener.address, { secret, signal }).then((it) => it.closed)),
      )
      await pause(longestPauseMs)
      abort.abort()
      await pause(longestPauseMs / 2)
      await listener.close()
      for (const code of await Promise.all(dials)) codes.add(code)
    }
    await steady.close()
    await tell([
      sent === good,
      [...codes].filter((code) => ![20, 'resolved', 'ECONNRESET', 'ECONNREFUSED'].includes(code)),
      codes.size > 2,
    ])
  }
  t.deepEqual(await resultOf(t, churn, null, perturbed), [true, [], true])
})

test('rejecting 1,000 callers leaks no descriptor', async (t) => {
  const reject = async ({ listen, connect, freePort, codeOf, until, tell }) => {
    const { readdirSync } = await import('node:fs')
    const listener = await listen(freePort, { admit: () => false })
    const call = (_, index) => codeOf(connect(listener.address, index % 2 ? { secret: 'unwanted' } : {}))
    await call()
    const before = readdirSync('/proc/self/fd').length
    const codes = await Promise.all(Array.from({ length: 1000 }, call))
    await until(() => readdirSync('/proc/self/fd').length <= before)
    await tell(['ERR_REJECTED', 'ERR_AUTH'].map((code) => codes.filter((other) => other === code).length))
    await listener.close()
  }
  t.deepEqual(await resultOf(t, reject, null, perturbed), [500, 500])
})
