import test from 'ava'
import { resultOf } from '../helpers/child.mjs'
import { MiB } from '../helpers/fabric.mjs'

/** Runs `round` three times to warm the allocator up, and returns what `rounds` more add to the process. */
function growth(t, rounds, makeRound) {
  const main = `async (tools) => {
    const { readdirSync } = await import('node:fs')
    const measure = async () => {
      for (let pass = 0; pass < 3; pass++) await tools.sleep(gc() ?? 1500)
      return [readdirSync('/proc/self/fd').length, readdirSync('/proc/self/task').length, process.memoryUsage.rss()]
    }
    const round = await (${makeRound})(tools)
    for (let count = 0; count < 3; count++) await round()
    const before = await measure()
    for (let count = 0; count < ${rounds}; count++) await round()
    await tools.tell((await measure()).map((value, index) => value - before[index]))
  }`
  // Left to itself, glibc keeps large freed blocks, and resident memory says little about what is in use.
  const env = { MALLOC_MMAP_THRESHOLD_: '65536' }
  return resultOf(t, main, null, { flags: ['--expose-gc', '--no-warnings'], env })
}

function assertFlat(t, [descriptors, threads, bytes], allowance) {
  t.log(`descriptors ${descriptors}, threads ${threads}, resident ${(bytes / MiB).toFixed(1)} MiB`)
  t.deepEqual([descriptors, threads], [0, 0])
  t.true(bytes < allowance)
}

test('10,000 connections opened and closed leave descriptors, threads and memory flat', async (t) => {
  const cycles = async ({ listen, connect, freePort }) => {
    const listener = (await listen(freePort)).unref()
    listener.on('connection', (connection) => connection.on('message', (data) => connection.send(data)))
    const cycle = async () => {
      for (let count = 0; count < 500; count++) {
        const connection = await connect(listener.address)
        await connection.send(Buffer.alloc(5000))
        await connection.receive()
        await (count % 4 ? connection.close() : connection.destroy())
      }
    }
    return () => Promise.all([cycle(), cycle(), cycle(), cycle()])
  }
  assertFlat(t, await growth(t, 5, cycles), 12 * MiB)
})

test('100 workers terminated under traffic leave them flat too', async (t) => {
  const terminations = async ({ listen, freePort, seeded, sleep }) => {
    const [{ Worker }, { once }] = [await import('node:worker_threads'), await import('node:events')]
    const [listener, random] = [(await listen(freePort)).unref(), seeded(5)]
    const flood = async () => {
      const { connect, listen, allocate } = require('weftnet')
      await listen('127.0.0.1:0')
      const [connection, { data }] = [await connect(require('node:worker_threads').workerData), allocate(300_000)]
      connection.on('message', () => {})
      for (;;) await Promise.all([connection.send(data.subarray(0, 100)), connection.sendZeroCopy(data)])
    }
    return async () => {
      for (let count = 0; count < 20; count++) {
        const worker = new Worker(`(${flood})()`, { eval: true, workerData: listener.address, execArgv: [] })
        const connection = await listener.accept()
        await once(
          connection.on('message', (data) => connection.trySend(data)),
          'message',
        )
        await sleep(random(20))
        connection.removeAllListeners('message')
        await worker.terminate()
        await connection.closed
      }
    }
  }
  assertFlat(t, await growth(t, 5, terminations), 40 * MiB)
})

test('managers that are closed, or just dropped, leave them flat too', async (t) => {
  const managers =
    ({ ConnectionManager, freePort }) =>
    async () => {
      for (let count = 0; count < 40; count++) {
        const manager = new ConnectionManager()
        const listener = await manager.listen(freePort)
        await (await manager.connect(listener.address)).sendZeroCopy(manager.allocate(1 << 20).data)
        await (count % 2 ? manager : listener).close()
      }
    }
  assertFlat(t, await growth(t, 3, managers), 16 * MiB)
})
