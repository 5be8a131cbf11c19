import test from 'ava'
import { child, peer, resultOf } from '../helpers/child.mjs'
import { codeOf, freeFabricPort, freePort, hasDevice, isPending, manager, seeded, sleep } from '../helpers/fabric.mjs'
import { needingNamespaces, twoHosts } from '../helpers/namespaces.mjs'
import { survivesRailLoss } from '../helpers/rail-loss.mjs'
import { relay } from '../helpers/relay.mjs'
import { receiver, sender } from '../helpers/streams.mjs'

const TIMEOUT = 1000
const testInNamespaces = needingNamespaces(test)

async function flowing(t, seed, { addresses = [freePort], inside = [] } = {}) {
  const options = { peerTimeoutMs: TIMEOUT }
  const reading = child(t, receiver, { addresses, options, seed }, inside[0])
  const sending = child(t, sender, { addresses: await reading.next(), options, seed }, inside[1])
  await reading.next()
  await sleep(seeded(seed)(150))
  return { reading, sending }
}

function assertLoss(t, report, code, since) {
  t.is(report.code, code)
  t.true(report.at - since < TIMEOUT + 1000)
}

function assertPrefix(t, read, sent) {
  t.true(read.isPrefix && read.count >= sent.messagesAcknowledged && sent.messagesAcknowledged > 0)
  t.is(sent.unsettled, 0)
}

for (const seed of [1, 2, 3]) {
  test(`a killed sender leaves a prefix, and a killed receiver settles every send (seed ${seed})`, async (t) => {
    for (const [victim, witness] of [
      ['sending', 'reading'],
      ['reading', 'sending'],
    ]) {
      const ends = await flowing(t, seed)
      const since = Date.now()
      ends[victim].kill('SIGKILL')
      const report = await ends[witness].next()
      assertLoss(t, report, 'ECONNRESET', since)
      t.true(witness === 'reading' ? report.isPrefix : report.unsettled === 0)
    }
  })

  test(`a frozen peer is ETIMEDOUT, and has what it acknowledged (seed ${seed})`, async (t) => {
    for (const [victim, witness] of [
      ['sending', 'reading'],
      ['reading', 'sending'],
    ]) {
      const ends = await flowing(t, seed)
      const since = Date.now()
      ends[victim].kill('SIGSTOP')
      const reports = { [witness]: await ends[witness].next() }
      ends[victim].kill('SIGCONT')
      reports[victim] = await ends[victim].next()
      assertLoss(t, reports[witness], 'ETIMEDOUT', since)
      assertPrefix(t, reports.reading, reports.sending)
    }
  })

  testInNamespaces(`a partition is ETIMEDOUT at both ends (seed ${seed})`, async (t) => {
    const hosts = twoHosts(t, [0])
    const { reading, sending } = await flowing(t, seed, hosts)
    hosts.partition(0)
    const since = Date.now()
    const reports = [await reading.next(), await sending.next()]
    for (const report of reports) assertLoss(t, report, 'ETIMEDOUT', since)
    assertPrefix(t, ...reports)
  })

  testInNamespaces(`rails that fall silent lose, repeat and reorder nothing (seed ${seed})`, async (t) => {
    const hosts = twoHosts(t, [0, 0, 0])
    const { reading, sending } = await flowing(t, seed, hosts)
    hosts.partition(seed % 3)
    await sleep(seeded(seed)(1500))
    hosts.partition((seed + 1) % 3)
    sending.kill('SIGUSR2')
    const [read, sent] = [await reading.next(), await sending.next()]
    t.deepEqual([read.code, sent.code, read.isPrefix, read.count], [undefined, undefined, true, sent.count])
    t.true(read.rails.every((rail) => rail.bytesReceived > 0))
  })
}

test('a peer whose JavaScript is blocked for three timeouts is not dropped, whichever end set them', async (t) => {
  const block = async (connection) => {
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1500)
    await connection.send((await connection.receive()).data)
  }
  const running = child(
    t,
    `async (tools) => {
    const listener = await tools.listen(tools.freePort, { peerTimeoutMs: 60000 })
    await tools.tell(listener.address)
    await (${block})(await listener.accept())
  }`,
  )
  const connection = await manager(t).connect(await running.next(), { peerTimeoutMs: 500 })
  connection.send('echo')
  t.is(`${(await connection.receive()).data}`, 'echo')
  connection.destroy()
})

test('a receiver that was stopped past its timeout blames none of the peers that wait behind a shared pool', async (t) => {
  const [callers, messages] = [100, 30]
  const receive = async ({ ConnectionManager, freePort, tell }, { callers, peerTimeoutMs }) => {
    const owner = new ConnectionManager({ sharedReceiveBuffers: { count: 4, size: 1 << 16 } })
    const listener = await owner.listen(freePort, { receiveBuffers: 'shared', peerTimeoutMs })
    await tell(listener.address)
    const closes = []
    while (closes.length < callers) closes.push((await listener.accept()).on('message', () => {}).closed)
    await tell('accepted')
    await Promise.all(closes)
  }
  const [owner, running] = [manager(t), child(t, receive, { callers, peerTimeoutMs: TIMEOUT })]
  const [address, connections] = [await running.next(), []]
  while (connections.length < callers) connections.push(await owner.connect(address, { peerTimeoutMs: 60000 }))
  await running.next()
  running.kill('SIGSTOP')
  for (let sent = 0; sent < messages; sent++) {
    for (const connection of connections) connection.send('x')
    await sleep((1.5 * TIMEOUT) / messages)
  }
  running.kill('SIGCONT')
  await Promise.allSettled(connections.map((connection) => connection.close()))
  for (const connection of connections)
    t.deepEqual(await connection.closed, { messagesAcknowledged: messages, pendingKeys: [] })
})

test('with peerTimeoutMs 0 a frozen peer is waited for, and deadlines free the memory in use', async (t) => {
  const owner = manager(t)
  const expose = (connection, { allocate }) => connection.send(connection.expose(allocate(1 << 20).data, 'write').token)
  for (const stuck of ['write', 'revoke']) {
    const [running, connection] = await peer(t, owner, expose, { peerTimeoutMs: 0 })
    const [{ data: token }, { data }] = [await connection.receive(), owner.allocate(1 << 20)]
    const exposure = connection.expose(data, 'write')
    running.kill('SIGSTOP')
    t.true(await isPending(connection.closed))
    t.is(
      await codeOf(
        stuck === 'write' ? connection.write(token, data, { timeoutMs: 50 }) : exposure.revoke({ timeoutMs: 50 }),
      ),
      'ETIMEDOUT',
    )
    t.is((await connection.closed).error.code, 'ETIMEDOUT')
  }
})

test('a rail that is reset under messages, placed transfers and remote reads loses nothing', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen(freeFabricPort)
  for (const first of [true, false]) {
    const { address, down } = await relay(t, listener.address)
    const a = await owner.connect(first ? [address, listener.address] : [listener.address, address])
    await survivesRailLoss(t, owner, a, await listener.accept(), down)
    t.deepEqual(
      a.stats().rails.map((rail) => rail.up),
      [!first, first],
    )
  }
})

const exposeOnes = async (connection, { allocate }) => {
  connection.send(connection.expose(allocate(1 << 20).data.fill(1), 'read').token)
  await connection.closed
}

// A device's read cannot be withdrawn.
if (!hasDevice) {
  test('a read from a frozen owner times out alone, and its late answer is dropped', async (t) => {
    const dialler = manager(t)
    const [owner, connection] = await peer(t, dialler, exposeOnes)
    const [{ data: token }, target] = [await connection.receive(), dialler.allocate(1 << 20).data]
    await connection.read(token, target)
    await owner.stop()
    await sleep(50)
    t.is(await codeOf(connection.read(token, target.fill(0), { timeoutMs: 100 })), 'ETIMEDOUT')
    owner.kill('SIGCONT')
    const last = Buffer.alloc(1)
    await connection.read(token, last)
    t.deepEqual([last[0], target.includes(1)], [1, false])
  })
}

test('a rail that is down from the start shows as such, and the connection opens on the rest', async (t) => {
  const owner = manager(t)
  const [listener, gone] = [await owner.listen(freePort), await owner.listen(freePort)]
  await gone.close()
  const connection = await owner.connect([gone.address, listener.address, gone.address, listener.address])
  t.deepEqual(
    connection.stats().rails.map((rail) => rail.up),
    [false, true, false, true],
  )
  t.is((await listener.accept()).stats().rails.length, 2)
})

testInNamespaces('an unknown name, an unreachable network and a black hole each have their code', async (t) => {
  const hosts = twoHosts(t, [0])
  hosts.partition(0)
  const dial = async ({ connect, codeOf, tell }) => {
    const codes = []
    for (const address of ['no-such-host.invalid:1', '198.19.0.1:1']) codes.push(await codeOf(connect(address)))
    await tell([...codes, await codeOf(connect('198.18.0.2:1', { timeoutMs: 300 }))])
  }
  t.deepEqual(await resultOf(t, dial, null, hosts.inside[0]), ['ENOTFOUND', 'EHOSTUNREACH', 'ETIMEDOUT'])
})

test('large transfers finish with spinning off', async (t) => {
  const owner = manager(t, { spinMicroseconds: 0 })
  const listener = await owner.listen(freePort)
  const [a, b] = [await owner.connect(listener.address), await listener.accept()]
  const [source, target] = [owner.allocate(60 << 20).data.fill(3), owner.allocate(60 << 20).data]
  await Promise.all([a.sendZeroCopy(source), b.receiveInto(target), b.send(source)])
  t.true(target.equals((await a.receive()).data) && target.equals(source))
})

test('a raw peer that sends and leaves at once is always read, and its end is a close', async (t) => {
  const [listener, rounds] = [await manager(t).listen(freeFabricPort, { protocol: 'raw' }), 200]
  const leave = async ({ connect }, { address, rounds }) => {
    for (let round = 0; round < rounds; round++) {
      const connection = await connect(address, { protocol: 'raw' })
      for (let count = 0; count <= round % 5; count++) connection.send(`${round % 5}`)
      await connection.close()
    }
  }
  child(t, leave, { address: listener.address, rounds })
  for (let round = 0; round < rounds; round++) {
    const [connection, texts] = [await listener.accept(), []]
    for await (const { data } of connection) texts.push(`${data}`)
    t.deepEqual([texts.length, (await connection.closed).error], [Number(texts[0]) + 1, undefined])
  }
})
