// It behaves as Node code should.
import test from 'ava'
import { child, peer, resultOf } from '../helpers/child.mjs'
import { freePort, MiB, manager, readAll, sleep, until } from '../helpers/fabric.mjs'

test('signal handlers and WebAssembly traps work after libfabric has loaded', async (t) => {
  const running = child(t, async ({ fabricInfo, tell }) => {
    for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => tell(signal))
    fabricInfo()
    setInterval(() => {}, 1000)
    // One function, which loads from a memory of no pages.
    const code = '0061736d010000000105016000017f030201000503010000070501016600000a0901070041002802000b'
    try {
      new WebAssembly.Instance(new WebAssembly.Module(Buffer.from(code, 'hex'))).exports.f()
    } catch (error) {
      tell(error.name)
    }
  })
  t.is(await running.next(), 'RuntimeError')
  for (const signal of ['SIGINT', 'SIGTERM']) {
    running.kill(signal)
    t.is(await running.next(), signal)
  }
})

const SIGNALS = ['SIGINT', 'SIGTERM', 'SIGSEGV', 'SIGBUS', 'SIGILL', 'SIGABRT']

for (const thread of ['the main thread', 'a worker']) {
  test(`every signal reaches the program's handler while ${thread} loads libfabric`, async (t) => {
    const load = async ({ fabricInfo, tell }, { signals, isInWorker }) => {
      const [{ Worker }, { once }] = [await import('node:worker_threads'), await import('node:events')]
      const handled = signals.map((signal) => new Promise((resolve) => process.on(signal, resolve)))
      setInterval(() => {}, 1000)
      await tell()
      await Promise.all(handled)
      if (isInWorker) await once(new Worker("require('weftnet').fabricInfo()", { eval: true, execArgv: [] }), 'exit')
      else fabricInfo()
      await tell('survived')
    }
    const running = child(t, load, { signals: SIGNALS, isInWorker: thread === 'a worker' })
    await running.next()
    const sending = setInterval(() => SIGNALS.map((signal) => running.kill(signal)), 10)
    t.is(await running.next().finally(() => clearInterval(sending)), 'survived')
  })
}

test('it takes under 0.5% of a core when idle, after traffic too', async (t) => {
  const idle = async ({ listen, connect, freePort, sleep, tell }) => {
    const listener = await listen(freePort)
    const [a, b] = [await connect(listener.address), await listener.accept()]
    for (let round = 0; round < 200; round++) await Promise.all([a.send(Buffer.alloc(round * 5000)), b.receive()])
    b.on('message', () => {})
    globalThis.gc()
    // V8 tidies its heap once, at a moment of its own choosing. What weftnet costs shows in every window.
    const shares = []
    while (shares.length < 4) {
      const before = process.cpuUsage()
      await sleep(2500)
      const { user, system } = process.cpuUsage(before)
      shares.push((user + system) / 2.5e6)
    }
    await tell(Math.min(...shares))
    await listener.close()
  }
  const share = await resultOf(t, idle, null, { flags: ['--expose-gc'] })
  t.log(`${(share * 100).toFixed(3)}% of a core`)
  t.true(share < 0.005)
})

test('timers fire under a flood, at both ends and in every style', async (t) => {
  const readers = [
    (connection) => {
      connection.on('message', () => {})
      setTimeout(() => connection.send('tick'), 200)
    },
    async (connection) => {
      setTimeout(() => connection.send('tick'), 200)
      for await (const _ of connection);
    },
  ]
  const owner = manager(t)
  const [small, region] = [Buffer.alloc(64), owner.allocate(4096).data]
  const senders = [
    (connection) => connection.send(small),
    (connection) => connection.trySend(small) || connection.send(small),
    (connection) => connection.sendZeroCopy(region),
    async (connection) => (await connection.acquireBuffer()).send(8),
  ]
  for (const [index, send] of senders.entries()) {
    const [, connection] = await peer(t, owner, readers[index % 2])
    let ticks = 0
    connection.on('message', () => setTimeout(() => ticks++, 20))
    while (ticks === 0) {
      const outcome = send(connection)
      if (outcome !== true) await outcome
    }
    await connection.close()
    t.is(ticks, 1)
  }
})

test('sent messages leave even if the sender then blocks', async (t) => {
  const [, connection] = await peer(t, manager(t), (connection) => {
    const block = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms)
    for (const size of [1, 2, 3]) connection.send(Buffer.alloc(size))
    block(50)
    for (const size of [4, 3_000_000, 5]) connection.send(Buffer.alloc(size))
    block(Infinity)
  })
  for (const size of [1, 2, 3, 4, 3_000_000]) t.is((await connection.receive()).data.length, size)
})

test('a trickle that sends without polling loses nothing to a block, and starves no timer', async (t) => {
  const [, connection] = await peer(t, manager(t), async (connection, { sleep }) => {
    const block = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms)
    // Spells that find nothing soon make it skip up to 64 in a row.
    for (let count = 0; count < 80; count++) await sleep(3).then(() => connection.send(Buffer.alloc(count * 10)))
    await sleep(3)
    let [sends, hasTicked] = [0, false]
    setTimeout(() => {
      hasTicked = true
    })
    for (; !hasTicked; sends++, block(8)) await connection.send('slow')
    await sleep(3)
    for (const text of [`${sends}`, 'behind', 'last']) connection.send(text)
    block(Infinity)
  })
  for (let count = 0; count < 80; count++) t.is((await connection.receive()).data.length, count * 10)
  const texts = []
  while (texts.at(-1) !== 'last') texts.push(`${(await connection.receive()).data}`)
  const sends = texts.length - 3
  t.deepEqual(texts, [...Array(sends).fill('slow'), `${sends}`, 'behind', 'last'])
  t.true(sends <= 8, `${sends} slow sends before a timer`)
})

test('timers fire beside a slow sender whose peers answer, however many it takes turns at', async (t) => {
  const echo = async ({ listen, freePort, tell }) => {
    const listener = await listen(freePort)
    listener.on('connection', (connection) => connection.on('message', (data) => connection.send(data)).closed)
    await tell(listener.address)
  }
  const [owner, address, connections] = [manager(t), await child(t, echo).next(), []]
  for (const peers of [1, 30]) {
    while (connections.length < peers) {
      const connection = await owner.connect(address)
      await connection.send('opens a page')
      connections.push(connection.on('message', () => {}).on('close', () => {}))
    }
    await sleep(20)
    let [sends, hasTicked] = [0, false]
    setTimeout(() => {
      hasTicked = true
    })
    for (; !hasTicked && sends < 100; sends++) {
      await connections[sends % peers].send(Buffer.of(sends))
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 10)
    }
    t.true(sends <= 8, `${sends} sends to ${peers} before a timer`)
  }
})

test('timers fire beside listeners so slow that the background thread keeps taking over', async (t) => {
  const flood = async ({ connect }, address) => {
    const pour = async (connection) => {
      for (;;) await connection.send(Buffer.alloc(1000))
    }
    await Promise.allSettled(Array.from({ length: 4 }, () => connect(address).then(pour)))
  }
  const listener = await manager(t).listen(freePort, { receiveWindowBytes: 1024 })
  child(t, flood, listener.address)
  const connections = []
  while (connections.length < 4) connections.push(await listener.accept())
  let [total, sinceTick, most] = [0, 0, 0]
  const block = () => {
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 4)
    total++
    most = Math.max(most, ++sinceTick)
  }
  const ticking = setInterval(() => {
    sinceTick = 0
  }, 1)
  for (const connection of connections) connection.on('message', block)
  await until(() => total > 200)
  clearInterval(ticking)
  for (const connection of connections) connection.destroy()
  t.true(most <= 16, `${most} messages between two ticks`)
})

test('a flood at a reader that has stopped grows neither process', async (t) => {
  const reportGrowth = async (_, { sleep, tell }) => {
    const before = process.memoryUsage.rss()
    await sleep(1500)
    await tell(process.memoryUsage.rss() - before)
  }
  const [running, connection] = await peer(t, manager(t), reportGrowth)
  const [before, message, abort] = [process.memoryUsage.rss(), Buffer.alloc(100), new AbortController()]
  const flood = async () => {
    for (;;) await connection.send(message, { signal: abort.signal })
  }
  flood().catch(() => {})
  t.true((await running.next()) < 24 * MiB)
  abort.abort()
  t.true(process.memoryUsage.rss() - before < 48 * MiB)
  t.true(connection.stats().bytesSent <= 4 * MiB)
})

test('the process exits unaided after close, and after unref once its messages are delivered', async (t) => {
  const sendAnd = (last) => `async (connection) => {
    for (let index = 0; index < 3000; index++) connection.send(Buffer.alloc(3000))
    connection.${last}()
  }`
  for (const last of ['close', 'unref']) {
    const [running, connection] = await peer(t, manager(t), sendAnd(last))
    let count = 0
    connection.on('message', () => count++)
    t.deepEqual(await running.exited, { code: 0, signal: null, stderr: '' })
    await connection.closed
    t.is(count, 3000)
  }
  t.true(await resultOf(t, async ({ listen, freePort, tell }) => tell(Boolean((await listen(freePort)).unref()))))
})

test('an open connection or listener keeps the process alive', async (t) => {
  const [running, connection] = await peer(t, manager(t), (connection) =>
    connection
      .unref()
      .ref()
      .on('message', (data) => connection.send(data)),
  )
  await new Promise((resolve) => setTimeout(resolve, 300))
  connection.send('still there')
  t.is(`${(await connection.receive()).data}`, 'still there')
  await connection.close()
  t.is((await running.exited).code, 0)
})

test('a send in an exit handler is refused, not taken and dropped', async (t) => {
  const [running, connection] = await peer(t, manager(t), async (connection) => {
    await connection.send('this opens a page')
    await connection.receive()
    process.on('exit', () => connection.trySend(Buffer.of(1)))
    process.exit()
  })
  await connection.send((await connection.receive()).data)
  t.regex((await running.exited).stderr, /ERR_CLOSED/)
})

test('process.exit() under traffic is quiet', async (t) => {
  for (let round = 0; round < 3; round++) {
    const [running, connection] = await peer(t, manager(t), async (connection) => {
      setTimeout(() => process.exit(7), 100)
      connection.on('message', () => {})
      for (;;) await connection.send(Buffer.alloc(100_000))
    })
    connection.on('message', (data) => connection.send(data).catch(() => {}))
    t.deepEqual(await running.exited, { code: 7, signal: null, stderr: '' })
  }
})

test('an exception in a listener is uncaught, and loses no other message', async (t) => {
  const [running, connection] = await peer(t, manager(t), (connection, { tell }) => {
    const seen = []
    process.on('uncaughtException', (error) => seen.push(error.message))
    connection.on('message', ([number]) => {
      seen.push(number)
      if (number % 2) throw new Error('odd')
    })
    connection.on('close', () => setImmediate(() => tell(seen)))
  })
  for (let number = 0; number < 6; number++) connection.send(Buffer.of(number))
  await connection.close()
  const seen = await running.next()
  t.deepEqual([seen.filter(Number.isInteger), seen.length], [[0, 1, 2, 3, 4, 5], 9])
})

test('a failure is one warning if nothing observes it, and never an unhandled rejection', async (t) => {
  const fail = async ({ listen, connect, freePort, sleep, tell }) => {
    const warnings = []
    process.on('warning', (warning) => warnings.push(warning.code))
    const listener = await listen(freePort, { receiveWindowBytes: 10, maxMessageSize: 100 })
    for (const observe of [
      () => {},
      (it) => it.closed,
      (it) => it.on('close', () => {}),
      (it) => it.receive().catch(() => {}),
    ]) {
      const [a, b] = [await connect(listener.address), await listener.accept()]
      for (let index = 0; index < 5; index++) a.send(Buffer.alloc(50))
      observe(a)
      b.destroy()
      await sleep(100)
      warnings.push('.')
    }
    const careless = await connect(listener.address)
    for (let index = 0; index < 5; index++) careless.send(Buffer.alloc(101))
    await listener.close()
    await sleep(20)
    await tell(warnings.join(' '))
  }
  t.is(await resultOf(t, fail, null, { flags: ['--no-warnings'] }), 'ECONNRESET . . . . EMSGSIZE')
})

test('a child process inherits no socket', async (t) => {
  const countInherited = async ({ listen, connect, freePort, tell }) => {
    const { execSync } = await import('node:child_process')
    const listener = await listen(freePort)
    await connect(listener.address)
    await tell(execSync("ss -tanpH | grep -c 'grep' || true", { encoding: 'utf8' }).trim())
    await listener.close()
  }
  t.is(await resultOf(t, countInherited), '0')
})

test('a 2 GiB message arrives whole', async (t) => {
  const [, connection] = await peer(
    t,
    manager(t),
    async (connection, { pattern }) => {
      await connection.send(pattern(2 ** 31))
      await connection.close({ timeoutMs: 120_000 })
    },
    { maxMessageSize: 2 ** 31, peerTimeoutMs: 0 },
  )
  const { pattern } = await import('../helpers/fabric.mjs')
  const [data] = await readAll(connection)
  const tile = pattern(61_001 * 1000)
  t.is(data.length, 2 ** 31)
  for (let at = 0; at < data.length; at += tile.length)
    t.true(data.subarray(at, at + tile.length).equals(tile.subarray(0, data.length - at)))
})
