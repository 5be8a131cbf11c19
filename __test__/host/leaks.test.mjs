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
  // Newer versions of V8 grow and shrink the young generation by tens of MiB.
  return resultOf(t, main, null, { flags: ['--expose-gc', '--no-warnings', '--max-semi-space-size=2'], env })
}

function assertFlat(t, [descriptors, threads, bytes], allowance) {
  t.log(`descriptors ${descriptors}, threads ${threads}, resident ${(bytes / MiB).toFixed(1)} MiB`)
  t.deepEqual([descriptors, threads], [0, 0])
  t.true(bytes < allowance, `it grew by ${bytes} bytes`)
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

test('what has been closed holds no descriptor, thread or memory, though the program keeps it', async (t) => {
  const closeAndKeep = async (weftnet) => {
    const { ConnectionManager, Mesh, Publisher, RpcClient, RpcServer, Subscriber, sleep, tell } = weftnet
    const { readdirSync } = await import('node:fs')
    const [kept, message] = [[], Buffer.alloc(3_000_000, 1)]
    const useAndClose = async (manager, address) => {
      const listener = await manager.listen(address)
      const [a, b] = [await manager.connect(listener.address), await listener.accept()]
      await Promise.all([a.send(message), b.receive()])
      const server = await RpcServer.listen(address, { echo: (value) => value }, { manager })
      const client = await RpcClient.connect(server.address, { manager })
      await client.call('echo', message)
      const publisher = await Publisher.listen(address, { manager })
      const subscriber = await Subscriber.connect(publisher.address, { manager })
      const meshes = [await Mesh.listen(address, { manager }), await Mesh.listen(address, { manager })]
      await meshes[0].peer(meshes[1].address)
      const all = [a, b, listener, client, server, subscriber, publisher, ...meshes]
      for (const each of all) await each.close()
      kept.push(manager, all)
    }
    const counts = () => ['fd', 'task'].map((kind) => readdirSync(`/proc/self/${kind}`).length)
    const resident = async () => {
      for (let pass = 0; pass < 3; pass++) await sleep(gc() ?? 20)
      return process.memoryUsage.rss()
    }
    const growthOf = async (round) => {
      for (const address of ['127.0.0.1:0', 'tcp://127.0.0.1:0']) await round(address)
      const [bytes, before] = [await resident(), counts()]
      for (let count = 0; count < 20; count++) await round(count % 2 ? '127.0.0.1:0' : 'tcp://127.0.0.1:0')
      // A thread that has been joined can stay in the list for an instant.
      await sleep(20)
      // An open manager keeps the memory of large messages as spares for some seconds.
      for (let tries = 0; tries < 40 && (await resident()) - bytes > 16 << 20; tries++) await sleep(200)
      return [...counts().map((count, kind) => count - before[kind]), (await resident()) - bytes]
    }
    const withOwnManager = async (address) => {
      const manager = new ConnectionManager()
      await useAndClose(manager, address)
      await manager.close()
    }
    const lasting = new ConnectionManager()
    await tell([await growthOf(withOwnManager), await growthOf((address) => useAndClose(lasting, address))])
  }
  const spawning = { flags: ['--expose-gc'], env: { MALLOC_MMAP_THRESHOLD_: '65536' } }
  for (const grown of await resultOf(t, closeAndKeep, null, spawning)) assertFlat(t, grown, 24 * MiB)
})
