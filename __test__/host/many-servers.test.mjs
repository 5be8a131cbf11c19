// How a client spreads its calls, and follows servers that come and go.
import { once } from 'node:events'
import test from 'ava'
import { RpcClient, Subscriber } from 'weftnet'
import { codeOf, sleep, until } from '../helpers/fabric.mjs'
import { manyPeers } from '../helpers/many-peers.mjs'
import { dial, follow, gate, managerOf, publish, samePort, serve } from '../helpers/patterns.mjs'

const connectedIn = (client) => client.stats().servers.filter(({ isConnected }) => isConnected).length
const repeat = (count, make) => Promise.all(Array.from({ length: count }, (_, index) => make(index)))

async function fleet(t, methods, options) {
  const servers = await Promise.all(methods.map((work, index) => serve(t, { work, index: () => index }, options)))
  const client = await dial(t, { servers: servers.map(({ address }) => address) })
  await until(() => connectedIn(client) === servers.length)
  return [client, servers]
}

const usedBy = async (client) => [...new Set(await repeat(30, () => client.call('index')))].sort()
const broken = () => {
  throw new Error('no database')
}

/** Each makes 240 calls. */
const LOADS = {
  'one by one': (call) => LOADS.workers(call, 1),
  workers: (call, count = 12) =>
    repeat(count, async () => {
      for (let left = 240 / count; left > 0; left--) await call()
    }),
  async bursts(call) {
    for (let left = 6; left > 0; left--) await repeat(40, call)
  },
}

for (const [load, options] of [['one by one'], ['workers'], ['bursts'], ['bursts', { maxConcurrentCalls: 1 }]]) {
  test(`one broken server of four draws at most a quarter of the calls: ${load}${options ? ', queued' : ''}`, async (t) => {
    const [client, servers] = await fleet(t, [broken, ...Array(3).fill(() => sleep(2))], options)
    await LOADS[load](() => codeOf(client.call('work')))
    const { failed } = servers[0].stats().methods.work
    t.true(failed > 0 && failed <= 60, `${failed}`)
  })
}

for (const load of ['one by one', 'workers']) {
  test(`a slow server gets less than its share: ${load}`, async (t) => {
    const [client, servers] = await fleet(t, [() => sleep(40), () => sleep(0), () => sleep(0)])
    await LOADS[load](() => client.call('work'))
    const { succeeded } = servers[0].stats().methods.work
    t.true(succeeded > 0 && succeeded < 60, `${succeeded}`)
  })
}

test('a server that has recovered gets its share again, and servers that all fail still get every call', async (t) => {
  let isBroken = true
  const work = () => isBroken && broken()
  const [client, servers] = await fleet(t, [work, work])
  await LOADS['one by one'](() => codeOf(client.call('work')))
  isBroken = false
  await LOADS['one by one'](() => client.call('work'))
  for (const { succeeded, failed } of servers.map((server) => server.stats().methods.work))
    t.true(succeeded > 80 && failed > 80, `${succeeded} ${failed}`)
})

test('a server that is not ready gets no new call while another is ready, from its first caller on', async (t) => {
  const [client, [first, second]] = await fleet(t, [broken, broken])
  const readiness = (of) => of.stats().servers.map(({ isReady }) => isReady)
  first.setReady(false)
  await until(() => !readiness(client)[0])
  t.deepEqual(await usedBy(client), [1])
  t.deepEqual(readiness(await dial(t, first.address)), [false])
  second.setReady(false)
  await until(() => !readiness(client)[1])
  t.deepEqual(await usedBy(client), [0, 1])
  first.setReady(true)
  await until(() => readiness(client)[0])
  t.deepEqual(await usedBy(client), [0])
  t.throws(() => first.setReady('no'), { name: 'TypeError' })
})

test('setServers dials the new ones, and closes one that is left out after its calls', async (t) => {
  const open = gate()
  const [client, [old, kept]] = await fleet(t, [() => open, () => open])
  const added = await serve(t, { index: () => 2 })
  const [calls, events] = [repeat(2, () => client.call('work')), []]
  for (const event of ['connect', 'disconnect']) client.on(event, ({ port }) => events.push([event, port]))
  t.throws(() => client.setServers([added.address, 'no port']), { name: 'TypeError' })
  client.setServers([kept.address, added.address])
  t.deepEqual(await usedBy(client), [1])
  await until(() => events.length === 2)
  t.deepEqual(events, [
    ['disconnect', old.address.port],
    ['connect', added.address.port],
  ])
  t.deepEqual([await usedBy(client), client.stats().servers.length, old.stats().clients], [[1, 2], 3, 1])
  open.open('done')
  t.deepEqual(await calls, ['done', 'done'])
  await until(() => old.stats().clients === 0)
  t.is(client.stats().servers.length, 2)
  client.setServers([])
  await t.throwsAsync(client.call('index', undefined, { timeoutMs: 20 }), {
    code: 'ERR_UNAVAILABLE',
    message: /the list of servers is empty$/,
  })
  const waiting = client.call('index')
  client.setServers([old.address])
  t.is(await waiting, 0)
})

for (const role of ['client', 'subscriber']) {
  test(`a ${role} with 500 peers uses them all, and takes less than half a MiB for each`, async (t) => {
    const { counts, grownMiB } = await manyPeers(t, { role, peers: 500, rounds: 20 })
    t.log({ grownMiB, least: Math.min(...counts), most: Math.max(...counts) })
    t.is(counts.filter((count) => (role === 'client' ? count > 0 : count === 20)).length, 500)
    t.true(grownMiB < 250)
  })
}

test('two addresses of one server count once, and its connection stays while either is listed', async (t) => {
  const server = await serve(t, { ping: () => 1 }, {}, ['tcp://127.0.0.1:0', 'tcp://127.0.0.2:0'])
  const client = await dial(t, { servers: server.addresses })
  await until(() => client.stats().servers.length === 1 && managerOf(t).connections.size === 2)
  const opened = managerOf(t).stats().connectionsOpened
  client.on('disconnect', () => t.fail())
  const inUse = client.stats().servers[0].address.host
  client.setServers(server.addresses.filter(({ host }) => host !== inUse))
  t.is(await client.call('ping'), 1)
  t.deepEqual([managerOf(t).stats().connectionsOpened, managerOf(t).stats().connectionsFailed], [opened, 0])
})

for (const [name, listen, connect] of [
  ['client', (t, ...given) => serve(t, {}, ...given), (t, { address }, options) => dial(t, address, options)],
  ['subscriber', publish, follow],
]) {
  test(`a ${name} tells once of each new reason why its redials fail`, async (t) => {
    const first = await listen(t, { secret: 'old' })
    const end = await connect(t, first, { secret: 'old' })
    const codes = []
    end.on('dialError', ({ code }) => codes.push(code))
    await first.close()
    await until(() => codes.includes('ECONNREFUSED'))
    const second = await listen(t, { secret: 'new' }, samePort(first))
    for (let count = 0; count < 2; count++) await once(second, 'rejected')
    await until(() => codes.includes('ERR_AUTH'))
    t.deepEqual(codes.slice(codes.indexOf('ECONNREFUSED')), ['ECONNREFUSED', 'ERR_AUTH'])
    if (end.stats)
      t.like(end.stats().servers, [{ isConnected: false, isReady: false, lastError: { code: 'ERR_AUTH' } }])
  })

  test(`with no listener, a ${name} warns of a refusal, and not of an outage`, async (t) => {
    const first = await listen(t, { secret: 'old' })
    await connect(t, first, { secret: 'old' })
    const warned = once(process, 'warning')
    await first.close()
    await sleep(100)
    await listen(t, { secret: 'new' }, samePort(first))
    t.like((await warned)[0], { name: 'WeftWarning', code: 'ERR_AUTH' })
  })
}

test('a list under the wrong name is told the right one', async (t) => {
  await t.throwsAsync(RpcClient.connect({ publishers: ['127.0.0.1:1'] }), { message: /or \{ servers \}, not/ })
  await t.throwsAsync(Subscriber.connect({ servers: ['127.0.0.1:1'] }), { message: /or \{ publishers \}, not/ })
})
