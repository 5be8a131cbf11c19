// What only real verbs devices can show. `npm run test:verbs` runs it under Soft-RoCE.
import { execFileSync, execSync } from 'node:child_process'
import { createHash } from 'node:crypto'
import { readFileSync } from 'node:fs'
import test from 'ava'
import { resultOf } from '../helpers/child.mjs'
import { codeOf, hosts, MiB, manager, pair, pattern } from '../helpers/fabric.mjs'
import { survivesRailLoss } from '../helpers/rail-loss.mjs'

test('an auto listener takes both providers on one port, and a named provider never falls back', async (t) => {
  const owner = manager(t)
  const [both, tcpOnly] = [await owner.listen(`${hosts[0]}:0`), await owner.listen(`tcp://${hosts[0]}:0`)]
  t.deepEqual([both.address.provider, tcpOnly.address.provider], ['auto', 'tcp'])
  const chosen = async (listener, provider) => {
    const connection = await owner.connect({ ...listener.address, provider })
    connection.send('hello')
    const accepted = await listener.accept()
    t.is(
      `${(await accepted.receive()).data} ${accepted.remoteAddress.provider}`,
      `hello ${connection.remoteAddress.provider}`,
    )
    await connection.close()
    return connection.remoteAddress.provider
  }
  t.deepEqual(
    [await chosen(both, 'auto'), await chosen(both, 'tcp'), await chosen(tcpOnly, 'auto')],
    ['verbs', 'tcp', 'tcp'],
  )
  t.is(await codeOf(chosen(tcpOnly, 'verbs')), 'ECONNREFUSED')
})

test('`devices` keeps verbs to the devices that it names, at either end', async (t) => {
  const [any, limited] = [manager(t), manager(t, { devices: ['rxe1'] })]
  const metOver = async (dialler, { address }, host, provider, localHost) => {
    const connection = await dialler.connect({ host, port: address.port, provider }, { localHost })
    await connection.close()
    return connection.remoteAddress.provider
  }
  const listeners = [await any.listen('0.0.0.0:0'), await limited.listen('0.0.0.0:0')]
  for (const listener of listeners) listener.on('connection', () => {})
  for (const [dialler, listener] of [
    [limited, listeners[0]],
    [any, listeners[1]],
  ])
    t.deepEqual(
      [await metOver(dialler, listener, hosts[0]), await metOver(dialler, listener, hosts[1])],
      ['tcp', 'verbs'],
    )
  const leftOut = { code: 'ERR_NO_PROVIDER', message: /rxe0, which `devices` leaves out/ }
  // With no `localHost`, it would leave by the device that it may use.
  await t.throwsAsync(metOver(limited, listeners[0], hosts[0], 'verbs', hosts[0]), leftOut)
  await t.throwsAsync(limited.listen(`verbs://${hosts[0]}:0`), leftOut)
})

test('verbs;ofi_rxm carries messages, placed transfers and remote reads on both devices', async (t) => {
  const [a, b, , owner] = await pair(t, {}, {}, { rails: 2, over: 'verbs;ofi_rxm' })
  const [source, placed, copy] = [0, 1, 2].map(() => owner.allocate(2 * MiB).data)
  source.set(pattern(2 * MiB))
  await Promise.all([b.receiveInto(placed), a.sendZeroCopy(source), b.read(a.expose(source, 'read').token, copy)])
  t.deepEqual([a.transport, placed.equals(source), copy.equals(source)], ['verbs;ofi_rxm', true, true])
  t.true(a.stats().rails.every(({ up }) => up))
})

test('one manager serves several devices from a wildcard, and mixes providers in one connection', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen('0.0.0.0:0')
  const { port } = listener.address
  const a = await owner.connect([...hosts.map((host) => `verbs://${host}:${port}`), `tcp://127.0.0.1:${port}`])
  const [b, source, target] = [await listener.accept(), owner.allocate(2 * MiB).data, owner.allocate(2 * MiB).data]
  source.set(pattern(2 * MiB))
  await Promise.all([b.receiveInto(target), a.sendZeroCopy(source)])
  t.true(target.equals(source))
  t.deepEqual(
    a.stats().rails.map((rail) => rail.up && rail.remoteAddress.provider),
    ['verbs', 'verbs', 'tcp'],
  )
})

test('default pools fit 8 MiB of locked memory, regions may be larger, and past it the error names ulimit -l', async (t) => {
  const exhaust = async ({ listen, connect, allocate, freePort, tell }) => {
    const listener = await listen(freePort)
    const [a, b] = [await connect(listener.address), await listener.accept()]
    const [source, target] = [allocate(12 << 20).data.fill(1), allocate(12 << 20).data]
    await Promise.all([b.receiveInto(target), a.sendZeroCopy(source)])
    const { code, message } = await connect(listener.address, { receiveBuffers: { count: 16, size: 1 << 20 } }).catch(
      (error) => error,
    )
    await tell([target.equals(source), code, message])
    await listener.close()
  }
  // Root may lock any amount unless it gives up that capability.
  const prefix = ['prlimit', `--memlock=${8 * MiB}`, 'setpriv', '--bounding-set=-ipc_lock', '--inh-caps=-ipc_lock']
  const [isWhole, code, message] = await resultOf(t, exhaust, null, { prefix })
  t.deepEqual([isWhole, code], [true, 'ENOMEM'])
  t.regex(message, /`ulimit -l` is 8192 KiB; raise it/)
})

test('a large exposure is registered off the event loop, and is there when the peer asks', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen(`verbs://${hosts[0]}:0`)
  const [a, b] = [await owner.connect(listener.address), await listener.accept()]
  const { data } = owner.allocate(256 * MiB)
  data[data.length - 1] = 42
  const [before, last] = [owner.stats().registeredBytes, Buffer.alloc(1)]
  const { token } = a.expose(data, 'read')
  t.is(owner.stats().registeredBytes, before)
  await b.read(token, last, { remoteOffset: data.length - 1 })
  t.true(last[0] === 42 && owner.stats().registeredBytes >= before + data.length)
})

test('forty wildcard listeners that open at once all take verbs', async (t) => {
  const owner = manager(t)
  const wildcards = Array.from({ length: 40 }, (_, index) => (index % 4 ? '0.0.0.0:0' : '[::]:0'))
  const listeners = await Promise.all(wildcards.map((address) => owner.listen(address)))
  t.deepEqual(new Set(listeners.map(({ address }) => address.provider)), new Set(['auto']))
  const { remoteAddress } = await owner.connect(`${hosts[1]}:${listeners[1].address.port}`)
  t.is(remoteAddress.provider, 'verbs')
})

test('a device is not taken for one whose name it begins with', async (t) => {
  const useEach = async ({ listen, connect, fabricInfo, hosts, tell }) => {
    const devices = fabricInfo().providers.filter(({ provider }) => provider === 'verbs')
    const results = []
    for (const host of hosts) {
      const listener = await listen(`verbs://${host}:0`)
      await (await connect(listener.address)).send(devices.find((device) => device.host === host).domain)
      results.push(`${(await (await listener.accept()).receive()).data}`)
      await listener.close()
    }
    await tell(results)
  }
  const rename = (from, to) => execSync([0, 1].map((at) => `rdma dev set ${from[at]} name ${to[at]}`).join(' && '))
  const usual = ['rxe0', 'rxe1']
  for (const names of [
    ['mlx5_10', 'mlx5_1'],
    ['mlx5_1', 'mlx5_10'],
  ]) {
    rename(usual, names)
    t.deepEqual(await resultOf(t, useEach).finally(() => rename(names, usual)), names)
  }
})

test('the demo streams a real file over verbs', (t) => {
  const file = '/usr/bin/bash'
  const output = execFileSync(process.execPath, ['examples/demo.mjs', file], { encoding: 'utf8' })
  t.log(output)
  t.regex(output, /^provider +verbs/)
  t.true(output.includes(`${createHash('sha256').update(readFileSync(file)).digest('hex')}, the same at both ends`))
})

// Last, as the guest's second device stays down.
test('a device that goes down under traffic loses nothing', async (t) => {
  const options = { peerTimeoutMs: 4000 }
  const [a, b, , owner] = await pair(t, options, options, { rails: 2 })
  await survivesRailLoss(t, owner, a, b, () => execSync('ip link set rail1 down; ip address flush dev rail1'))
  t.deepEqual(
    a.stats().rails.map((rail) => rail.up),
    [true, false],
  )
})
