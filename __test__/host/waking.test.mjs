// Who is woken by traffic: the event loop itself, or the background thread when JavaScript is busy.
import test from 'ava'
import { child, resultOf } from '../helpers/child.mjs'
import { manager } from '../helpers/fabric.mjs'

/** Echoes 2,000 messages without spinning, and tells how often the background thread went to sleep meanwhile. */
const countSleeps = async ({ ConnectionManager, freePort, tell }) => {
  const { readdirSync, readFileSync } = await import('node:fs')
  const sleeps = () => {
    const threads = readdirSync('/proc/self/task').map((id) => readFileSync(`/proc/self/task/${id}/status`, 'utf8'))
    return Number(/^voluntary_ctxt_switches:\s+(\d+)/m.exec(threads.find((it) => it.startsWith('Name:\tweftnet\n')))[1])
  }
  const listener = await new ConnectionManager({ spinMicroseconds: 0 }).listen(freePort)
  await tell(listener.address)
  const connection = await listener.accept()
  const before = sleeps()
  for (let count = 0; count < 2000; count++) await connection.send((await connection.receive()).data)
  await tell(sleeps() - before)
}

/** It leaves the peer time to fall asleep before each message. */
async function exchange(connection, times) {
  for (let count = 0; count < times; count++) {
    for (const until = performance.now() + 0.3; performance.now() < until; );
    await connection.send('x')
    await connection.receive()
  }
}

async function sleepsOfEchoing(t, spawning) {
  const running = child(t, countSleeps, null, spawning)
  const connection = await manager(t).connect(await running.next())
  connection.closed.then(() => {})
  await exchange(connection, 2000)
  return running.next()
}

test.serial('traffic wakes the event loop, and not the background thread', async (t) => {
  const sleeps = await sleepsOfEchoing(t)
  t.true(sleeps < 1000, `${sleeps} sleeps`)
})

test.serial('on a runtime without libuv, the background thread does the sleeping', async (t) => {
  const asBun = ['--import', 'data:text/javascript,process.versions.bun = "1"']
  const sleeps = await sleepsOfEchoing(t, { flags: asBun })
  t.true(sleeps > 200, `${sleeps} sleeps`)
})

const BLOCKS = {
  'in a listener': '(block) => block()',
  'in a timer, after the event loop has slept': '(block) => setTimeout(block, 1)',
}

for (const [where, when] of Object.entries(BLOCKS)) {
  test(`a thread that blocks ${where} still sends, acknowledges and serves its memory`, async (t) => {
    const main = `async ({ ConnectionManager, allocate, freePort, tell }) => {
      const listener = await new ConnectionManager({ spinMicroseconds: 0 }).listen(freePort)
      await tell(listener.address)
      const connection = await listener.accept()
      const { token } = connection.expose(allocate(4 << 20).data.fill(7), 'read')
      const block = () => {
        for (const data of ['one', 'two', token]) connection.send(data)
        Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0)
      }
      connection.on('message', (data) => (data.length === 1 ? connection.send(data) : (${when})(block)))
    }`
    const connection = await manager(t).connect(await child(t, main).next(), { peerTimeoutMs: 3000 })
    connection.closed.then(() => {})
    await exchange(connection, 50)
    await connection.send('block')
    const [one, two, token] = await Promise.all([0, 1, 2].map(async () => (await connection.receive()).data))
    t.deepEqual([`${one}`, `${two}`], ['one', 'two'])
    await connection.send('unread')
    await connection.flush()
    const copy = new Uint8Array(4 << 20)
    await connection.read(token, copy)
    t.true(copy.every((byte) => byte === 7))
  })
}

test('what a woken listener throws is an uncaught exception, and later messages still come', async (t) => {
  const throwing = async ({ ConnectionManager, freePort, sleep, tell }) => {
    const owner = new ConnectionManager({ spinMicroseconds: 0 })
    const listener = await owner.listen(freePort)
    const [a, b] = [await new ConnectionManager().connect(listener.address), await listener.accept()]
    const caught = []
    process.on('uncaughtException', ({ message }) => caught.push(message))
    b.on('message', (data) => {
      throw new Error(`${data}`)
    })
    for (let count = 0; count < 20; count++) await Promise.all([a.send(`${count}`), sleep(1)])
    await Promise.all([a.close(), b.closed, listener.close({ keepConnections: true })])
    await sleep(1)
    await tell(caught.join())
  }
  t.is(await resultOf(t, throwing), Array.from({ length: 20 }, (_, count) => count).join())
})
