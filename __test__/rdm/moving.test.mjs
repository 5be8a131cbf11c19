// Which connections move onto a connectionless fabric, on which devices, and what the others are told.
import test from 'ava'
import { resultOf } from '../helpers/child.mjs'
import { elsewhereOnStrictFabric, onStrictFabric } from '../helpers/connectionless.mjs'
import { manager, pair } from '../helpers/fabric.mjs'
import { relay } from '../helpers/relay.mjs'
import { connectQuietly, echoing, isEchoed } from '../helpers/shared-memory.mjs'

const RXD = 'udp;ofi_rxd'
const assertNoProvider = (t, promise, message) => t.throwsAsync(promise, { code: 'ERR_NO_PROVIDER', message })

/** Dials each address in turn, and tells what became of it. */
async function dialEach({ ConnectionManager, pattern, MiB, tell }, { addresses, devices }) {
  const [owner, outcomes] = [new ConnectionManager({ devices }), []]
  const use = async (connection) => {
    for (let round = 0; round < 4; round++) {
      await connection.send(pattern(MiB, round))
      if (!(await connection.receive()).data.equals(pattern(MiB, round))) return 'wrong bytes'
    }
    const busy = connection.stats().rails.filter(({ up, bytesSent }) => up && bytesSent > 60_000)
    return `${connection.transport} on ${busy.length}`
  }
  for (const address of addresses) outcomes.push(await owner.connect(address).then(use, (error) => error.message))
  await owner.close()
  await tell(outcomes)
}

const dialled = (t, addresses, spawning, devices) => resultOf(t, dialEach, { addresses, devices }, spawning)

test('a named provider is used, and the addresses say where the ends met', async (t) => {
  const owner = manager(t)
  for (const [provider, host, listening] of [
    [RXD, '127.0.0.1', `${RXD}://`],
    [RXD, '[::1]', ''],
    ['tcp;ofi_rxm', 'localhost', 'TCP;ofi_rxm://'],
  ]) {
    const listener = await owner.listen(`${listening}${host}:0`)
    const a = await connectQuietly(owner, { host, port: listener.address.port, provider })
    const b = await listener.accept()
    t.deepEqual(
      [listener.address.provider, a.transport, b.transport],
      [listening ? provider : 'auto', provider, provider],
    )
    t.deepEqual([a.remoteAddress.provider, a.localAddress], ['tcp', b.remoteAddress])
    await Promise.all([a.close(), b.close()])
  }
})

test('a named provider is used or the dial fails, and says why', async (t) => {
  const owner = manager(t)
  const [onTcp, onRxd, onAny] = await Promise.all(
    ['tcp://', `${RXD}://`, ''].map((to) => owner.listen(`${to}127.0.0.1:0`)),
  )
  const dial = ({ address }, provider, options) => owner.connect({ ...address, provider }, options)
  await assertNoProvider(t, dial(onTcp, RXD), /ofi_rxd cannot be used: .*names tcp/)
  await assertNoProvider(t, dial(onRxd, 'tcp;ofi_rxm'), /the listener's address names udp;ofi_rxd/)
  await assertNoProvider(t, dial(onRxd, 'tcp'), /takes only .* the fabric that its address names/)
  onRxd.on('connection', (connection) => connection.on('close', () => {}))
  t.is((await connectQuietly(owner, `${onRxd.address}`)).transport, RXD)
  await assertNoProvider(t, dial(onAny, 'efa'), /no 'efa' provider/)
  await assertNoProvider(t, owner.listen('cxi://127.0.0.1:0'), /no 'cxi' provider/)
  await assertNoProvider(t, dial(onAny, RXD, { protocol: 'raw' }), /raw connection/)
  await assertNoProvider(t, owner.listen(`${RXD}://127.0.0.1:0`, { protocol: 'raw' }), /raw connection/)
  const { address } = await relay(t, onAny.address)
  await assertNoProvider(t, owner.connect(address.replace('tcp', RXD)), /proxy or NAT/)
})

test('a wrong secret opens no endpoint, and a right one carries metadata', async (t) => {
  const [a, b, listener, owner] = await pair(t, { secret: 's', metadata: 'm' }, undefined, { over: RXD })
  t.deepEqual([a.transport, `${b.peerMetadata}`], [RXD, 'm'])
  await t.throwsAsync(owner.connect(listener.address, { secret: 'guess' }), { code: 'ERR_AUTH' })
})

test('a connection may have rails of different transports', async (t) => {
  const owner = manager(t)
  const { address } = await echoing(t)
  const connection = await connectQuietly(
    owner,
    [RXD, 'tcp', 'shm'].map((provider) => ({ ...address, provider })),
  )
  t.true((await isEchoed(connection, Buffer.alloc(3 << 20, 7))) && connection.stats().rails.every(({ up }) => up))
})

for (const provider of ['efa', 'cxi']) {
  test(`auto takes ${provider} where shared memory fails and both ends have it, and otherwise tcp`, async (t) => {
    const listeners = await Promise.all([
      echoing(t, {}, onStrictFabric(provider)),
      echoing(t, {}, elsewhereOnStrictFabric(t, provider)),
      echoing(t, {}, elsewhereOnStrictFabric(t, provider, { DEVICES: 0 })),
      echoing(t, {}, elsewhereOnStrictFabric(t, provider, { CUT_OFF: 1 })),
    ])
    const addresses = listeners.map(({ address }) => address)
    const outcomes = await dialled(t, [...addresses, { ...addresses[2], provider }], onStrictFabric(provider))
    t.deepEqual(outcomes.slice(0, 4), ['shm on 1', `${provider} on 1`, 'tcp on 1', 'tcp on 1'])
    t.regex(outcomes[4], /the listener has no device for it/)
  })
}

test('a fabric that carries nothing one way fails a dial that names it', async (t) => {
  const { address } = await echoing(t, {}, elsewhereOnStrictFabric(t, 'efa'))
  const outcomes = await dialled(t, [address, { ...address, provider: 'efa' }], onStrictFabric('efa', { CUT_OFF: 1 }))
  t.is(outcomes[0], 'tcp on 1')
  t.regex(outcomes[1], /efa cannot be used: a probe got no answer/)
})

test('several devices are several rails, of those that `devices` allows', async (t) => {
  const { address } = await echoing(t, {}, elsewhereOnStrictFabric(t, 'cxi', { DEVICES: 3 }))
  const outcomes = [undefined, ['cxi1', 'cxi3'], ['lo'], ['cxi9']].map((devices) =>
    dialled(t, [address], onStrictFabric('cxi', { DEVICES: 4 }), devices),
  )
  const [all, two, none, unknown] = (await Promise.all(outcomes)).flat()
  t.deepEqual([all, two, none], ['cxi on 3', 'cxi on 2', 'tcp on 1'])
  t.regex(unknown, /there is no device "cxi9"; this host has cxi0, cxi1, cxi2, cxi3, .*lo/)
})

test('an unknown device is ERR_NO_PROVIDER, and a list of anything else a TypeError', async (t) => {
  const owner = manager(t, { devices: ['lo', 'mlx5_9\x1b'] })
  await assertNoProvider(t, owner.listen('127.0.0.1:0'), /no device "mlx5_9\\/)
  await assertNoProvider(t, owner.connect('127.0.0.1:1', { retry: true }), /no device/)
  for (const devices of ['lo', [1]]) t.throws(() => manager(t, { devices }), { instanceOf: TypeError })
  t.is((await pair(t, {}, {}, { over: RXD, devices: ['lo'] }))[0].transport, RXD)
})

test('past half of a device’s endpoints at either end, auto stays on tcp', async (t) => {
  for (const [listening, dialling] of [
    [4, 128],
    [128, 4],
  ]) {
    const { address } = await echoing(t, {}, elsewhereOnStrictFabric(t, 'cxi', { ENDPOINTS: listening }))
    const addresses = [address, address, address, { ...address, provider: 'cxi' }]
    const outcomes = await dialled(t, addresses, onStrictFabric('cxi', { ENDPOINTS: dialling }))
    t.deepEqual(outcomes.slice(0, 3), ['cxi on 1', 'cxi on 1', 'tcp on 1'])
    t.regex(outcomes[3], listening === 4 ? /as many endpoints as it opens/ : /^cxi on 1/)
  }
})
