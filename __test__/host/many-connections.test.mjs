// On libfabric 1.17, this many connections are spread over several completion queues, of which a poll reads only some.
import test from 'ava'
import { child, resultOf } from '../helpers/child.mjs'
import { MiB, manager, pattern } from '../helpers/fabric.mjs'

const COUNT = 200
const POOL = { count: 4, size: 4096 }
const SETTINGS = {
  'their own buffers': [{}, {}],
  'no spinning': [{ spinMicroseconds: 0 }, {}],
  'a shared pool that runs out': [{ sharedReceiveBuffers: POOL }, { receiveBuffers: 'shared' }],
}

async function serve({ ConnectionManager, allocate, freePort, pattern, tell }, [settings, options]) {
  const listener = await new ConnectionManager(settings).listen(freePort, options)
  const { data } = allocate(8 << 20)
  data.set(pattern(data.length))
  listener.on('connection', (connection) => {
    connection.on('message', (message) =>
      connection.send(message.length > 0 ? message : connection.expose(data, 'read').token),
    )
  })
  await tell(listener.address)
}

for (const [name, [settings, options]] of Object.entries(SETTINGS)) {
  test(`each of ${COUNT} connections with ${name} echoes, serves reads and closes`, async (t) => {
    // Heartbeats would make up for a queue that is not read.
    const silent = { ...options, peerTimeoutMs: 0 }
    const [owner, address] = [manager(t, settings), await child(t, serve, [settings, silent]).next()]
    const connections = await Promise.all(Array.from({ length: COUNT }, () => owner.connect(address, silent)))
    const echo = async (connection, seed) => {
      for (const size of [1, 3000, 70_000]) {
        await connection.send(pattern(size, seed))
        t.true((await connection.receive()).data.equals(pattern(size, seed)))
      }
    }
    await Promise.all(connections.map(echo))
    for (const connection of connections.filter((_, index) => index % 40 === 39)) {
      await echo(connection, 0)
      await connection.send('')
      const copy = Buffer.alloc(8 * MiB)
      await connection.read((await connection.receive()).data, copy)
      t.true(copy.equals(pattern(copy.length)))
    }
    await Promise.all(connections.map((connection) => connection.close()))
  })
}

test('their queues close after them', async (t) => {
  const churn = async ({ listen, connect, freePort, until, tell }, count) => {
    const { readdirSync } = await import('node:fs')
    const listener = (await listen(freePort)).on('connection', () => {})
    const openAndClose = async (length) => {
      const connections = await Promise.all(Array.from({ length }, () => connect(listener.address)))
      await Promise.all(connections.map((connection) => connection.close()))
    }
    await openAndClose(1)
    const before = readdirSync('/proc/self/fd').length
    await openAndClose(count)
    await until(() => readdirSync('/proc/self/fd').length <= before)
    await openAndClose(1)
    await listener.close()
    await tell('closed')
  }
  t.is(await resultOf(t, churn, COUNT), 'closed')
})
