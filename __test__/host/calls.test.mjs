// Calls between processes: servers that are killed, frozen and restarted, and what keeps a process alive.
import { mkdtempSync, readFileSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import test from 'ava'
import { child, resultOf } from '../helpers/child.mjs'
import { freePort, MiB, seeded, sleep, until } from '../helpers/fabric.mjs'
import { dial, managerOf, serve } from '../helpers/patterns.mjs'

/** It writes down each call that it starts, where a kill cannot lose it, and closes on SIGTERM. */
async function worker({ RpcServer, sleep, tell }, { address, log }) {
  const { appendFileSync } = await import('node:fs')
  const run = async ({ id, data }) => {
    appendFileSync(log, `${id}\n`)
    await sleep(id % 7)
    return [id, data.length, process.pid]
  }
  const server = await RpcServer.listen(address, { run })
  process.once('SIGTERM', () => server.close())
  await tell(server.address.port)
}

/** Three servers, and 16 callers that keep calling until `finish`. */
async function cluster(t, random, options) {
  const folder = mkdtempSync(`${tmpdir()}/weftnet-`)
  t.teardown(() => rmSync(folder, { recursive: true }))
  const start = async (address) => {
    const running = child(t, worker, { address, log: `${folder}/runs` })
    return { ...running, address: address.replace(/:0$/, `:${await running.next()}`) }
  }
  // Each has a loopback address of its own, so that nothing else takes its port while it is down.
  const servers = await Promise.all([11, 12, 13].map((host) => start(freePort.replace('0.1:', `0.${host}:`))))
  const client = await dial(t, { servers: servers.map(({ address }) => address) }, options)
  const [calls, answering] = [[], new Set()]
  let isFinishing = false
  const callers = Array.from({ length: 16 }, async () => {
    while (!isFinishing) {
      const call = { id: calls.length, idempotent: random(2) === 0 }
      const data = Buffer.alloc(random(50) === 0 ? MiB : 100)
      calls.push(call)
      try {
        const [id, length, pid] = await client.call('run', { id: call.id, data }, { idempotent: call.idempotent })
        call.outcome = id === call.id && length === data.length ? 'done' : 'wrong'
        answering.add(pid)
      } catch (error) {
        call.outcome = error.code
      }
    }
  })
  const allAnswer = () => until(() => servers.every(({ pid }) => answering.has(pid)))
  await allAnswer()
  return {
    servers,
    async restart(index, signal) {
      servers[index].kill(signal)
      const exit = await servers[index].exited
      servers[index] = await start(servers[index].address)
      await allAnswer()
      return exit
    },
    async finish() {
      isFinishing = true
      await Promise.all(callers)
      for (const id of readFileSync(`${folder}/runs`, 'utf8').trim().split('\n'))
        calls[id].runs = (calls[id].runs ?? 0) + 1
      return calls
    },
  }
}

test('under kills, freezes and restarts, every call settles, and none runs twice unless it is idempotent', async (t) => {
  const [random, faults] = [seeded(1), Number(process.env.WEFTNET_FAULTS ?? 6)]
  const { servers, restart, finish } = await cluster(t, seeded(2), { peerTimeoutMs: 1000 })
  for (let fault = 0; fault < faults; fault++) {
    const index = random(3)
    await sleep(random(50))
    if (fault % 3 === 2) {
      await servers[index].stop()
      await sleep(fault % 2 === 0 ? 1500 : 200)
      servers[index].kill('SIGCONT')
    } else {
      await restart(index, 'SIGKILL')
    }
  }
  const calls = await finish()
  const count = (isCounted) => calls.filter(isCounted).length
  t.log(
    `${calls.length} calls, ${count(({ outcome }) => outcome !== 'done')} reset, ${count(({ runs }) => runs > 1)} run again`,
  )
  t.deepEqual([...new Set(calls.map(({ outcome }) => outcome))].sort(), ['ECONNRESET', 'done'])
  t.is(
    count(({ runs, idempotent }) => runs > (idempotent ? 4 : 1)),
    0,
  )
  t.is(
    count(({ runs, outcome }) => outcome === 'done' && !runs),
    0,
  )
})

test('a rolling restart with close() fails no call, and each server exits by itself', async (t) => {
  const { restart, finish } = await cluster(t, seeded(3))
  for (const index of [0, 1, 2]) t.deepEqual(await restart(index, 'SIGTERM'), { code: 0, signal: null, stderr: '' })
  t.deepEqual(
    (await finish()).filter(({ outcome, runs }) => outcome !== 'done' || runs !== 1),
    [],
  )
})

test('a method’s signal aborts at the deadline of a caller that is stuck', async (t) => {
  let reason
  const hang = (_, { signal }) => new Promise(() => signal.addEventListener('abort', () => ({ reason } = signal)))
  const { address } = await serve(t, { hang })
  const caller = async ({ RpcClient }, address) => {
    const client = await RpcClient.connect(address)
    client.call('hang', 1, { timeoutMs: 100 })
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0)
  }
  child(t, caller, address)
  await until(() => reason)
  t.is(reason.code, 'ETIMEDOUT')
})

test('calls made together leave together, even if their caller then blocks', async (t) => {
  const deliveries = new Set()
  let count = 0
  const note = (data) => {
    deliveries.add(data.buffer)
    count++
  }
  const { address } = await serve(t, { note })
  const caller = async ({ RpcClient }, address) => {
    const client = await RpcClient.connect(address)
    for (let index = 0; index < 500; index++) client.call('note', Buffer.alloc(64))
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0)
  }
  child(t, caller, address)
  await until(() => count === 500)
  t.true(deliveries.size < 50, `${deliveries.size} deliveries`)
})

test('a lent view is not copied whole, however many calls send it', async (t) => {
  const lender = async ({ RpcServer, lend, freePort, tell }) => {
    const weights = Buffer.alloc(48 << 20, 1)
    const peakMiB = () => process.resourceUsage().maxRSS >> 10
    await tell((await RpcServer.listen(freePort, { weights: () => ({ weights: lend(weights) }), peakMiB })).address)
  }
  const client = await dial(t, await child(t, lender).next())
  const before = await client.call('peakMiB')
  await Promise.all([1, 2, 3, 4].map(() => client.call('weights')))
  t.true((await client.call('peakMiB')) - before < 40)
})

test('after unref, only a call under way keeps a process alive, even while its server is being redialled', async (t) => {
  const program = async ({ RpcClient, RpcServer, Publisher, Subscriber, freePort, sleep, tell }) => {
    const later = () => sleep(100, 'answered', { ref: false })
    const [kept, lost] = [await RpcServer.listen(freePort, { later }), await RpcServer.listen(freePort, { later })]
    const client = await RpcClient.connect({ servers: [kept.address, lost.address] })
    const publisher = await Publisher.listen(freePort)
    const subscriber = await Subscriber.connect(publisher.address)
    await lost.close()
    for (const end of [kept, client, publisher, subscriber]) end.unref()
    await subscriber.subscribe('a')
    await tell(await client.call('later'))
  }
  t.is(await resultOf(t, program), 'answered')
})

test('each end keeps its process alive by default, and a client even with no server', async (t) => {
  const server = await serve(t, {})
  const client = child(
    t,
    async ({ RpcClient, tell }, address) => tell(Boolean(await RpcClient.connect(address))),
    server.address,
  )
  await client.next()
  await server.close()
  t.is(await Promise.race([client.exited, sleep(500, 'alive')]), 'alive')
})

test('a first dial fails once every server has, waits with retry, and gives up on one that never answers', async (t) => {
  const [gone, stuck] = [
    await serve(t, {}, {}, 'tcp://127.0.0.14:0'),
    async ({ RpcServer, freePort, tell }) => {
      await tell((await RpcServer.listen(freePort, {})).address)
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0)
    },
  ]
  await gone.close()
  await t.throwsAsync(dial(t, { servers: [gone.address, gone.address] }), { code: 'ECONNREFUSED' })
  const aborted = await dial(t, gone.address, { retry: true, signal: AbortSignal.timeout(20) }).catch((error) => error)
  t.is(aborted.name, 'TimeoutError')
  await t.throwsAsync(dial(t, await child(t, stuck).next(), { timeoutMs: 300 }), { code: 'ETIMEDOUT' })
  await until(() => managerOf(t).connections.size === 0)
  const waiting = dial(t, gone.address, { retry: true })
  await serve(t, { one: () => 1 }, {}, gone.address)
  t.is(await (await waiting).call('one'), 1)
})
