import { once } from 'node:events'
import test from 'ava'
import { Mesh } from 'weftnet'
import { child } from '../helpers/child.mjs'
import { codeOf, freePort, hosts, manager, provider, sleep, until } from '../helpers/fabric.mjs'

async function member(t, options, address = freePort) {
  const mesh = await Mesh.listen(address, { manager: manager(t), ...options })
  const events = []
  mesh.on('connection', (_, id) => events.push(`+${id}`)).on('disconnect', (id) => events.push(`-${id}`))
  return Object.assign(mesh, { events })
}

test('members that dial each other at once end with one connection, and lose no message', async (t) => {
  for (let round = 0; round < 8; round++) {
    const rails = hosts.slice(0, 1 + (round % 2)).map((host) => ({ host, port: 0, provider }))
    const [a, b] = [await member(t, { maxConnections: 1 }, rails), await member(t, { maxConnections: 1 }, rails)]
    const greet = async (from, to, address) => {
      const connection = await from.peer(address)
      connection.send(`for ${to.id}`)
      return connection
    }
    const spelled = ` ${provider.toUpperCase()}://${b.address.host}:${b.address.port} `
    const [first, second, third, back] = await Promise.all([
      greet(a, b, b.address),
      greet(a, b, b.address),
      greet(a, b, spelled),
      greet(b, a, a.address),
    ])
    t.true(first === second && first === third && first === a.peers.get(b.id) && first === (await a.peer(b.address)))
    for (let count = 0; count < 3; count++) t.is(`${(await back.receive()).data}`, `for ${b.id}`)
    t.is(`${(await first.receive()).data}`, `for ${a.id}`)
    await a.close()
    await until(() => b.peers.size === 0)
    t.deepEqual(
      [a.events, b.events],
      [
        [`+${b.id}`, `-${b.id}`],
        [`+${a.id}`, `-${a.id}`],
      ],
    )
  }
})

test('a restarted member replaces its old self', async (t) => {
  const mesh = await member(t)
  const join = async ({ Mesh, tell }, { at, other }) => {
    const mesh = await Mesh.listen(at)
    await mesh.peer(other)
    await tell({ id: mesh.id, address: mesh.address })
  }
  const first = child(t, join, { at: freePort, other: mesh.address })
  const old = await first.next()
  first.kill('SIGKILL')
  await first.exited
  const renewed = await child(t, join, { at: old.address, other: mesh.address }).next()
  await until(() => mesh.events.length === 3)
  t.deepEqual(mesh.events.toSorted(), [`+${old.id}`, `-${old.id}`, `+${renewed.id}`].toSorted())
  t.deepEqual([...mesh.peers.keys()], [renewed.id])
  t.is(await mesh.peer(old.address), mesh.peers.get(renewed.id))
})

test('peer retries, has a deadline, and refuses what is no other member', async (t) => {
  const [mesh, gone] = [await member(t), await member(t)]
  await gone.close()
  await t.throwsAsync(mesh.peer(mesh.address), { instanceOf: RangeError, message: /own address/ })
  t.is(await codeOf(mesh.peer(gone.address)), 'ECONNREFUSED')
  t.is(await codeOf(gone.peer(mesh.address)), 'ERR_CLOSED')
  t.is(await codeOf(mesh.peer((await manager(t).listen(freePort)).address)), 'ERR_REJECTED')
  const [patient, hasty] = [30_000, 50].map((timeoutMs) => mesh.peer(gone.address, { retry: true, timeoutMs }))
  t.is(await codeOf(hasty), 'ETIMEDOUT')
  const late = await Mesh.listen(gone.address, { manager: manager(t) })
  const connection = await patient
  await sleep(20)
  t.is((await once(late, 'connection'))[1], mesh.id)
  t.is(connection, mesh.peers.get(late.id))
})

test('calls for one member share a dial, and its failure', async (t) => {
  let callers = 0
  const admit = () => {
    callers++
    return sleep(100, callers > 1)
  }
  const [mesh, other] = [await member(t), await Mesh.listen(freePort, { manager: manager(t), admit })]
  const several = () => Array.from({ length: 5 }, () => mesh.peer(other.address))
  t.deepEqual(await Promise.all(several().map(codeOf)), Array(5).fill('ERR_REJECTED'))
  t.deepEqual(new Set(await Promise.all(several())), new Set([mesh.peers.get(other.id)]))
  t.is(await mesh.peer(other.address, { timeoutMs: 0 }), mesh.peers.get(other.id))
  t.is(callers, 2)
})

test('a dial that is retrying says why it is late, and ends with its mesh', async (t) => {
  const [mesh, gone] = [await member(t), await member(t)]
  await gone.close()
  const endless = codeOf(mesh.peer(gone.address, { retry: true, timeoutMs: Infinity }))
  const late = mesh.peer(gone.address, { retry: true, timeoutMs: 2000 })
  await t.throwsAsync(late, { code: 'ETIMEDOUT', message: /the last try gave: .*refused/ })
  await mesh.close()
  t.is(await endless, 'ERR_CLOSED')
})
