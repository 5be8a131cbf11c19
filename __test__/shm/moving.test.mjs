// Which connections move onto shared memory, and what the others are told.
import { once } from 'node:events'
import { Worker } from 'node:worker_threads'
import test from 'ava'
import { Mesh } from 'weftnet'
import { child, resultOf } from '../helpers/child.mjs'
import { codeOf, MiB, manager, pattern } from '../helpers/fabric.mjs'
import { inContainer, needingNamespaces, twoHosts } from '../helpers/namespaces.mjs'
import { survivesRailLoss } from '../helpers/rail-loss.mjs'
import { relay } from '../helpers/relay.mjs'
import { connectQuietly, echoing, isEchoed } from '../helpers/shared-memory.mjs'

const testInNamespaces = needingNamespaces(test)
const NOBODY = 65534

async function transportsOf(owner, listener, address, options) {
  const ends = [await owner.connect(address, options), await listener.accept()]
  await Promise.all([ends[0].send('hello'), ends[1].receive()])
  await Promise.all(ends.map((end) => end.close()))
  return ends.map((end) => end.transport)
}

async function assertUses(t, transport, address) {
  const connection = await connectQuietly(manager(t), address)
  t.deepEqual([connection.transport, await isEchoed(connection, pattern(3 * MiB))], [transport, true])
}

const assertNoProvider = (t, promise, message) => t.throwsAsync(promise, { code: 'ERR_NO_PROVIDER', message })

test('ends that name no provider move, and their addresses say where they met', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen('127.0.0.1:0')
  const [a, b] = [await owner.connect(listener.address), await listener.accept()]
  t.deepEqual([listener.address.provider, a.transport, b.transport], ['auto', 'shm', 'shm'])
  t.deepEqual([a.remoteAddress, a.localAddress], [{ ...listener.address, provider: 'tcp' }, b.remoteAddress])
})

test('they move however the host is written', async (t) => {
  const owner = manager(t)
  for (const [bound, dialled] of [
    ['localhost', 'localhost'],
    ['127.0.0.2', '127.0.0.2'],
    ['[::1]', '[::1]'],
    ['0.0.0.0', '127.0.0.1'],
    ['0.0.0.0', '0.0.0.0'],
    ['[::]', '[::1]'],
  ]) {
    const listener = await owner.listen(`${bound}:0`)
    const transports = await transportsOf(owner, listener, `${dialled}:${listener.address.port}`)
    t.deepEqual(transports, ['shm', 'shm'], `${dialled} to ${bound}`)
  }
})

test('a provider that either end names is used, or the dial fails', async (t) => {
  const owner = manager(t)
  for (const [listening, dialling, transport] of [
    ['', 'tcp://', 'tcp'],
    ['tcp://', '', 'tcp'],
    ['', 'shm://', 'shm'],
    ['shm://', '', 'shm'],
  ]) {
    const listener = await owner.listen(`${listening}127.0.0.1:0`)
    const transports = await transportsOf(owner, listener, `${dialling}127.0.0.1:${listener.address.port}`)
    t.deepEqual(transports, [transport, transport])
  }
  const [tcp, shm] = [await owner.listen('tcp://127.0.0.1:0'), await owner.listen('shm://127.0.0.1:0')]
  t.deepEqual([tcp.address.provider, shm.address.provider], ['tcp', 'shm'])
  await assertNoProvider(t, owner.connect({ ...tcp.address, provider: 'shm' }), /names tcp/)
  await assertNoProvider(t, owner.connect({ ...shm.address, provider: 'tcp' }), /shared memory/)
})

test('a raw connection never moves', async (t) => {
  const [owner, raw] = [manager(t), { protocol: 'raw' }]
  const listener = await owner.listen('127.0.0.1:0', raw)
  t.deepEqual(await transportsOf(owner, listener, listener.address, raw), ['tcp', 'tcp'])
  await assertNoProvider(t, owner.connect({ ...listener.address, provider: 'shm' }, raw), /raw connection/)
  await assertNoProvider(t, owner.listen('shm://127.0.0.1:0', raw), /raw connection/)
})

test('a secret and metadata hold as on tcp', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen('127.0.0.1:0', { secret: 'right' })
  t.is(await codeOf(owner.connect(listener.address, { secret: 'wrong' })), 'ERR_AUTH')
  await owner.connect(listener.address, { secret: 'right', metadata: 'who' })
  const accepted = await listener.accept()
  t.deepEqual([accepted.transport, `${accepted.peerMetadata}`], ['shm', 'who'])
})

test('the members of a mesh move', async (t) => {
  const [a, b] = await Promise.all([0, 1].map(() => Mesh.listen('127.0.0.1:0', { manager: manager(t) })))
  const both = await Promise.all([a.peer(b.address), b.peer(a.address)])
  t.deepEqual([both[0].transport, both[1].transport], ['shm', 'shm'])
  await Promise.all([a.close(), b.close()])
})

test("a member's own address holds for its dials too", async (t) => {
  const member = (scheme) => Mesh.listen(`${scheme}127.0.0.1:0`, { manager: manager(t) })
  const [plain, onTcp, onShm] = await Promise.all(['', 'tcp://', 'shm://'].map(member))
  t.is((await onTcp.peer(`${plain.address}`)).transport, 'tcp')
  t.is((await onShm.peer(`${plain.address}`)).transport, 'shm')
  await assertNoProvider(t, onShm.peer(`${onTcp.address}`), /names tcp/)
  await Promise.all([plain.close(), onTcp.close(), onShm.close()])
})

test('no connection goes around a proxy', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen('127.0.0.1:0')
  const proxy = (await relay(t, listener.address)).address.replace('tcp://', '')
  t.deepEqual(await transportsOf(owner, listener, proxy), ['tcp', 'tcp'])
  await assertNoProvider(t, owner.connect(`shm://${proxy}`), /proxy or NAT/)
})

test('each rail moves by itself, and one that has moved outlives one that has not', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen('127.0.0.1:0')
  for (const isProxyFirst of [true, false]) {
    const { address, cut } = await relay(t, listener.address)
    const a = await owner.connect(isProxyFirst ? [address, listener.address] : [listener.address, address])
    t.is(a.transport, isProxyFirst ? 'tcp' : 'shm')
    await survivesRailLoss(t, owner, a, await listener.accept(), cut)
  }
})

testInNamespaces('ends in two network namespaces stay on tcp', async (t) => {
  const hosts = twoHosts(t, [0])
  const { address } = await echoing(t, { address: '198.18.0.1:0' }, hosts.inside[0])
  const dial = async ({ connect, tell }, address) => {
    const connection = await connect(address)
    await connection.close()
    const { code, message } = await connect({ ...address, provider: 'shm' }).catch((error) => error)
    await tell([connection.transport, code, /another host, or in another network namespace/.test(message)])
  }
  t.deepEqual(await resultOf(t, dial, address, hosts.inside[1]), ['tcp', 'ERR_NO_PROVIDER', true])
})

test('a worker moves', async (t) => {
  const listener = await manager(t).listen('127.0.0.1:0')
  const dial = async () => {
    const connection = await require('weftnet').connect(require('node:worker_threads').workerData)
    await connection.send(connection.transport)
    await connection.close()
  }
  const exited = once(new Worker(`(${dial})()`, { eval: true, workerData: listener.address, execArgv: [] }), 'exit')
  t.is(`${(await (await listener.accept()).receive()).data}`, 'shm')
  t.deepEqual(await exited, [0])
})

testInNamespaces('a container that shares only the network moves', async (t) => {
  await assertUses(t, 'shm', (await echoing(t, {}, inContainer())).address)
})

const isRoot = process.getuid() === 0
if (!isRoot) console.error('weftnet: only root can start a process of another user, so that test could not run')
const testAsRoot = isRoot ? test : test.skip
testAsRoot("another user's process moves, as either end", async (t) => {
  await assertUses(t, 'shm', (await echoing(t, { user: NOBODY })).address)
  const dial = async ({ connect, tell }, { address, user }) => {
    process.setuid(user)
    const connection = await connect(address)
    await Promise.all([tell(connection.transport), connection.close()])
  }
  t.is(await resultOf(t, dial, { address: (await echoing(t)).address, user: NOBODY }), 'shm')
})

test('a dialler that is short of descriptors stays on tcp', async (t) => {
  const dial = async ({ connect, tell }, address) => {
    const { closeSync, openSync } = await import('node:fs')
    const { takeAllDescriptors } = await import('./__test__/helpers/descriptors.mjs')
    // This one keeps open what all tcp links share.
    const [first, outcomes] = [await connect({ ...address, provider: 'tcp' }), new Set()]
    for (let free = 1; free <= 8; free++) {
      const spare = Array.from({ length: free }, () => openSync('/dev/null'))
      const giveBack = takeAllDescriptors()
      for (const descriptor of spare) closeSync(descriptor)
      const connection = await connect(address).catch(() => {})
      if (connection) {
        await Promise.all([connection.send('x'), connection.receive()])
        await connection.close()
        outcomes.add(connection.transport)
      }
      giveBack()
    }
    await Promise.all([tell([...outcomes]), first.close()])
  }
  const running = child(t, dial, (await echoing(t)).address, { prefix: ['prlimit', '--nofile=256'] })
  t.deepEqual(await running.next(), ['tcp', 'shm'])
})
