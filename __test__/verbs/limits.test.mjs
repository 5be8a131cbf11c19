// Adapters that Soft-RoCE is not: it runs here with its limits overridden.
import test from 'ava'
import { resultOf } from '../helpers/child.mjs'
import { withDevice } from '../helpers/device.mjs'

for (const parts of [2, 3]) {
  test(`messages of many parts pass on a device that gathers ${parts}`, async (t) => {
    const gather = async ({ listen, connect, allocate, freePort, pattern, tell }) => {
      const listener = await listen(freePort)
      const [a, b] = [await connect(listener.address), await listener.accept()]
      const regions = Array.from({ length: 6 }, (_, seed) => allocate(9000).data.fill(pattern(9000, seed)))
      const whole = []
      for (let count = 1; count <= regions.length; count++) {
        const message = [Buffer.from('header'), ...regions.slice(0, count)]
        const [{ data }] = await Promise.all([b.receive(), a.sendZeroCopy(message)])
        whole.push(data.equals(Buffer.concat(message)))
      }
      await listener.close()
      await tell(whole)
    }
    t.deepEqual(await resultOf(t, gather, null, withDevice({ DEVICE_MAX_SGE: `${parts}` })), Array(6).fill(true))
  })
}

test('a shared receive pool on a device with no shared queue is refused by name', async (t) => {
  const share = async ({ ConnectionManager, freePort, tell }) => {
    const manager = new ConnectionManager({ sharedReceiveBuffers: { count: 8, size: 4096 } })
    const sharing = { receiveBuffers: 'shared' }
    const [plain, shared] = [await manager.listen(freePort), await manager.listen(freePort, sharing)]
    const rejected = new Promise((_, reject) => shared.once('rejected', reject))
    const calls = [manager.connect(plain.address, sharing), rejected, manager.connect(shared.address)]
    const outcomes = await Promise.allSettled(calls)
    await manager.close()
    await tell(outcomes.map(({ reason }) => `${reason?.code} ${reason?.message}`))
  }
  const [dialler, listener, caller] = await resultOf(t, share, null, withDevice({ DEVICE_NO_SRQ: '1' }))
  for (const outcome of [dialler, listener]) t.regex(outcome, /^ERR_CAPABILITY .*rxe0 has no shared receive queue/)
  // Not a refusal, so a caller with `auto` goes on to tcp.
  t.regex(caller, /^ECONNREFUSED /)
})

test('an iWARP device is refused by name, and auto takes tcp', async (t) => {
  const open = async ({ listen, connect, freePort, hosts, tell }) => {
    const refusal = await listen(freePort).catch((error) => error)
    const providers = []
    for (const host of [hosts[0], '0.0.0.0']) {
      const listener = await listen({ host, port: 0 })
      const connection = await connect({ host: hosts[0], port: listener.address.port })
      providers.push(connection.remoteAddress.provider)
      await connection.close()
      await listener.close()
    }
    await tell([`${refusal.code} ${refusal.message}`, providers])
  }
  const [refusal, providers] = await resultOf(t, open, null, withDevice({ DEVICE_IWARP: '1' }))
  t.regex(refusal, /^ERR_CAPABILITY .*rxe0 is an iWARP device/)
  t.deepEqual(providers, ['tcp', 'tcp'])
})
