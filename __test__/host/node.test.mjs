// What a Node program expects of any module.
import { AsyncLocalStorage } from 'node:async_hooks'
import { once } from 'node:events'
import test from 'ava'
import { child, resultOf } from '../helpers/child.mjs'
import { freePort, manager, numbered, pair, sleep } from '../helpers/fabric.mjs'

/** Node 20 copies a buffer that may not be transferred, and later versions throw. */
function transfer({ buffer }) {
  try {
    structuredClone(buffer, { transfer: [buffer] })
  } catch (error) {
    if (error.name !== 'DataCloneError') throw error
  }
}

test('events run in the async context that opened their connection or listener', async (t) => {
  const [owner, storage, seen] = [manager(t), new AsyncLocalStorage(), new Set()]
  const note = (what) => () => seen.add(`${what} in ${storage.getStore()}`)
  const listener = await storage.run('listen', () => owner.listen(freePort))
  listener
    .on('connection', note('connection'))
    .on('connection', (peer) => peer.on('message', (data) => peer.send(data)))
  const open = (name) => storage.run(name, () => owner.connect(listener.address))
  const connections = { first: await open('first'), second: await open('second') }
  for (const [name, connection] of Object.entries(connections)) {
    connection.on('message', note(`message of ${name}`)).on('close', note(`close of ${name}`))
    await storage.run('sender', () => Promise.all([connection.send('x'), once(connection, 'message')]))
    await storage.run('closer', () => Promise.all([connection.close(), once(connection, 'close')]))
  }
  const expected = ['first', 'second'].flatMap((name) => [
    `message of ${name} in ${name}`,
    `close of ${name} in ${name}`,
  ])
  t.deepEqual([...seen], ['connection in listen', ...expected])
})

test('it works while timers are mocked, and after', async (t) => {
  const mocking = async ({ listen, connect, freePort, codeOf, tell }) => {
    const { mock } = await import('node:test')
    process.removeAllListeners('warning')
    const echo = async () => {
      const listener = await listen(freePort)
      const [a, b] = [await connect(listener.address), await listener.accept()]
      for (let count = 0; count < 3; count++) await Promise.all([a.send('x'), b.receive()])
      await listener.close()
    }
    mock.timers.enable()
    const during = await codeOf(echo())
    mock.timers.reset()
    await tell([during, await codeOf(echo())])
  }
  t.deepEqual(await resultOf(t, mocking), ['resolved', 'resolved'])
})

const READERS = {
  'a listener': async (connection, take) => {
    await connection.on('message', take).closed
    // If it had closed already, the listener is called in the event loop's next iteration.
    await new Promise(setImmediate)
  },
  'an iterator': async (connection, take) => {
    for await (const { data } of connection) take(data)
  },
  'tagged calls': async (connection, take) => {
    for (let pair = 0; pair < 100; pair += 2)
      for (const tag of [pair + 1, pair]) take((await connection.receive({ tag })).data)
  },
}
for (const [name, read] of Object.entries(READERS)) {
  for (const pace of ['as they come', 'one at a time', 'after the close']) {
    test(`${name} may try to transfer each message, ${pace}, and loses no other`, async (t) => {
      const [[a, b], whole] = [await pair(t), new Set()]
      const take = (data) => {
        if (data.equals(numbered(data.readUInt32LE(), 100))) whole.add(data.readUInt32LE())
        transfer(data)
      }
      const send = async () => {
        for (let index = 0; index < 100; index++) {
          a.send(numbered(index, 100), index)
          if (pace === 'one at a time') await sleep(1)
        }
        await a.close()
      }
      const sent = send()
      if (pace === 'after the close') await sent
      await Promise.all([sent, read(b, take)])
      t.is(whole.size, 100)
    })
  }
}

test('an option that belongs to the other call is a warning, once', async (t) => {
  const mix = async ({ listen, connect, freePort }) => {
    const options = { retry: true, signal: new AbortController().signal, admit: () => true }
    for (let count = 0; count < 2; count++) {
      const listener = await listen(freePort, options)
      await (await connect(listener.address, options)).close()
      await listener.close()
    }
  }
  const { code, stderr } = await child(t, mix).exited
  t.is(code, 0)
  t.deepEqual(
    [...stderr.matchAll(/WeftWarning: `(\w+)` ignores `(\w+)`/g)].map((match) => match.slice(1).join(' ')).sort(),
    ['connect admit', 'listen retry', 'listen signal'],
  )
})

test('a send buffer that is dropped unsent goes to whoever waits for one', async (t) => {
  const drop = async ({ listen, connect, freePort, tell }) => {
    const listener = await listen(freePort)
    const connection = await connect(listener.address, { sendBuffers: { count: 2, size: 4096 } })
    const lose = async () => {
      while (connection.availableBuffers > 0) await connection.acquireBuffer()
    }
    await lose()
    setInterval(globalThis.gc, 20)
    await tell((await connection.acquireBuffer()).data.length > 0)
    process.exit()
  }
  t.true(await resultOf(t, drop, null, { flags: ['--expose-gc'] }))
})

test('timers fire between the connections of a storm of callers', async (t) => {
  const serve = async ({ listen, freePort, tell }) => {
    const listener = await listen(freePort)
    let [accepted, run, longestRun] = [0, 0, 0]
    setInterval(() => {
      run = 0
    }, 1)
    listener.on('connection', () => {
      longestRun = Math.max(longestRun, ++run)
      for (const end = performance.now() + 2; performance.now() < end; );
      if (++accepted === 400) tell(longestRun)
    })
    await tell(listener.address)
  }
  const [server, owner] = [child(t, serve), manager(t)]
  const address = await server.next()
  const dialEight = async () => {
    for (let count = 0; count < 8; count++) (await owner.connect(address, { timeoutMs: 60_000 })).closed.then(() => {})
  }
  await Promise.all(Array.from({ length: 50 }, dialEight))
  const longestRun = await server.next()
  t.true(longestRun < 50, `${longestRun} connections came between two timers`)
})
