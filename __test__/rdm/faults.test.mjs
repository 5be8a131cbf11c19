// What a connectionless fabric does not do for us: order, cancelling, notice of a dead peer, and a descriptor to sleep on.
import { readdirSync } from 'node:fs'
import test from 'ava'
import { child, resultOf, root } from '../helpers/child.mjs'
import { onStrictFabric } from '../helpers/connectionless.mjs'
import { codeOf, MiB, manager, pair, pattern, until } from '../helpers/fabric.mjs'
import { connectQuietly, echoing, isEchoed } from '../helpers/shared-memory.mjs'

const PROVIDERS = ['udp;ofi_rxd', 'tcp;ofi_rxm']
const TIMEOUT = 1000

/** Tells how many of its placed messages, and of its remote writes, were whole when they were announced. */
async function countWhole({ listen, connect, allocate, pattern, tell }) {
  const listener = await listen('cxi://127.0.0.1:0')
  const [source, whole] = [allocate(200_000).data.fill(pattern(200_000)), { placed: 0, written: 0 }]
  for (let round = 0; round < 5; round++) {
    const [a, b] = [await connect(listener.address), await listener.accept()]
    const [written, placed] = [allocate(200_000).data, allocate(200_000).data]
    await a.write(b.expose(written, 'write').token, source)
    whole.written += written.equals(source)
    a.sendZeroCopy(source)
    await b.receiveInto(placed)
    whole.placed += placed.equals(source)
  }
  await tell(whole)
  process.exit()
}

test('a write is announced only when its bytes are there', async (t) => {
  t.deepEqual(await resultOf(t, countWhole, null, onStrictFabric('cxi')), { placed: 5, written: 5 })
})

test('and the same check fails if writes are announced early', async (t) => {
  const { placed, written } = await resultOf(t, countWhole, null, onStrictFabric('cxi', { EARLY: 1 }))
  t.true(placed < 5 && written < 5)
})

for (const provider of ['efa', 'cxi']) {
  test(`on ${provider}, memory comes back only after a slow close, which holds up nothing else`, async (t) => {
    const closeSlowly = async ({ listen, connect, allocate, sleep, codeOf, tell }, provider) => {
      const { execFileSync, spawn } = await import('node:child_process')
      const { once } = await import('node:events')
      const source = `const w = require('weftnet')
        w.listen('${provider}://127.0.0.1:0').then(async (listener) => {
          console.log(listener.address.port)
          const peer = await listener.accept()
          peer.send(peer.expose(w.allocate(100).data, 'read').token)
        })
        setTimeout(process.exit, 60000)`
      const owner = spawn(process.execPath, ['-e', source])
      const frozen = await connect(`${provider}://127.0.0.1:${Number((await once(owner.stdout, 'data'))[0])}`)
      const listener = await listen(`${provider}://127.0.0.1:0`)
      const [a, b] = [await connect(listener.address), await listener.accept()]
      const [{ data: token }, { data }, order] = [await frozen.receive(), allocate(100), []]
      await frozen.read(token, data)
      execFileSync('kill', ['-STOP', `${owner.pid}`])
      await sleep(100)
      const reading = codeOf(frozen.read(token, data)).then((code) => order.push(code, data[0]))
      await sleep(50)
      frozen.destroy()
      order.push(await codeOf(frozen.send('late')))
      await Promise.all([a.send('beside'), b.receive()])
      order.push('echoed')
      await reading
      owner.kill('SIGKILL')
      await tell(order)
      process.exit()
    }
    // The fabric writes 0xee into an unfinished read as its close ends.
    const order = await resultOf(t, closeSlowly, provider, onStrictFabric(provider, { CLOSE_MS: 2000 }))
    t.deepEqual(order, ['ERR_CLOSED', 'echoed', 'ERR_CLOSED', 0xee])
  })
}

for (const provider of PROVIDERS) {
  test(`on ${provider}, a killed or frozen peer is reported in time, and holds up no other`, async (t) => {
    const [owner, address] = [manager(t), `${provider}://127.0.0.1:0`]
    const [healthy, ...victims] = await Promise.all([0, 1, 2].map(() => echoing(t, { address })))
    const beside = await connectQuietly(owner, healthy.address)
    for (const [victim, signal, code] of [
      [victims[0], 'SIGKILL', 'ECONNRESET'],
      [victims[1], 'SIGSTOP', 'ETIMEDOUT'],
    ]) {
      const connection = await connectQuietly(owner, victim.address, { peerTimeoutMs: TIMEOUT })
      const sends = Array.from({ length: 40 }, () => codeOf(connection.send(pattern(MiB))))
      await connection.receive()
      const since = Date.now()
      victim.kill(signal)
      let [info, echoes] = [undefined, 0]
      connection.closed.then((closed) => {
        info = closed
      })
      while (!info) echoes += await isEchoed(beside)
      t.is(info.error.code, code)
      t.true(Date.now() - since < TIMEOUT + 1000 && echoes >= (signal === 'SIGSTOP' ? 100 : 1), `${echoes} echoes`)
      t.is((await Promise.all(sends)).at(-1), code)
    }
  })

  test(`on ${provider}, connections that come and go leave no descriptor and no thread`, async (t) => {
    const counts = () => ['fd', 'task'].map((kind) => readdirSync(`/proc/self/${kind}`).length)
    const [first, second, listener, owner] = await pair(t, {}, {}, { over: provider })
    await Promise.all([first.close(), second.close()])
    const before = counts()
    listener.on('connection', (end) => end.on('close', () => {}))
    for (let round = 0; round < 90; round++) {
      await codeOf(owner.connect(listener.address, { timeoutMs: 1 + (round % 30) }).then((end) => end.destroy()))
      await (await owner.connect(listener.address)).close()
    }
    await listener.close()
    await until(() => counts().every((count, kind) => count <= before[kind]))
    t.pass()
  })
}

test('on libfabric 2, rxm survives peers that die in the middle of a page of a few segments', async (t) => {
  const env = { WEFTNET_LIBFABRIC: `${root}target/conda/libfabric/lib/libfabric.so.1`, FI_OFI_RXM_BUFFER_SIZE: 16_384 }
  const receiveBuffers = { count: 128, size: 120_000 }
  const survivor = await echoing(
    t,
    { address: 'tcp;ofi_rxm://127.0.0.1:0', options: { receiveBuffers, receiveWindowBytes: 64 * MiB } },
    { env },
  )
  const flood = async ({ connect, tell }, { address, pid }) => {
    const sendBuffers = { count: 128, size: 120_000 }
    const connection = await connect(address, { sendBuffers })
    // Its socket fills while the other end is stopped.
    process.kill(pid, 'SIGSTOP')
    for (let count = 0; count < 100; count++) connection.trySend(Buffer.alloc(110_000))
    setTimeout(tell, 50)
  }
  for (let round = 0; round < 3; round++) {
    const dying = child(t, flood, { address: survivor.address, pid: survivor.pid }, { env })
    await dying.next()
    dying.kill('SIGKILL')
    await dying.exited
    survivor.kill('SIGCONT')
  }
  const echoes = async ({ connect, tell }, address) => {
    const connection = await connect(address)
    await connection.send('alive')
    await tell(`${(await connection.receive()).data}`)
    await connection.close()
  }
  t.is(await resultOf(t, echoes, survivor.address, { env }), 'alive')
})

test('a variable that a provider sets for itself stays out of the environment', async (t) => {
  const load = ({ fabricInfo, tell }) => tell(fabricInfo() && Object.keys(process.env).join())
  t.notRegex(await resultOf(t, load, null, onStrictFabric('cxi')), /FI_HMEM/)
})

test('with no descriptor to sleep on, an idle process takes under 3% of a core, and still answers', async (t) => {
  const idle = async ({ listen, connect, sleep, tell }) => {
    const listener = await listen('cxi://127.0.0.1:0')
    const [a, b] = [await connect(listener.address), await listener.accept()]
    const shares = []
    // Noise only ever adds, so the quietest second counts.
    while (shares.length < 20 && !(shares.at(-1) < 0.03)) {
      const before = process.cpuUsage()
      await sleep(1000)
      const { user, system } = process.cpuUsage(before)
      shares.push((user + system) / 1e6)
    }
    await Promise.all([a.send('awake'), b.receive()])
    await tell(shares.at(-1))
    process.exit()
  }
  const share = await resultOf(t, idle, null, onStrictFabric('cxi'))
  t.true(share < 0.03, `${share}`)
})
